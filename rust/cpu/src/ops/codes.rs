//! A page of keys or values as 8-bit codes, with an f16 scale for each block of a head's columns.

use bytemuck::{cast_slice, cast_slice_mut};
use cuca_graph::{Cache, PAGE};
use half::f16;

use crate::math::{ROUNDER, update};
use crate::simd::{Simd, prefetch};

const BLOCK: usize = Cache::BLOCK;

/// The bytes of a page's keys, or of its values: the codes, then the scales as [blocks, positions].
pub fn bytes(head_size: usize) -> usize {
    PAGE * (head_size + 2 * head_size.div_ceil(BLOCK))
}

/// Stores the head of position `at`. Its codes start at `first`, and lie `step` apart.
#[inline(always)]
pub fn store(head: &[f32], at: usize, (first, step): (usize, usize), out: &mut [u8]) {
    let (codes, scales) = out.split_at_mut(PAGE * head.len());
    let (scales, mut places) = (cast_slice_mut(scales), codes[first..].iter_mut().step_by(step));
    for (number, block) in head.chunks(BLOCK).enumerate() {
        // Compared as bits, a NaN is the largest. Like a peak too large, it makes the scale NaN.
        let peak = f32::from_bits(block.iter().fold(0, |top, x| top.max(x.abs().to_bits())));
        scales[number * PAGE + at] =
            if peak / 127.0 < 65520.0 { f16::from_f32(peak / 127.0) } else { f16::NAN };
        let (inverse, mut rounded) = (if peak > 1e-30 { 127.0 / peak } else { 0.0 }, [0; BLOCK]);
        update!(_, x in rounded, block => (x * inverse + ROUNDER).to_bits() as u8);
        rounded[..block.len()].iter().zip(&mut places).for_each(|(&code, place)| *place = code);
    }
}

/// From codes that are [head size, positions] to floats of that shape.
#[inline(always)]
pub fn read_keys<S: Simd>(simd: S, page: &[u8], head_size: usize, out: &mut [f32]) {
    let (codes, scales) = page.split_at(PAGE * head_size);
    let blocks = codes.chunks(BLOCK * PAGE).zip(out.chunks_mut(BLOCK * PAGE));
    for ((codes, out), scales) in blocks.zip(cast_slice(scales).as_chunks().0) {
        let scales = widened(simd, scales);
        for (codes, out) in codes.as_chunks::<PAGE>().0.iter().zip(out.as_chunks_mut::<PAGE>().0) {
            prefetch(codes.as_ptr().wrapping_add(page.len()));
            for at in 0..PAGE {
                out[at] = f32::from(codes[at] as i8) * scales[at];
            }
        }
    }
}

/// From codes that are [positions, head size] to floats that are [positions, padded], for as many
/// positions as `out` holds.
#[inline(always)]
pub fn read_values<S: Simd>(simd: S, page: &[u8], [size, padded]: [usize; 2], out: &mut [f32]) {
    let (codes, scales) = page.split_at(PAGE * size);
    for (number, scales) in cast_slice(scales).as_chunks().0.iter().enumerate() {
        let rows = codes.chunks(size).zip(out.chunks_mut(padded));
        for ((codes, out), scale) in rows.zip(widened(simd, scales)) {
            let (codes, out) = (&codes[number * BLOCK..], &mut out[number * BLOCK..]);
            prefetch(codes.as_ptr().wrapping_add(page.len()));
            if let (Some(codes), Some(out)) =
                (codes.first_chunk::<BLOCK>(), out.first_chunk_mut::<BLOCK>())
            {
                update!(_, code in out, codes => f32::from(code as i8) * scale);
            } else {
                out.fill(0.0);
                update!(_, code in out, codes => f32::from(code as i8) * scale);
            }
        }
    }
}

#[inline(always)]
fn widened<S: Simd>(simd: S, halves: &[f16; PAGE]) -> [f32; PAGE] {
    let mut floats = [0.0; PAGE];
    for (index, halves) in halves.chunks_exact(S::LANES).enumerate() {
        // SAFETY: the chunk has `LANES` values.
        simd.set(&mut floats, index, unsafe { simd.load_halves(halves.as_ptr()) });
    }
    floats
}
