//! Launches the gated delta rule: token by token for decoding, and in chunks for prompts.

mod chunked;
mod nvidia;
mod stepwise;

use cuca_graph::Delta;

use super::common::Real;
use super::{Pass, Target, buffer, units};
use crate::device::profile::Level;
use crate::exec::table::StepShape;
use chunked::{RUN, delta_chunked};
use nvidia::{COLUMNS, delta_mma};
use stepwise::{DeltaInputsLaunch, DeltaSpec, TEAM_COLUMNS, delta};

/// Beside a prompt, spans of up to so many tokens still go token by token.
const SHORT_SPAN: u32 = 8;

impl Pass<'_> {
    pub fn delta(&self, op: &Delta, out: &Target) {
        let block = self.hardware.block(128);
        let (size, value_heads) = (op.head_size, op.beta.width);
        let spec = DeltaSpec {
            block,
            size,
            key_heads: op.key_heads,
            value_heads,
            epsilon: Real::new(op.epsilon),
        };
        let StepShape { spans, longest, output_rows, .. } = self.shape;
        let bytes = 8 * self.model.graph.recurrences[op.state];
        let inputs = || {
            let [qkv, beta, alpha] =
                [op.qkv, op.beta, op.alpha].map(|view| self.source(Some(view)));
            DeltaInputsLaunch::new(qkv, beta, alpha, self.constant(0), self.constant(1))
        };
        let (state, dim) =
            (|| buffer(&self.model.recurrences.states[op.state]), units(block.units));
        let (qkv, room) = (self.columns(op.qkv), self.hardware.shared_bytes);
        let on_matrix_units = nvidia::Spec::fitting(spec, room)
            .filter(|_| self.hardware.level >= Level::Mma && qkv.start.is_multiple_of(4));
        let chunked = longest > RUN && (on_matrix_units.is_some() || spec.shared_bytes() <= room);
        let short = match (chunked, spans) {
            (false, _) => u32::MAX,
            (true, 1) => 0,
            (true, _) => SHORT_SPAN,
        };
        // A deferred span has several rows, all of them outputs.
        let noted = (self.model.defers && longest > 1).then(|| op.change());
        if short > 0 || (noted.is_some() && output_rows == longest) {
            let cubes = [size.div_ceil(TEAM_COLUMNS * block.teams()), value_heads, spans];
            // SAFETY: see the note in `ops`.
            self.launch("delta", bytes * spans, cubes, |grid| unsafe {
                let (client, table, sink) = (self.client, self.table(), self.sink(out));
                delta::launch_unchecked(
                    client,
                    grid,
                    dim,
                    inputs(),
                    table,
                    state(),
                    buffer(&self.model.recurrences.journals[op.state]),
                    sink,
                    short,
                    spec,
                    noted,
                );
            });
        }
        if let Some(spec) = on_matrix_units.filter(|_| chunked) {
            let across = size.div_ceil(COLUMNS);
            let together = (self.hardware.cores / (across * value_heads)).clamp(1, spans);
            // SAFETY: see the note in `ops`.
            self.launch("delta mma", bytes, [across, value_heads, together], |grid| unsafe {
                delta_mma::launch_unchecked(
                    self.client,
                    grid,
                    units(spec.units()),
                    inputs(),
                    buffer(&qkv.handle),
                    self.table(),
                    state(),
                    self.sink(out),
                    spans,
                    short,
                    spec,
                );
            });
        } else if chunked {
            let across = size.div_ceil(spec.columns());
            let together = (4 * self.hardware.cores / (across * value_heads)).clamp(1, spans);
            // SAFETY: see the note in `ops`.
            self.launch("delta chunked", bytes, [across, value_heads, together], |grid| unsafe {
                let (client, table, sink) = (self.client, self.table(), self.sink(out));
                delta_chunked::launch_unchecked(
                    client,
                    grid,
                    dim,
                    inputs(),
                    table,
                    state(),
                    sink,
                    spans,
                    short,
                    spec,
                );
            });
        }
    }
}
