//! Paged keys and values.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cuca_graph::{PAGE, Result, Step};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::codes;
use super::rope::Heads;
use crate::math::update;
use crate::memory::{Buffer, Parts};
use crate::pool::Pool;
use crate::simd::{Simd, WIDEST, vectorized};

/// [heads, pages, block]. A block has the keys as [head size, positions], so that scores need no
/// horizontal sum, and then the values as [positions, padded value size]. Both are f16, or else
/// [`codes`], which have no padding. A latent cache has only the keys.
pub struct Cache {
    pub shape: cuca_graph::Cache,
    /// The value size, in whole vectors.
    pub padded: usize,
    pages: usize,
    /// In bytes: a block, and its keys.
    block: usize,
    keys: usize,
    data: Buffer<u8>,
}

impl Cache {
    pub fn new(shape: cuca_graph::Cache, pages: usize) -> Result<Self> {
        let padded = shape.value_size.next_multiple_of(WIDEST);
        let [keys, values] = match shape.quantized {
            true => [shape.head_size, shape.value_size].map(codes::bytes),
            false => [shape.head_size, padded].map(|width| PAGE * width * size_of::<f16>()),
        };
        let block = keys + if shape.latent { 0 } else { values };
        let data = Buffer::new(&[shape.heads, pages, block], "the K/V cache")?;
        Ok(Self { shape, padded, pages, block, keys, data })
    }

    /// The keys and the values.
    #[inline(always)]
    pub fn page(&self, head: usize, page: u32) -> (&[u8], &[u8]) {
        let block = &self.data[(head * self.pages + page as usize) * self.block..][..self.block];
        block.split_at(self.keys)
    }

    /// The keys of a page's first head.
    pub fn first_keys_mut(&mut self, page: u32) -> &mut [u8] {
        &mut self.data[page as usize * self.block..][..self.keys]
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        for head in self.data.chunks_mut(self.pages * self.block) {
            head.copy_within(from * self.block..(from + 1) * self.block, to * self.block);
        }
    }

    /// Stores the step's keys and values.
    pub fn write<S: Simd>(
        &mut self,
        simd: S,
        step: &Step,
        keys: Heads,
        values: Heads,
        pool: &mut Pool,
    ) {
        // (page, row, position in the page) of every token, by page.
        let places = step.spans.iter().flat_map(|span| {
            let table = span.table(self.shape.pool());
            (span.position..span.position + span.len)
                .map(|at| (table[at / PAGE] as usize, at % PAGE))
        });
        let mut places: Vec<_> =
            places.enumerate().map(|(row, (page, at))| (page, row, at)).collect();
        places.sort_unstable();
        let runs: Vec<_> = places.chunk_by(|a, b| a.0 == b.0).collect();

        let cuca_graph::Cache { head_size, value_size, latent, .. } = self.shape;
        let (padded, pages, block) = (self.padded, self.pages, self.block);
        let blocks = Parts::new(&mut self.data, block);
        pool.each(self.shape.heads * runs.len(), |task, scratch| {
            let (head, run) = (task / runs.len(), runs[task % runs.len()]);
            // SAFETY: a task has its own head of its own page.
            let block = unsafe { blocks.part(head * pages + run[0].0, 0..block) };
            let (key_block, value_block) = block.split_at_mut(self.keys);
            let [key, value, halves, _] = &mut scratch.floats;
            let (key, value) = (key.room(head_size), value.room(value_size));
            if self.shape.quantized {
                return vectorized!(simd, {
                    for &(_, row, at) in run {
                        keys.read(simd, row, head, key);
                        codes::store(key, at, (at, PAGE), key_block);
                        if !latent {
                            values.read(simd, row, head, value);
                            codes::store(value, at, (at * value_size, 1), value_block);
                        }
                    }
                });
            }
            let [key_block, value_block] = [key_block, value_block].map(cast_slice_mut::<u8, f16>);
            let halves = &mut cast_slice_mut::<f32, f16>(halves.room(head_size))[..head_size];
            for &(_, row, at) in run {
                narrow(simd, &keys, (row, head), key, halves);
                key_block.chunks_mut(PAGE).zip(&*halves).for_each(|(keys, &key)| keys[at] = key);
                if !latent {
                    let halves = &mut value_block[at * padded..][..value_size];
                    narrow(simd, &values, (row, head), value, halves);
                }
            }
        });
    }
}

/// A latent cache's values [positions, size], from a page of its keys: f16, or f32 if `E` is.
#[inline(always)]
pub fn values_of<S: Simd, E: Pod>(simd: S, keys: &[E], size: usize, out: &mut [f32]) {
    // One load has this many positions of each of a vector's columns.
    let together = 16 / size_of::<E>();
    let (bytes, column_bytes) = (cast_slice::<E, u8>(&keys[..size * PAGE]), PAGE * size_of::<E>());
    for (vector, columns) in bytes.chunks_exact(S::LANES * column_bytes).enumerate() {
        for (load, rows) in out[..PAGE * size].chunks_exact_mut(together * size).enumerate() {
            // SAFETY: a column has `PAGE / together` loads, and the chunk has `LANES` columns.
            let words = unsafe { simd.transposed(columns.as_ptr().add(16 * load), column_bytes) };
            for (word, rows) in words.into_iter().zip(rows.chunks_exact_mut(together / 4 * size)) {
                if together == 4 {
                    simd.set(rows, vector, simd.reinterpret(word));
                } else {
                    let [low, high] = simd.halves(word);
                    simd.set(rows, vector, low);
                    simd.set(&mut rows[size..], vector, high);
                }
            }
        }
    }
}

/// One head as f16. What is too large for that becomes a NaN, so that the request raises.
fn narrow<S: Simd>(
    simd: S,
    heads: &Heads,
    (row, head): (usize, usize),
    floats: &mut [f32],
    out: &mut [f16],
) {
    vectorized!(simd, {
        heads.read(simd, row, head, floats);
        update!(x in floats => if x.abs() < 65520.0 { x } else { f32::NAN });
    });
    out.convert_from_f32_slice(floats);
}
