//! Launches products: `matvec` for a few rows, a tiled kernel for more.

mod batch;
mod cut;
mod dp4a_small_batch;
pub mod gemm;
mod gemm_int8;
pub mod handover;
pub mod matvec;
pub mod nvidia;
pub mod prepare;
mod preparing;
mod rounded;
mod splits;
pub mod tiled;
pub mod tiling;

use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{Matmul, Norm, Result, View};

use super::common::math::Join;
use super::common::rows::InputLaunch;
use super::experts::route::RouterLaunch;
use super::{ACROSS, Columns, Pass, Target, buffer, units};
use crate::device::memory::stride;
use crate::exec::resident::Scratch;
use crate::weights::Product;
use matvec::{InputNorm, Mode};
use splits::join_halves;
use tiling::is_slight;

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
    pub fn scratch_rows(&self, kind: Scratch, rows: usize, width: usize) -> Result<Columns> {
        Ok(Columns::whole(self.model.scratch(kind, 4 * rows * stride(width))?, width))
    }

    pub fn operand(&self, x: View, norm: Option<Norm>) -> Result<Operand> {
        let mut columns = self.columns(x);
        if !columns.start.is_multiple_of(4) || !columns.width.is_multiple_of(CHUNK) {
            let aligned =
                self.scratch_rows(Scratch::Aligned, self.count, x.width.next_multiple_of(CHUNK))?;
            self.map(&columns, &aligned.clone().into(), false);
            columns = aligned;
        }
        Ok(Operand { columns, norm: norm.map(InputNorm::of) })
    }

    pub fn input(&self, Operand { columns, .. }: &Operand) -> InputLaunch {
        InputLaunch::new(
            buffer(&columns.handle),
            columns.start / 4,
            columns.stride / 4,
            self.constant(0),
        )
    }

    pub fn router(&self, routes: Option<&Routes>) -> RouterLaunch {
        match routes {
            Some(Routes { logits, routes }) => {
                RouterLaunch::new(self.source(Some(*logits)), self.constant(1), buffer(routes))
            }
            None => RouterLaunch::new(self.source(None), self.nothing(), self.nothing()),
        }
    }

    pub fn matmul(&self, op: &Matmul, out: &Target) -> Result<()> {
        let (product, x) =
            (&self.model.nodes[self.index].products[0], self.operand(op.x, op.norm)?);
        self.gated(product, op.gate.map(Join::from), self.count, out, |gate, out| {
            let few = self.has_few_rows(product);
            match few.then(|| self.matvec_specs(product, &x, gate, Mode::Dense)).flatten() {
                Some(specs) => self.matvec(product, &x, &specs, None, self.count, out),
                None => self.tiled(product, &x, gate, None, self.count, out)?,
            }
            Ok(())
        })
    }

    /// Whether `matvec` is the quicker. Each row reads the weights again there, which beats a mostly
    /// empty tile only where no kernel for a few rows applies.
    fn has_few_rows(&self, product: &Product) -> bool {
        let floats_on_lanes = self.hardware.matrix_unit.is_none() && !product.is_quantized();
        let most = if floats_on_lanes { 8 } else { 1 + usize::from(self.hardware.emulates_dots) };
        self.count <= most || is_slight(self.hardware, product, self.count)
    }

    /// Has `multiply` apply the gate where it can, and else joins its two halves afterwards.
    pub fn gated(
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
        // SAFETY: see the note in `ops`.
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
}
