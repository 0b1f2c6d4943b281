//! Lays prepared activations out as tiles read them, once for all of a job's tasks.

use cuca_graph::format::CHUNK;

use super::rounding::Rounding;
use super::tiled::{BAND, BAND_WORDS, Band, gather, whole};
use super::{Product, RowList};
use crate::memory::{Parts, Table, piece};
use crate::pool::Pool;
use crate::simd::Simd;

/// The tokens of a product, in one form. A *row* is the bands of [`BAND`] tokens, one for each chunk.
struct Set<'a> {
    tokens: &'a RowList<'a>,
    rounding: Rounding,
    first_row: usize,
}

#[derive(Default)]
pub struct Banding<'a> {
    sets: Vec<Set<'a>>,
    /// For each product, the first row of each side that tiles multiply. Empty if there is none.
    firsts: Vec<[Option<usize>; 2]>,
    rows: usize,
    chunks: usize,
}

impl<'a> Banding<'a> {
    pub fn new<S: Simd>(products: &'a [Product<S>], depth: usize) -> Self {
        let mut this = Self { chunks: depth / CHUNK, ..Self::default() };
        for (index, product) in products.iter().enumerate().filter(|it| it.1.is_tiled()) {
            this.firsts.resize(products.len(), [None; 2]);
            for (side, matrix) in product.sides().map(|side| side.matrix).enumerate() {
                let rounding = matrix.rounding().filter(|_| matrix.is_tiled(product.tokens.len()));
                this.firsts[index][side] = rounding.map(|it| this.first_row(&product.tokens, it));
            }
        }
        this
    }

    /// Neighbouring products often have the same tokens, and then share a set.
    fn first_row(&mut self, tokens: &'a RowList<'a>, rounding: Rounding) -> usize {
        let mut same = self.sets.iter().rev().take_while(|set| set.tokens == tokens);
        if let Some(set) = same.find(|set| set.rounding == rounding) {
            return set.first_row;
        }
        let first_row = self.rows;
        self.sets.push(Set { tokens, rounding, first_row });
        self.rows += tokens.len().div_ceil(BAND);
        first_row
    }

    /// The room that all its bands take.
    pub fn floats(&self) -> usize {
        self.rows * self.chunks * BAND_WORDS
    }

    /// `prepared` gives every token's row in a form.
    pub fn fill<'b, 'c>(
        &self,
        pool: &mut Pool,
        prepared: impl Fn(Rounding) -> Table<'c> + Sync,
        room: &'b mut [f32],
    ) -> &'b [Band] {
        if self.rows == 0 {
            return &[];
        }
        let bands = bytemuck::cast_slice_mut(room);
        let rows = Parts::new(bands, self.chunks);
        pool.each(self.rows, |row, _| {
            let set = &self.sets[self.sets.partition_point(|set| set.first_row <= row) - 1];
            let (table, own) =
                (prepared(set.rounding), piece(row - set.first_row, BAND, set.tokens.len()));
            let tokens = own.map(|token| bytemuck::cast_slice(table.row(set.tokens.get(token))));
            // SAFETY: a task has its own row.
            let (tokens, out) =
                (tokens.collect::<Vec<_>>(), unsafe { rows.part(row, 0..self.chunks) });
            match set.rounding.chunks {
                whole::CHUNKS => whole::gather(&tokens, set.rounding.offset, out),
                _ => gather(&tokens, out),
            }
        });
        bands
    }

    /// The band at which a side of a product has its `token`, a multiple of [`BAND`].
    pub fn start(&self, product: usize, side: usize, token: usize) -> Option<usize> {
        Some((self.firsts.get(product)?[side]? + token / BAND) * self.chunks)
    }
}
