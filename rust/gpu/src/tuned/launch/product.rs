//! Launches products: `matvec` for a few rows, a tiled kernel for more.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{Matmul, Norm, Result, View};

use super::small::ACROSS;
use super::tiling::{is_slight, matvec_spec, shares};
use super::{Columns, Pass, Target, buffer, matrix, units};
use crate::tuned::kernels::Real;
use crate::tuned::kernels::elementwise::join_halves;
use crate::tuned::kernels::math::Join;
use crate::tuned::kernels::matvec::{self, InputNorm, Mode, PartLaunch};
use crate::tuned::kernels::route::RouterLaunch;
use crate::tuned::kernels::rows::InputLaunch;
use crate::tuned::memory::stride;
use crate::tuned::resident::Scratch;
use crate::tuned::weights::Product;

/// The most matrices that one `matvec` takes.
const PARTS: usize = 3;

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

    pub(super) fn input(&self, Operand { columns, .. }: &Operand) -> InputLaunch {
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
            let floats_on_lanes = self.hardware.matrix_unit.is_none() && !product.is_quantized();
            let few = self.count <= if floats_on_lanes { 8 } else { 1 }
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
            let (mut input, mut folded) = (self.input(x), SequenceArg::new());
            if let Some((columns, rest)) =
                self.index.checked_sub(1).and_then(|index| self.folded(index))
            {
                input = self.input(&Operand { columns, norm: x.norm });
                folded.push(rest);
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
                    input,
                    folded,
                    self.router(routes),
                    self.prefetch(self.next_product()).0,
                    self.sink(out),
                    *spec,
                );
            });
        }
    }
}
