//! Settles a tiled product's kernel and splits, and which launch sums the splits.

use cuca_graph::format::CHUNK;
use cuca_graph::{Op, Result};

use super::nvidia::plan::{Plan, plan};
use super::nvidia::spread::runs;
use super::prepare::Arrangement;
use super::splits::PartsLaunch;
use super::tiled::Order;
use super::tiling::{Tiled, split_span};
use crate::device::hardware::Hardware;
use crate::exec::resident::Scratch;
use crate::ops::{Columns, Pass, buffer};
use crate::weights::layout::TILE;
use crate::weights::{Piece, Product};

/// The most tokens for which pieces share a launch of `gemm`, and the most pieces of any launch: Metal
/// has room for 31 buffers.
const SHARED_TOKENS: usize = 32;
const SHARED_PIECES: usize = 4;

/// One product's way through the tiled kernels, for `rows` rows of input.
pub struct Cut<'a> {
    hardware: &'a Hardware,
    product: &'a Product,
    rows: usize,
    planned: Option<Tiled>,
    /// The rows of all its pieces, in whole tiles.
    height: usize,
    /// Chunks for each split.
    pub span: usize,
    pub splits: usize,
}

impl<'a> Cut<'a> {
    pub fn new(
        hardware: &'a Hardware,
        product: &'a Product,
        order: Option<&Order>,
        rows: usize,
    ) -> Self {
        let height = product.pieces.iter().map(|piece| piece.tiles * TILE).sum();
        let planned = order
            .map(|order| Plan { kernel: order.kernel, span: product.chunks.next_multiple_of(4) })
            .or_else(|| plan(hardware, product, rows, height));
        let span =
            planned.map_or_else(|| split_span(hardware, product, rows, height), |it| it.span);
        let (planned, splits) = (planned.map(|plan| plan.kernel), product.chunks.div_ceil(span));
        Self { hardware, product, rows, planned, height, span, splits }
    }

    /// For a piece of `height` rows.
    pub fn kernel(&self, height: usize) -> Tiled {
        let quantized = self.product.is_quantized();
        let choose = || Tiled::choose(self.hardware, quantized, self.rows, height, self.splits);
        self.planned.unwrap_or_else(choose)
    }

    /// The pieces of each launch. Only kernels for a batch take several.
    pub fn launches(&self) -> Vec<&'a [Piece]> {
        let shared = match self.reader() {
            Tiled::MmaSmallBatch(_) => true,
            Tiled::Wgmma(_) => self.planned.is_some(),
            Tiled::Gemm(_) => self.planned.is_none() && self.rows <= SHARED_TOKENS,
            _ => false,
        };
        let pieces = &self.product.pieces;
        if shared {
            runs(pieces).flat_map(|run| run.chunks(SHARED_PIECES)).collect()
        } else {
            pieces.chunks(1).collect()
        }
    }

    /// A kernel that takes the input in the form that all of them do, which depends on the tokens alone.
    pub fn reader(&self) -> Tiled {
        self.kernel(TILE)
    }

    /// Where the splits' results go.
    pub fn room(&self, pass: &Pass) -> Result<Columns> {
        pass.scratch_rows(Scratch::Splits, self.splits * self.rows, self.height)
    }

    pub fn parts(&self, room: &Columns) -> PartsLaunch {
        let (pitch, width) = (room.stride / 4, self.product.outputs);
        PartsLaunch::new(buffer(&room.handle), pitch, width, self.splits, self.rows)
    }
}

impl<'a> Pass<'a> {
    /// If this node is a dense product that is tiled.
    pub(super) fn cut(&self) -> Option<Cut<'a>> {
        let product = self.model.nodes[self.index].products.first()?;
        let tiled = matches!(self.node.op, Op::Matmul(_)) && !self.has_few_rows(product);
        tiled.then(|| Cut::new(self.hardware, product, None, self.count))
    }

    /// This node's cut, if it has splits that the next node sums as it prepares its input.
    pub fn summed_by_next(&self) -> Option<Cut<'a>> {
        // Where kernels overlap, a launch costs less than having only a cube for each row.
        let next = self.beside(self.index + 1).filter(|_| !self.client.features().cube_cluster)?;
        let (Op::Matmul(own), Op::Matmul(reader)) = (&self.node.op, &next.node.op) else {
            return None;
        };
        let result = self.model.graph.whole(self.node.out);
        // The row passes through shared memory, beside two small reductions.
        let fits = result.width.is_multiple_of(CHUNK)
            && 4 * result.width + 1024 <= self.hardware.shared_bytes.min(48 << 10);
        let follows = own.gate.is_none() && reader.x == result && fits;
        let cut = follows.then(|| self.cut())?.filter(|cut| cut.splits > 1)?;
        let reader = next.cut()?.reader();
        (reader.rounded_tokens().is_none() && reader.arrangement() != Arrangement::Lanes)
            .then_some(cut)
    }
}
