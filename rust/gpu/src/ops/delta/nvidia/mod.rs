//! The gated delta rule for prompts on the matrix units of Ampere and later cards.
//!
//! It has the runs and the formulas of `chunked`. With `A` the strictly lower triangle of
//! `beta(i) D(j, i) k(i)·k(j)`, a run's updates are `u = (I + A)⁻¹ beta (v - D kᵀS)`, so all that
//! depends on the state is products of matrices.
//!
//! A cube has 32 columns of one head. Two planes hold their state and [`advance`] it. The others, the
//! *feeders*, each [`feed`] them one run a round, and have two [`stage`]s for it: they fill one while the other is
//! worked through. The planes meet once a round.

mod feeders;
mod holders;
mod stage;

use cubecl::prelude::*;

use super::chunked::RUN;
use super::chunked::is_long;
use super::stepwise::{DeltaInputs, DeltaSpec};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::{in_any_lane, shared_address};
use crate::ops::common::rows::{Sink, Table, span_entry};
use crate::ops::common::{Floats, Quad};
use feeders::feed;
use holders::advance;
use stage::Layout;

/// Of the state, in a cube.
pub const COLUMNS: usize = 32;
/// Planes that hold the state, with 16 columns each.
const HOLDERS: usize = COLUMNS / 16;
/// With more, a unit would have too few registers for a run.
const MOST_FEEDERS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    rule: DeltaSpec,
    layout: Layout,
    feeders: usize,
}

impl Spec {
    /// If a head fits the registers, and its stages `shared_bytes`.
    pub fn fitting(rule: DeltaSpec, shared_bytes: usize) -> Option<Self> {
        let layout = Layout { steps: rule.size / 16 };
        let feeders = (shared_bytes / (2 * layout.bytes() as usize)).min(MOST_FEEDERS);
        let fits = rule.size.is_multiple_of(16) && rule.size <= 128 && feeders > 0;
        fits.then_some(Self { rule, layout, feeders })
    }

    pub fn units(&self) -> usize {
        32 * (HOLDERS + self.feeders)
    }

    /// Tokens in a round.
    fn round(&self) -> usize {
        RUN * self.feeders
    }
}

/// The address of a feeder's stage for a round.
#[cube]
fn stage_of(memory: u32, round: usize, feeder: usize, #[comptime] spec: Spec) -> u32 {
    memory + (round % 2 * spec.feeders + feeder) as u32 * comptime![spec.layout.bytes()]
}

/// How often the planes meet. A run is fed in one round, worked through in the next, and written out in the third.
#[cube]
fn rounds(span: Quad, #[comptime] spec: Spec) -> usize {
    (span.extract(1usize) as usize + comptime![3 * spec.round() - 1]) / comptime![spec.round()]
}

/// A barrier that holders and feeders may reach in different branches.
#[cube]
fn meet(#[comptime] spec: Spec) {
    let units = comptime![spec.units()];
    gpu_asm!("bar.sync 1, {units};");
}

/// For those of the `spans` that are [long](is_long). The grid is [columns of a head, value heads,
/// spans at a time], and slots are as `delta` has them. `fours` is the buffer of `inputs.qkv`, whose start is a multiple of 4.
#[cube(launch_unchecked)]
pub fn delta_mma(
    inputs: &DeltaInputs,
    fours: &[Floats],
    table: &Table,
    state: &mut [Floats],
    sink: &mut Sink,
    spans: usize,
    short: u32,
    #[comptime] spec: Spec,
) {
    await_previous();
    let quads = comptime![2 * spec.feeders * spec.layout.bytes() as usize / 16];
    let mut memory = Shared::<[Quad]>::new_slice(quads);
    let (memory, apart) = (shared_address::<Quad>(&mut memory), CUBE_COUNT_Z as usize);
    // Most spans may be decoding ones, so the lanes look at 32 at once.
    for first in range_stepped(CUBE_POS_Z as usize, spans, 32 * apart) {
        let own = span_entry(table, min(first + UNIT_POS as usize % 32 * apart, spans - 1));
        let end = select(in_any_lane(is_long(own, short)), first + 32 * apart, first);
        for number in range_stepped(first, min(end, spans), apart) {
            let span = span_entry(table, number);
            if is_long(span, short) {
                if (UNIT_POS as usize) < 32 * HOLDERS {
                    advance(span, state, memory, spec);
                } else {
                    feed(inputs, fours, span, sink, memory, spec);
                }
            }
        }
    }
}
