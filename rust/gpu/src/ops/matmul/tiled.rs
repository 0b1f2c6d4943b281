//! Launches a product for many tokens: one kernel prepares them, and a tiled one multiplies.

use cubecl::prelude::{BufferArg, SequenceArg};
use cubecl::server::Handle;
use cuca_graph::Result;

use super::Operand;
use super::batch::{BatchLaunch, PartLaunch};
use super::cut::Cut;
use super::dp4a_small_batch;
use super::gemm;
use super::gemm_int8;
use super::nvidia::{mma_pipelined, mma_small_batch, wgmma};
use super::prepare::Prepared;
use super::splits::sum_splits;
use super::tiling::Tiled;
use crate::ops::common::math::Join;
use crate::ops::{ACROSS, Pass, Target, buffer, matrix, units};
use crate::weights::layout::TILE;
use crate::weights::{Piece, Product};

/// The most tokens in a tile of any tiled kernel.
pub const WIDEST_TILE: usize = 256;

/// Rows sorted by expert: see `route::sort`.
pub struct Order {
    pub handle: Handle,
    pub pairs_at: usize,
    pub places: usize,
    /// Pairs for each row of the input.
    pub copies: usize,
    pub kernel: Tiled,
}

/// What a product's kernel may do before the kernel ahead of it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lead {
    /// Its weights are still on their way from the host.
    Nothing,
    /// Load its first weights.
    Weights,
    /// All its work: the kernel ahead multiplies another piece of the same product.
    Whole,
}

impl Pass<'_> {
    pub(super) fn order(&self, order: Option<&Order>) -> BufferArg {
        order.map_or_else(|| self.nothing(), |order| buffer(&order.handle))
    }

    /// Multiplies `rows` rows of `x`; with an order, each by the experts of its pairs.
    pub fn tiled(
        &self,
        product: &Product,
        x: &Operand,
        gate: Option<Join>,
        order: Option<&Order>,
        rows: usize,
        out: &Target,
    ) -> Result<()> {
        let cut = Cut::new(self.hardware, product, order, rows);
        let leads = self.model.nodes[self.index].streamed.is_empty();
        let (read, written) = (self.normed_by_previous()?, self.normed_for_next()?);
        let Prepared { halves, scales, places, row_quads, .. } = match &read {
            Some(normed) => normed.input.clone(),
            None => {
                self.prepare(product, x, order, rows, cut.reader(), leads && order.is_none())?
            }
        };
        let (sides, span, splits) = (1 + usize::from(gate.is_some()), cut.span, cut.splits);
        let parts = (splits > 1).then(|| cut.room(self)).transpose()?;
        let (own_gate, own_out) =
            parts.clone().map_or((gate, out.clone()), |parts| (None, parts.into()));
        let (pairs_at, tiles_at) =
            order.map_or((0, 0), |order| (order.pairs_at, order.pairs_at + places));
        let batch = |piece: &Piece, lead: Lead| {
            let (outputs, column) = if own_gate == gate {
                (piece.outputs, piece.column)
            } else {
                (piece.tiles * TILE, sides * piece.column)
            };
            BatchLaunch::new(
                buffer(&halves),
                buffer(&scales),
                places,
                row_quads,
                rows,
                self.order(order),
                pairs_at,
                tiles_at,
                product.chunks,
                span,
                piece.tiles,
                outputs,
                column,
                piece.first_expert,
                piece.experts,
                lead as u32,
            )
        };
        for (number, pieces) in cut.launches().into_iter().enumerate() {
            let lead = match (leads, number) {
                (false, _) => Lead::Nothing,
                (true, 0) => Lead::Weights,
                (true, _) => Lead::Whole,
            };
            let dense = order.is_none().then_some(rows);
            let kernel = cut.kernel(pieces.iter().map(|piece| piece.tiles * TILE).sum());
            let kernel = kernel.spread(self.hardware, pieces, product.chunks, dense);
            let (tile_tokens, tile_rows) = kernel.tile();
            let down = |piece: &Piece| (piece.tiles * TILE).div_ceil(tile_rows);
            let across = dense.unwrap_or(places).div_ceil(tile_tokens);
            let cubes = [across, pieces.iter().map(down).sum(), splits];
            let cubes =
                if let Tiled::MmaSmallBatch(_) = kernel { [cubes[1], across, 1] } else { cubes };
            let (mut parts, mut first_cube, mut ring) = (SequenceArg::new(), 0, 0);
            for piece in pieces {
                let own = kernel.ring(piece.layout, product.chunks).hinted(
                    self.hardware,
                    kernel.tile(),
                    span,
                    product.chunks,
                );
                parts.push(PartLaunch::new(
                    matrix(piece),
                    batch(piece, lead),
                    first_cube,
                    down(piece),
                    own,
                ));
                (first_cube, ring) = (first_cube + down(piece), ring.max(own.bytes()));
            }
            let bytes = pieces.iter().map(|piece| piece.bytes * piece.experts).sum();
            // SAFETY: see the note in `ops`.
            self.launch("gemm", bytes, cubes, |grid| unsafe {
                let (matrix, batch) = (matrix(&pieces[0]), batch(&pieces[0], lead));
                let (sink, gate) = (self.sink(&own_out), own_gate);
                match kernel {
                    Tiled::Dp4aSmallBatch(spec) => {
                        dp4a_small_batch::dp4a_small_batch::launch_unchecked(
                            self.client,
                            grid,
                            units(spec.block.units),
                            matrix,
                            batch,
                            sink,
                            dp4a_small_batch::Spec { gate, ..spec },
                        )
                    }
                    Tiled::Gemm(spec) => gemm::gemm::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        parts,
                        sink,
                        gemm::Spec { gate, ..spec },
                    ),
                    Tiled::GemmInt8(spec) => gemm_int8::gemm_int8::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        gemm_int8::Spec { gate, ..spec },
                    ),
                    Tiled::MmaSmallBatch(spec) => {
                        let (mut from, mut to) = (SequenceArg::new(), SequenceArg::new());
                        read.iter().for_each(|normed| from.push(normed.reader()));
                        written.iter().for_each(|normed| to.push(normed.writer()));
                        mma_small_batch::mma_small_batch::launch_unchecked(
                            self.client,
                            grid,
                            units(spec.units()),
                            parts,
                            from,
                            sink,
                            to,
                            mma_small_batch::Spec { ring, gate, ..spec },
                        )
                    }
                    Tiled::MmaPipelined(spec) => mma_pipelined::mma_pipelined::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        mma_pipelined::Spec { gate, ..spec },
                    ),
                    Tiled::Wgmma(spec) => wgmma::wgmma::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        parts,
                        sink,
                        wgmma::Spec { ring, gate, ..spec },
                    ),
                }
            });
        }
        if let Some(parts) = parts.filter(|_| self.summed_by_next().is_none()) {
            // SAFETY: see the note in `ops`.
            self.launch(
                "sum splits",
                0,
                [product.outputs.div_ceil(4 * ACROSS), rows, 1],
                |grid| unsafe {
                    sum_splits::launch_unchecked(
                        self.client,
                        grid,
                        units(ACROSS),
                        cut.parts(&parts),
                        self.sink(out),
                        gate,
                    );
                },
            );
        }
        Ok(())
    }
}
