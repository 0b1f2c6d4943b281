//! Brings a product's first weights into the L2 cache while the memory would be idle.

use cubecl::prelude::*;
use cuca_graph::Op;

use crate::device::hardware::Level;
use crate::ops::common::Quad;
use crate::ops::{Pass, buffer};

/// Bytes that one unit asks for.
pub const LINE: usize = 64;

/// The first `lines` lines of a matrix.
#[derive(CubeLaunch, CubeType)]
pub struct Prefetch {
    pub quads: Box<[Quad]>,
    pub lines: usize,
}

/// Nothing waits for the line to arrive. `prefetch` is empty on cards of other makers.
#[cube]
pub fn request(prefetch: &Sequence<Prefetch>, line: usize) {
    #[unroll]
    for i in 0..prefetch.len() {
        let wanted = &prefetch[i];
        if line < wanted.lines {
            let address = wanted.quads[line * comptime![LINE / 16]..].as_ptr();
            gpu_asm!("prefetch.global.L2 [{}];", mem_in(_) address, options(explicit_mem));
        }
    }
}

impl Pass<'_> {
    /// The start of a node's weights, of so many bytes for each core, and how many lines that is. Which
    /// experts a node will read is not known, and a host node's weights have yet to arrive.
    pub fn prefetch_bytes(
        &self,
        index: Option<usize>,
        bytes: usize,
    ) -> (SequenceArg<Prefetch>, usize) {
        let mut prefetch = SequenceArg::new();
        if self.hardware.level < Level::Mma {
            return (prefetch, 0);
        }
        let dense =
            index.filter(|&index| matches!(self.model.graph.nodes[index].op, Op::Matmul(_)));
        let resident =
            dense.map(|index| &self.model.nodes[index]).filter(|it| it.streamed.is_empty());
        let piece = resident.map(|node| &node.products[0].pieces[0]);
        let lines = piece.map_or(0, |it| it.bytes.min(bytes * self.hardware.cores) / LINE);
        let quads = piece.map_or_else(|| self.nothing(), |piece| buffer(&piece.handle));
        prefetch.push(PrefetchLaunch::new(quads, lines));
        (prefetch, lines)
    }

    pub fn next_product(&self) -> Option<usize> {
        let nodes = &self.model.nodes;
        (self.index + 1..nodes.len()).find(|&index| !nodes[index].products.is_empty())
    }
}
