//! Launches products: `matvec` for a few rows, `prepare` and a tiled kernel for more.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{Matmul, Norm, Result, View};

use super::small::ACROSS;
use super::tiling::{Tiled, is_slight, matvec_spec, shares, split_span};
use super::{Columns, Pass, Target, buffer, matrix, units};

use crate::tuned::kernels::Real;
use crate::tuned::kernels::elementwise::{join_halves, sum_splits};
use crate::tuned::kernels::gemm::{self, BatchLaunch};
use crate::tuned::kernels::math::Join;
use crate::tuned::kernels::matvec::{self, InputNorm, Mode, PartLaunch};
use crate::tuned::kernels::nvidia::{staged, streamed, warpgroup};
use crate::tuned::kernels::prepare::{self, PADDING};
use crate::tuned::kernels::route::RouterLaunch;
use crate::tuned::kernels::rows::InputLaunch;
use crate::tuned::layout::TILE;
use crate::tuned::memory::stride;
use crate::tuned::resident::Scratch;
use crate::tuned::weights::Product;

/// The most matrices that one `matvec` takes.
const PARTS: usize = 3;
/// The most tokens in a tile of any tiled kernel.
const WIDEST_TILE: usize = 256;

/// A product's input: aligned, and a whole number of chunks wide.
pub struct Operand {
    pub columns: Columns,
    pub norm: Option<InputNorm>,
}

/// What the kernels of an experts node share.
pub struct Routes {
    pub logits: View,
    pub routes: Handle,
}

/// Rows sorted by expert: see `route::sort`.
pub struct Order {
    pub handle: Handle,
    pub pairs_at: usize,
    pub places: usize,
    /// Pairs for each row of the input.
    pub copies: usize,
    pub kernel: Tiled,
}

