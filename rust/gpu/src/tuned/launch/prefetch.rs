//! Chooses the weights that a launch prefetches for a later one.

use cubecl::prelude::*;
use cuca_graph::Op;

use super::{Pass, buffer};
use crate::tuned::hardware::Level;
use crate::tuned::kernels::nvidia::prefetch::{LINE, Prefetch, PrefetchLaunch};

/// About what the memory delivers between two kernels. More holds up the end of the first.
const CORE_BYTES: usize = 32 << 10;

impl Pass<'_> {
    /// The start of a node's weights, and how many lines that is. Which experts a node will read is
    /// not known, and a host node's weights have yet to arrive.
    pub(super) fn prefetch(&self, index: Option<usize>) -> (SequenceArg<Prefetch>, usize) {
        let mut prefetch = SequenceArg::new();
        if self.hardware.level < Level::Mma {
            return (prefetch, 0);
        }
        let dense = index.filter(|&index| matches!(self.on.graph.nodes[index].op, Op::Matmul(_)));
        let resident = dense.map(|index| &self.on.nodes[index]).filter(|it| it.streamed.is_empty());
        let piece = resident.map(|node| &node.products[0].pieces[0]);
        let lines = piece.map_or(0, |it| it.bytes.min(CORE_BYTES * self.hardware.cores) / LINE);
        let quads = piece.map_or_else(|| self.nothing(), |piece| buffer(&piece.handle));
        prefetch.push(PrefetchLaunch::new(quads, lines));
        (prefetch, lines)
    }

    pub(super) fn next_product(&self) -> Option<usize> {
        let nodes = &self.on.nodes;
        (self.index + 1..nodes.len()).find(|&index| !nodes[index].products.is_empty())
    }
}
