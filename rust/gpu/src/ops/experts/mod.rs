//! Launches an experts node: two matvecs for a few tokens, a grouped product for more.

pub mod route;
mod shares;

use cuca_graph::{Activation, Experts, Result};

use super::common::math::Join;
use super::matmul::matvec::{InputNorm, Mode, Spec};
use super::matmul::tiled::Order;
use super::matmul::tiling::Tiled;
use super::matmul::{Operand, Routes};
use super::{ACROSS, Pass, Target, buffer, units};
use crate::exec::resident::Scratch;
use crate::weights::layout::TILE;
use route::{Routing, mix, sort};

impl Pass<'_> {
    pub fn experts(&self, op: &Experts, out: &Target) -> Result<()> {
        let [up, down] = [0, 1].map(|which| &*self.model.nodes[self.index].products[which]);
        let (experts, pairs) = (op.logits.width, self.count * op.used);
        let routes = self.model.scratch(Scratch::Routes(experts), 8 * pairs)?;
        let routes = Routes { logits: op.logits, routes };
        let (x, gate) = (self.operand(op.x, op.norm)?, op.gate.map(|_| Join::from(op.join)));
        let width = if up.interleaved || gate.is_none() { up.outputs } else { up.outputs / 2 };
        let hidden =
            Operand { columns: self.scratch_rows(Scratch::Hidden, pairs, width)?, norm: None };
        let mut into_hidden = Target::from(hidden.columns.clone());
        into_hidden.epilogue.activation = gate.is_none().then_some(Activation::SquaredRelu);

        let few = self.count == 1
            || self.count.next_power_of_two() * op.used * self.hardware.tiles.experts_per_pair
                <= experts;
        let outputs = || self.scratch_rows(Scratch::PairOutputs, pairs, down.outputs);
        if let Some((up_specs, listed)) = few.then(|| self.expert_matvecs(op)).flatten() {
            self.gated(up, gate, pairs, &into_hidden, |_, out| {
                self.matvec(up, &x, &up_specs, Some(&routes), pairs, out);
                Ok(())
            })?;
            let summed = self.matvec_specs(down, &hidden, None, Mode::Summed(op.used));
            if let Some(summed) =
                summed.filter(|_| down.pieces.iter().all(|piece| piece.experts == experts))
            {
                self.matvec(down, &hidden, &summed, Some(&routes), self.count, out);
                return Ok(());
            }
            self.matvec(down, &hidden, &listed, Some(&routes), pairs, &outputs()?.into());
        } else {
            let quantized = up.is_quantized() && down.is_quantized();
            let order =
                self.sort(&routes, Routing::of(op), quantized, up.pieces[0].tiles * TILE)?;
            self.gated(up, gate, pairs, &into_hidden, |gate, out| {
                self.tiled(up, &x, gate, Some(&order), self.count, out)
            })?;
            self.tiled(
                down,
                &hidden,
                None,
                Some(&Order { copies: 1, ..order }),
                pairs,
                &outputs()?.into(),
            )?;
        }
        let outputs = outputs()?;
        // SAFETY: see the note in `ops`.
        self.launch("mix", 0, [down.outputs.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            mix::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                outputs.source(),
                buffer(&routes.routes),
                self.sink(out),
                down.outputs,
                op.used,
            );
        });
        Ok(())
    }

    /// The specs of both products, if `matvec` can take them.
    pub fn expert_matvecs(&self, op: &Experts) -> Option<(Vec<Spec>, Vec<Spec>)> {
        let [up, down] = [0, 1].map(|which| &*self.model.nodes[self.index].products[which]);
        let gate = op.gate.map(|_| Join::from(op.join)).filter(|_| up.interleaved);
        let x = Operand { columns: self.columns(op.x), norm: op.norm.map(InputNorm::of) };
        let first = self.matvec_specs(up, &x, gate, Mode::Route(Routing::of(op)))?;
        Some((first, self.matvec_specs(down, &Operand { norm: None, ..x }, None, Mode::Listed)?))
    }

    /// Routes the tokens and sorts their pairs, for experts of `rows` rows.
    fn sort(
        &self,
        routes: &Routes,
        routing: Routing,
        quantized: bool,
        rows: usize,
    ) -> Result<Order> {
        let (experts, pairs) = (routing.experts, self.count * routing.used);
        // Tiles of twice the mean leave most experts with one.
        let typical = 2 * self.count.next_power_of_two() * routing.used / experts;
        let kernel = Tiled::grouped(self.hardware, quantized, typical, rows, experts);
        let tile = kernel.tile().0;
        let places = (pairs + experts.min(pairs) * (tile - 1)) / tile * tile;
        let handle = self
            .model
            .scratch(Scratch::Order(experts, tile), 4 * (pairs + places + places / tile))?;
        let block = self.hardware.block((experts / 4).max(routing.used));
        // SAFETY: see the note in `ops`.
        self.launch("route", 0, [self.count, 1, 1], |grid| unsafe {
            route::route::launch_unchecked(
                self.client,
                grid,
                units(block.units),
                self.router(Some(routes)),
                routing,
                block,
            );
        });
        let count = self.hardware.max_units;
        // SAFETY: see the note in `ops`.
        self.launch("sort", 0, [1, 1, 1], |grid| unsafe {
            sort::launch_unchecked(
                self.client,
                grid,
                units(count),
                buffer(&routes.routes),
                buffer(&handle),
                pairs,
                pairs,
                pairs + places,
                tile,
                experts,
                count,
            );
        });
        Ok(Order { handle, pairs_at: pairs, places, copies: routing.used, kernel })
    }
}