impl Pass<'_> {
    pub(super) fn scratch_rows(&self, kind: Scratch, rows: usize, width: usize) -> Result<Columns> {
        Ok(Columns::whole(self.on.scratch(kind, 4 * rows * stride(width))?, width))
    }

    pub(super) fn operand(&self, x: View, norm: Option<Norm>) -> Result<Operand> {
        let mut columns = self.columns(x);
        if !columns.start.is_multiple_of(4) || !columns.width.is_multiple_of(CHUNK) {
            let aligned =
                self.scratch_rows(Scratch::Aligned, self.count, x.width.next_multiple_of(CHUNK))?;
            self.map(&columns, &aligned.clone().into(), false);
            columns = aligned;
        }
        let norm = norm.map(|norm| InputNorm {
            width: x.width,
            epsilon: Real::new(norm.epsilon),
            gain: norm.gain.is_some(),
        });
        Ok(Operand { columns, norm })
    }

    fn input(&self, Operand { columns, .. }: &Operand) -> InputLaunch {
        InputLaunch::new(
            buffer(&columns.handle),
            columns.start / 4,
            columns.stride / 4,
            self.constant(0),
        )
    }

    pub(super) fn router(&self, routes: Option<&Routes>) -> RouterLaunch {
        match routes {
            Some(Routes { logits, routes }) => {
                RouterLaunch::new(self.source(Some(*logits)), self.constant(1), buffer(routes))
            }
            None => RouterLaunch::new(self.source(None), self.nothing(), self.nothing()),
        }
    }

    pub(super) fn matmul(&self, op: &Matmul, out: &Target) -> Result<()> {
        let (product, x) = (&self.on.nodes[self.index].products[0], self.operand(op.x, op.norm)?);
        self.gated(product, op.gate.map(Join::from), self.count, out, |gate, out| {
            // Each row reads the weights again, which beats a mostly empty tile only on plain lanes.
            let few = self.count <= if self.hardware.matrix_unit.is_some() { 1 } else { 8 }
                || is_slight(self.hardware, product, self.count);
            match few.then(|| self.matvec_specs(product, &x, gate, Mode::Dense)).flatten() {
                Some(specs) => self.matvec(product, &x, &specs, None, self.count, out),
                None => self.tiled(product, &x, gate, None, self.count, out)?,
            }
            Ok(())
        })
    }

    /// Has `multiply` apply the gate where it can, and else joins its two halves afterwards.
    pub(super) fn gated(
        &self,
        product: &Product,
        gate: Option<Join>,
        rows: usize,
        out: &Target,
        multiply: impl FnOnce(Option<Join>, &Target) -> Result<()>,
    ) -> Result<()> {
        let Some(kind) = gate.filter(|_| !product.interleaved) else { return multiply(gate, out) };
        let (both, width) =
            (self.scratch_rows(Scratch::Unjoined, rows, product.outputs)?, product.outputs / 2);
        multiply(None, &both.clone().into())?;
        // SAFETY: see the note in `launch`.
        self.launch("join", 0, [rows, width.div_ceil(ACROSS), 1], |grid| unsafe {
            join_halves::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                both.source(),
                self.sink(out),
                width,
                kind,
            );
        });
        Ok(())
    }

    /// One for each launch; nothing where `matvec` cannot take this product.
    pub(super) fn matvec_specs(
        &self,
        product: &Product,
        x: &Operand,
        gate: Option<Join>,
        mode: Mode,
    ) -> Option<Vec<matvec::Spec>> {
        let spec = |pieces| matvec_spec(self.hardware, pieces, product.chunks, x.norm, gate, mode);
        product.pieces.chunks(PARTS).map(spec).collect()
    }

    pub(super) fn matvec(
        &self,
        product: &Product,
        x: &Operand,
        specs: &[matvec::Spec],
        routes: Option<&Routes>,
        rows: usize,
        out: &Target,
    ) {
        for (pieces, spec) in product.pieces.chunks(PARTS).zip(specs) {
            let (mut parts, mut end) = (SequenceArg::new(), 0);
            for (piece, share) in pieces.iter().zip(shares(self.hardware, pieces, spec, rows)) {
                let cubes = piece.tiles.div_ceil(share);
                parts.push(PartLaunch::new(
                    matrix(piece),
                    end,
                    cubes,
                    share,
                    piece.tiles,
                    piece.outputs,
                    piece.column,
                    piece.first_expert,
                    piece.experts,
                ));
                end += cubes;
            }
            let reads = match spec.mode {
                Mode::Dense => 1,
                Mode::Summed(used) => rows * used,
                Mode::Route(_) | Mode::Listed => rows,
            };
            let bytes = reads * pieces.iter().map(|piece| piece.bytes).sum::<usize>();
            let kernel = if spec.mode == Mode::Dense || spec.gate.is_some() {
                "matvec"
            } else {
                "matvec down"
            };
            // SAFETY: see the note in `launch`.
            self.launch(kernel, bytes, [end, rows, 1], |grid| unsafe {
                let dim = units(spec.crew.units);
                matvec::matvec::launch_unchecked(
                    self.client,
                    grid,
                    dim,
                    parts,
                    self.input(x),
                    self.router(routes),
                    self.sink(out),
                    *spec,
                );
            });
        }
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
        let (cols, places) = (
            product.chunks * CHUNK,
            order.map_or(rows.next_multiple_of(WIDEST_TILE), |order| order.places),
        );
        let passes = product.pieces.iter().map(|piece| piece.layout.passes()).max().unwrap_or(1);
        let row_quads = passes * cols.next_multiple_of(PADDING) / 8;
        let halves = self.on.scratch(Scratch::Halves, 16 * places * row_quads)?;
        let scales = self.on.scratch(Scratch::Scales, 4 * places)?;
        let order_buffer = || order.map_or_else(|| self.nothing(), |order| buffer(&order.handle));
        let crew = self.hardware.crew((cols / 16).min(512));
        let kernel = |height, splits| {
            order.map_or_else(
                || Tiled::choose(self.hardware, rows, height, splits),
                |order| order.kernel,
            )
        };
        // It depends on the tokens alone.
        let arrangement = kernel(TILE, 1).arrangement();
        let spec = prepare::Spec { crew, cols, norm: x.norm, arrangement, passes };
        // SAFETY: see the note in `launch`.
        self.launch("prepare", 0, [rows, 1, 1], |grid| unsafe {
            let (dim, copies) = (units(crew.units), order.map_or(0, |order| order.copies));
            prepare::prepare::launch_unchecked(
                self.client,
                grid,
                dim,
                self.input(x),
                order_buffer(),
                buffer(&halves),
                buffer(&scales),
                copies,
                places,
                spec,
            );
        });
        let sides = 1 + usize::from(gate.is_some());
        let height: usize = product.pieces.iter().map(|piece| piece.tiles * TILE).sum();
        let span = if order.is_some() {
            product.chunks.next_multiple_of(4)
        } else {
            split_span(self.hardware, rows, height, product.chunks)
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
                order_buffer(),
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
            let cubes =
                [tokens.div_ceil(kernel.tile().0), height.div_ceil(kernel.tile().1), splits];
            let busy = order.map_or(1, |_| piece.experts) * cubes[1];
            let kernel = kernel.spread(self.hardware, busy, product.chunks);
            // SAFETY: see the note in `launch`.
            self.launch("gemm", piece.bytes * piece.experts, cubes, |grid| unsafe {
                let (matrix, sink, gate) = (matrix(piece), self.sink(&own_out), own_gate);
                match kernel {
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
