//! Launches a product for many tokens: one kernel prepares them, and a tiled one multiplies.

use cubecl::prelude::BufferArg;
use cubecl::server::Handle;
use cuca_graph::Result;
use cuca_graph::format::CHUNK;

use super::product::Operand;
use super::small::ACROSS;
use super::tiling::{Tiled, split_span};
use super::{Pass, Target, buffer, matrix, units};
use crate::tuned::kernels::dotted::{self, Rounding, round_rows};
use crate::tuned::kernels::elementwise::sum_splits;
use crate::tuned::kernels::gemm::{self, BatchLaunch};
use crate::tuned::kernels::math::Join;
use crate::tuned::kernels::nvidia::{staged, streamed, warpgroup};
use crate::tuned::kernels::prepare::{self, PADDING};
use crate::tuned::layout::TILE;
use crate::tuned::resident::Scratch;
use crate::tuned::weights::Product;

/// The most tokens in a tile of any tiled kernel.
const WIDEST_TILE: usize = 256;

/// Rows sorted by expert: see `route::sort`.
pub struct Order {
    pub handle: Handle,
    pub pairs_at: usize,
    pub places: usize,
    /// Pairs for each row of the input.
    pub copies: usize,
    pub kernel: Tiled,
}

/// A product's input, as `gemm::Batch` has it.
struct Prepared {
    halves: Handle,
    scales: Handle,
    places: usize,
    row_quads: usize,
}

impl Pass<'_> {
    fn order(&self, order: Option<&Order>) -> BufferArg {
        order.map_or_else(|| self.nothing(), |order| buffer(&order.handle))
    }

    fn prepare(
        &self,
        product: &Product,
        x: &Operand,
        order: Option<&Order>,
        rows: usize,
        reader: Tiled,
    ) -> Result<Prepared> {
        let (cols, norm) = (product.chunks * CHUNK, x.norm);
        let (places, copies) = order
            .map_or((rows.next_multiple_of(WIDEST_TILE), 0), |order| (order.places, order.copies));
        let passes = product.pieces.iter().map(|piece| piece.layout.passes()).max().unwrap_or(1);
        let row_quads = passes * cols.next_multiple_of(PADDING) / 8;
        let halves = self.on.scratch(Scratch::Halves, 16 * places * row_quads)?;
        let scales = self.on.scratch(Scratch::Scales, 4 * places)?;
        let crew = self.hardware.crew((cols / 16).min(512));
        let (prefetch, lines) =
            self.prefetch(matches!(reader, Tiled::Streamed(_)).then_some(self.index));
        // SAFETY: see the note in `launch`. A rounded row is shorter than one of halves.
        self.launch("prepare", 0, [rows + lines.div_ceil(crew.units), 1, 1], |grid| unsafe {
            let (client, dim, x, order) =
                (self.client, units(crew.units), self.input(x), self.order(order));
            let (halves, scales) = (buffer(&halves), buffer(&scales));
            if let Tiled::Dotted(dotted::Spec { tokens, .. }) = reader {
                let spec = Rounding { crew, chunks: product.chunks, norm, tokens };
                round_rows::launch_unchecked(
                    client, grid, dim, x, order, halves, scales, copies, spec,
                );
            } else {
                let spec =
                    prepare::Spec { crew, cols, norm, arrangement: reader.arrangement(), passes };
                prepare::prepare::launch_unchecked(
                    client, grid, dim, x, order, halves, scales, copies, places, rows, prefetch,
                    spec,
                );
            }
        });
        Ok(Prepared { halves, scales, places, row_quads })
    }

    /// Multiplies `rows` rows of `x`; with an order, each by the experts of its pairs.
    pub(super) fn tiled(
        &self,
        product: &Product,
        x: &Operand,
        gate: Option<Join>,
        order: Option<&Order>,
        rows: usize,
        out: &Target,
    ) -> Result<()> {
        let kernel = |height, splits| {
            order.map_or_else(
                || Tiled::choose(self.hardware, product.is_quantized(), rows, height, splits),
                |order| order.kernel,
            )
        };
        // The input's form depends on the tokens alone.
        let Prepared { halves, scales, places, row_quads } =
            self.prepare(product, x, order, rows, kernel(TILE, 1))?;
        let sides = 1 + usize::from(gate.is_some());
        let height: usize = product.pieces.iter().map(|piece| piece.tiles * TILE).sum();
        let span = if order.is_some() {
            product.chunks.next_multiple_of(4)
        } else {
            split_span(self.hardware, product, rows, height)
        };
        let splits = product.chunks.div_ceil(span);
        let parts = (splits > 1)
            .then(|| self.scratch_rows(Scratch::Splits, splits * rows, height))
            .transpose()?;
        let (own_gate, own_out) =
            parts.clone().map_or((gate, out.clone()), |parts| (None, parts.into()));
        for piece in &product.pieces {
            let height = piece.tiles * TILE;
            let kernel = kernel(height, splits);
            let (pairs_at, tiles_at) =
                order.map_or((0, 0), |order| (order.pairs_at, order.pairs_at + places));
            let (outputs, column) = if own_gate == gate {
                (piece.outputs, piece.column)
            } else {
                (height, sides * piece.column)
            };
            let batch = BatchLaunch::new(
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
            );
            let tokens = if order.is_some() { places } else { rows };
            let kernel = kernel.spread(self.hardware, piece, product.chunks);
            let cubes =
                [tokens.div_ceil(kernel.tile().0), height.div_ceil(kernel.tile().1), splits];
            // SAFETY: see the note in `launch`.
            self.launch("gemm", piece.bytes * piece.experts, cubes, |grid| unsafe {
                let (matrix, sink, gate) = (matrix(piece), self.sink(&own_out), own_gate);
                match kernel {
                    Tiled::Dotted(spec) => dotted::dotted::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.crew.units),
                        matrix,
                        batch,
                        sink,
                        dotted::Spec { gate, ..spec },
                    ),
                    Tiled::Gemm(spec) => gemm::gemm::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        gemm::Spec { gate, ..spec },
                    ),
                    Tiled::Streamed(spec) => streamed::streamed::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        streamed::Spec { gate, ..spec },
                    ),
                    Tiled::Staged(spec) => staged::staged::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        staged::Spec { gate, ..spec },
                    ),
                    Tiled::Warpgroup(spec) => warpgroup::warpgroup::launch_unchecked(
                        self.client,
                        grid,
                        units(spec.units()),
                        matrix,
                        batch,
                        sink,
                        warpgroup::Spec { gate, ..spec },
                    ),
                }
            });
        }
        if let Some(parts) = parts {
            // SAFETY: see the note in `launch`.
            self.launch(
                "sum splits",
                0,
                [product.outputs.div_ceil(ACROSS), rows, 1],
                |grid| unsafe {
                    sum_splits::launch_unchecked(
                        self.client,
                        grid,
                        units(ACROSS),
                        parts.source(),
                        self.sink(out),
                        product.outputs,
                        splits,
                        rows,
                        gate,
                    );
                },
            );
        }
        Ok(())
    }
}
