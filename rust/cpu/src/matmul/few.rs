//! Products of a few tokens, as in a batch that decodes or in the check of a draft.
//!
//! They are too few to pay for unpacking weights to memory. So a chunk stays in registers while the
//! tokens pass by, and memory is read all the while, as it is for one token.

use std::marker::PhantomData;

use super::Inputs;
use super::rounding::{Rounded, WORDS};
use crate::simd::opaque;

/// The most tokens that any level takes this way.
pub const MOST: usize = 24;

/// The prepared rows of some tokens.
pub struct Few<'a> {
    rows: [*const Rounded; MOST],
    count: usize,
    /// In each row.
    chunks: usize,
    borrow: PhantomData<&'a [Rounded]>,
}

impl<'a> Few<'a> {
    pub fn new(x: &Inputs<'a>) -> Self {
        let (mut rows, count) = ([std::ptr::null(); MOST], x.count());
        for (token, row) in rows[..count].iter_mut().enumerate() {
            *row = x.row(token).as_ptr().cast();
        }
        Self { rows, count, chunks: x.table.width / WORDS, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// Calls `take` with each token's `N` chunks from `first` on, and with its entry of `sums`.
    ///
    /// # Safety
    /// `first + N` is at most [`Few::chunks`], and `sums` has at most [`Few::count`] entries.
    #[inline(always)]
    pub unsafe fn each<const N: usize, T>(
        &self,
        first: usize,
        sums: &mut [T],
        mut take: impl FnMut(&[Rounded; N], &mut T),
    ) {
        // Else the compiler multiplies again for each token.
        let offset = opaque(std::ptr::without_provenance(first * size_of::<Rounded>())).addr();
        for (row, sum) in self.rows.iter().zip(sums) {
            // SAFETY: the caller's promise, and any bits are a chunk.
            take(unsafe { &*opaque(row.byte_add(offset).cast()).cast() }, sum);
        }
    }
}
