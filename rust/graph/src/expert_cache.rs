//! What plans, backends and the engine share of a GPU's cache of the host's experts.

use std::iter::Sum;

use crate::{Experts, Graph, Op};

/// A step of more rows uses most experts, so it multiplies them all on one side.
pub const CACHED_ROWS: usize = 64;

/// How often a token's expert was in the cache, and how often it was not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertUses {
    pub hits: u64,
    pub misses: u64,
}

impl Sum for ExpertUses {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            hits: a.hits + b.hits,
            misses: a.misses + b.misses,
        })
    }
}

impl Graph {
    /// The host's experts nodes that a cache can serve: those whose neighbours and operands are on
    /// the GPU, since the node before looks the experts up and the node after sums them.
    pub fn cacheable(&self, on_host: impl Fn(usize) -> bool) -> Vec<(usize, &Experts)> {
        let from_host =
            |value| self.nodes.iter().position(|it| it.out == value).is_some_and(&on_host);
        let inner = (1..self.nodes.len().saturating_sub(1)).filter_map(|index| {
            let Op::Experts(op) = &self.nodes[index].op else { return None };
            let alone = on_host(index) && !on_host(index - 1) && !on_host(index + 1);
            (alone && !from_host(op.x.value) && !from_host(op.logits.value)).then_some((index, op))
        });
        inner.collect()
    }
}
