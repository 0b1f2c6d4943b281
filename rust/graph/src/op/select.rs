//! The choice of the keys that sparse attention reads.

use serde::Deserialize;

use crate::check::{Verdict, Walk, entry, require, sizes};
use crate::*;

/// For each token, the numbers of the `budget` best blocks of its sequence, in rising order.
///
/// A block is `block` positions, and its key is `k` at the last of them, kept as f16. A token scores
/// each block that ends at or before it by `sum over heads of max(q·key, 0)`, and the lower number
/// wins a tie. With no more blocks than the budget, the result is `0..budget`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Select {
    /// [heads, the width of `k`].
    pub q: View,
    pub k: View,
    pub block: usize,
    pub budget: usize,
    /// It lends its pages. In place of their keys, they hold those of the blocks that end in them.
    pub cache: CacheId,
}

impl Select {
    /// The scores that are held at a time, unless one row has more.
    const SCORES: usize = 8 << 20;

    /// The blocks that a page has room for, in whole vectors.
    pub fn slots(&self) -> usize {
        PAGE.div_ceil(self.block).next_multiple_of(16)
    }

    /// The floats of working memory for so many rows, of which each scores up to `blocks`.
    pub fn room(rows: usize, blocks: usize) -> usize {
        rows.saturating_mul(blocks).min(Self::SCORES.max(blocks))
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            rows: Some(Rows::Tokens),
            state: Some(State::Cache(self.cache)),
            scored_block: Some(self.block),
            ..Needs::on(&[self.q, self.k])
        }
    }

    pub(super) fn check(&self, walk: &mut Walk) -> Verdict<usize> {
        let size = self.k.width;
        sizes("it", &[self.block, self.budget])?;
        require!(size.is_multiple_of(8), "its keys have {size} columns, not a multiple of 8");
        require!(self.q.width.is_multiple_of(size), "its queries are not heads of {size}");
        let cache = *entry("cache", &walk.graph.caches, self.cache)?;
        let plain = cache.heads == 1 && cache.window.is_none() && !cache.quantized;
        let fits = self.slots() * size <= PAGE * cache.head_size;
        require!(plain && fits, "its cache cannot hold its keys");
        walk.write_cache(self.cache).map(|()| self.budget)
    }
}
