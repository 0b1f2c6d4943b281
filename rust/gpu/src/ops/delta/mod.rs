//! Launches the gated delta rule: token by token for decoding, and in chunks for prompts.

mod chunked;
mod stepwise;

use cuca_graph::Delta;

use super::common::Real;
use super::{Pass, Target, buffer, units};
use chunked::{RUN, delta_chunked};
use stepwise::{DeltaInputsLaunch, DeltaSpec, TEAM_COLUMNS, delta};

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
        let bytes = 8 * self.model.graph.recurrences[op.state] * self.shape.spans;
        let chunked = self.shape.longest > RUN && spec.shared_bytes() <= self.hardware.shared_bytes;
        let (name, columns, launch) = if chunked {
            (
                "delta chunked",
                spec.columns(),
                delta_chunked::launch_unchecked as unsafe fn(_, _, _, _, _, _, _, _),
            )
        } else {
            ("delta", TEAM_COLUMNS * block.teams(), delta::launch_unchecked as _)
        };
        // SAFETY: see the note in `ops`.
        self.launch(
            name,
            bytes,
            [size.div_ceil(columns), value_heads, self.shape.spans],
            |grid| unsafe {
                let [qkv, beta, alpha] =
                    [op.qkv, op.beta, op.alpha].map(|view| self.source(Some(view)));
                let inputs =
                    DeltaInputsLaunch::new(qkv, beta, alpha, self.constant(0), self.constant(1));
                let state = buffer(&self.model.recurrences[op.state]);
                launch(
                    self.client,
                    grid,
                    units(block.units),
                    inputs,
                    self.table(),
                    state,
                    self.sink(out),
                    spec,
                );
            },
        );
    }
}
