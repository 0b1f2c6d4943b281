//! Launches the nodes that are one small kernel each.

use cuca_graph::format::CHUNK;
use cuca_graph::{Delta, Norm, RecurrenceId, View};

use super::{Columns, Pass, Target, buffer, matrix, units};
use crate::tuned::kernels::Real;
use crate::tuned::kernels::chunked::{RUN, delta_chunked};
use crate::tuned::kernels::elementwise::{NormSpec, embed, map, norm};
use crate::tuned::kernels::recurrent::{CONV_TOKENS, DeltaInputsLaunch, DeltaSpec, conv, delta};

/// Units in a cube that has one for each column.
pub const ACROSS: usize = 128;

impl Pass<'_> {
    pub(super) fn embed(&self, out: &Target) {
        let width = out.columns.width;
        if let Some((_, rows)) = self.on.hosted.get(&self.index) {
            return self.map(
                &Columns { handle: rows.clone(), start: 0, width, stride: width },
                out,
                false,
            );
        }
        for piece in &self.on.nodes[self.index].products[0].pieces {
            let cubes = [width.div_ceil(CHUNK * self.hardware.lanes), self.count, 1];
            // SAFETY: see the note in `launch`.
            self.launch("embed", 0, cubes, |grid| unsafe {
                let (sampled, dim) = (buffer(&self.on.sampled), units(self.hardware.lanes));
                let (first, count) = (piece.column, piece.outputs);
                embed::launch_unchecked(
                    self.client,
                    grid,
                    dim,
                    matrix(piece),
                    self.table(),
                    sampled,
                    self.sink(out),
                    first,
                    count,
                    width,
                );
            });
        }
    }

    pub(super) fn map(&self, x: &Columns, out: &Target, picks: bool) {
        let padded = out.columns.width;
        // SAFETY: see the note in `launch`.
        self.launch("map", 0, [padded.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            map::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                x.source(),
                self.table(),
                self.sink(out),
                x.width,
                padded,
                u32::from(picks),
            );
        });
    }

    pub(super) fn norm(&self, x: View, op: &Norm, out: &Target) {
        let crew = self.hardware.crew((op.group / 4).clamp(1, 512));
        let spec = NormSpec {
            crew,
            group: op.group,
            epsilon: Real::new(op.epsilon),
            gain: op.gain.is_some(),
        };
        // SAFETY: see the note in `launch`.
        self.launch("norm", 0, [x.width / op.group, self.count, 1], |grid| unsafe {
            norm::launch_unchecked(
                self.client,
                grid,
                units(crew.units),
                self.source(Some(x)),
                self.constant(0),
                self.sink(out),
                spec,
            );
        });
    }

    pub(super) fn conv(&self, x: View, taps: usize, state: RecurrenceId, out: &Target) {
        let cubes =
            [x.width.div_ceil(ACROSS), self.shape.longest.div_ceil(CONV_TOKENS), self.shape.spans];
        // SAFETY: see the note in `launch`.
        self.launch("conv", 0, cubes, |grid| unsafe {
            let (source, state) = (self.source(Some(x)), buffer(&self.on.recurrences[state]));
            conv::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                source,
                self.constant(0),
                self.table(),
                state,
                self.sink(out),
                x.width,
                taps,
            );
        });
    }

    pub(super) fn delta(&self, op: &Delta, out: &Target) {
        let crew = self.hardware.crew(128);
        let (size, value_heads) = (op.head_size, op.beta.width);
        let spec = DeltaSpec {
            crew,
            size,
            key_heads: op.key_heads,
            value_heads,
            epsilon: Real::new(op.epsilon),
        };
        let bytes = 8 * self.on.graph.recurrences[op.state] * self.shape.spans;
        let chunked = self.shape.longest > RUN && spec.shared_bytes() <= self.hardware.shared_bytes;
        let (name, columns, launch) = if chunked {
            (
                "delta chunked",
                spec.columns(),
                delta_chunked::launch_unchecked as unsafe fn(_, _, _, _, _, _, _, _),
            )
        } else {
            ("delta", crew.teams(), delta::launch_unchecked as _)
        };
        // SAFETY: see the note in `launch`.
        self.launch(
            name,
            bytes,
            [size.div_ceil(columns), value_heads, self.shape.spans],
            |grid| unsafe {
                let [qkv, beta, alpha] =
                    [op.qkv, op.beta, op.alpha].map(|view| self.source(Some(view)));
                let inputs =
                    DeltaInputsLaunch::new(qkv, beta, alpha, self.constant(0), self.constant(1));
                let state = buffer(&self.on.recurrences[op.state]);
                launch(
                    self.client,
                    grid,
                    units(crew.units),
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
