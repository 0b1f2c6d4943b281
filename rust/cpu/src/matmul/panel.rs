//! Reading weights in place, a row in each lane.
//!
//! With rows across the lanes no sum is ever horizontal: each output is one chain of additions
//! along its row, and that chain is the same for one token as for a thousand.

use std::marker::PhantomData;
use std::ops::Range;

use cuca_graph::Weight;

use crate::memory::Buffer;
use crate::simd::{Simd, opaque, prefetch};

/// Bytes of a row in one load, which may reach this far past what it needs.
pub const LOAD: usize = 16;

/// The same `len` bytes of `S::LANES` rows.
#[derive(Clone, Copy)]
pub struct Panel<'a, S> {
    pub simd: S,
    first: *const u8,
    stride: usize,
    len: usize,
    /// Where prefetching stands when reading starts.
    ahead: *const u8,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a, S: Simd> Panel<'a, S> {
    /// From row `row` on; lanes past the weight's end hold anything. `lead` is how many rows
    /// further on to prefetch.
    pub fn new(
        simd: S,
        weight: &'a Weight,
        row: usize,
        bytes: Range<usize>,
        lead: usize,
        copied: &'a mut Buffer<u8>,
    ) -> Self {
        let (tensor, size, selection) = (&*weight.bytes, weight.row_bytes(), weight.selection);
        let (rows, len) = (S::LANES.min(weight.rows - row), bytes.len());
        let start = selection.tensor_row(row);
        let step = if selection.run == 1 { selection.stride } else { 1 };
        let even = selection.tensor_row(row + rows - 1) == start + (rows - 1) * step;
        let inside = (start + (S::LANES - 1) * step) * size + bytes.end + LOAD <= tensor.len();
        let later = selection.tensor_row(row + lead) * size + bytes.start * S::LANES;
        let ahead = tensor.as_ptr().wrapping_add(later);
        let (first, stride) = if even && inside {
            (tensor[start * size + bytes.start..].as_ptr(), step * size)
        } else {
            let copied = copied.room(S::LANES * len + LOAD);
            for (lane, copy) in copied.chunks_mut(len).take(rows).enumerate() {
                copy.copy_from_slice(&weight.row(row + lane)[bytes.clone()]);
            }
            (copied.as_ptr(), len)
        };
        Self { simd, first, stride, len, ahead, borrow: PhantomData }
    }

    /// Its first `count` blocks of `size` bytes. A size of one load may reach past the end.
    #[inline(always)]
    pub fn blocks(self, count: usize, size: usize) -> impl Iterator<Item = Self> {
        let (slack, len) = if size == LOAD { (LOAD - 1, 1) } else { (0, size) };
        assert!(count * size <= self.len + slack);
        (0..count).map(
            #[inline(always)]
            move |index| {
                let ahead = self.ahead.wrapping_add(index * size * S::LANES);
                Self { first: opaque(self.first.wrapping_add(index * size)), len, ahead, ..self }
            },
        )
    }

    /// The loads that it takes to read a row.
    pub fn loads(&self) -> usize {
        self.len.div_ceil(LOAD)
    }

    /// The four words from byte `at` on.
    #[inline(always)]
    pub fn words(&self, at: usize) -> [S::Ints; 4] {
        assert!(at < self.len);
        // SAFETY: `new` made sure that `len + LOAD` bytes of every lane's row are readable.
        unsafe { self.simd.transposed(self.first.add(at), self.stride) }
    }

    /// The eight words from byte `at` on.
    #[inline(always)]
    pub fn eight_words(&self, at: usize) -> [S::Ints; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.words(at), self.words(at + LOAD));
        [a, b, c, d, e, f, g, h]
    }

    /// Prefetches share `index` of a later panel, where a share matches `size` bytes of each row.
    /// Memory is thus asked for in address order and at an even pace, whatever order reads have.
    #[inline(always)]
    pub fn prefetch(&self, index: usize, size: usize) {
        let share = size * S::LANES;
        for line in 0..share.div_ceil(64) {
            prefetch(self.ahead.wrapping_add(index * share + line * 64));
        }
    }
}
