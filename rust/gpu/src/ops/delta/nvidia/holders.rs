//! The planes that hold the state, as the f32 sums of a product [16 columns, rows of the state].
//!
//! Sums become the left side of the next product without leaving their lanes, but as halves. To keep
//! those in range, all is multiplied by a power of two that follows a bound on a column's length: a token
//! lengthens it by at most `beta |v|`, and no update exceeds it.

use cubecl::prelude::*;

use super::stage::{
    AFTER, BEFORE, BETA, PITCH, across, add_product, column_factors, down, load_right, store_float,
    tile_of,
};
use super::{COLUMNS, RUN, Spec, meet, rounds, stage_of};
use crate::ops::common::math::{peak_bits, team_max};
use crate::ops::common::ptx::{load_float, zeroed};
use crate::ops::common::rows::NONE;
use crate::ops::common::{Floats, Quad};

#[derive(CubeType)]
struct Held {
    /// Eight for each 16 rows of the state, divided by `unit`.
    sums: Array<f32>,
    unit: f32,
    bound: f32,
}

/// The power of two that takes `bound` to between 2^13 and 2^14, and its inverse. They stay within
/// 2^126 of any other bound's.
#[cube]
fn scales(bound: f32) -> (f32, f32) {
    let exponent = min(max(u32::reinterpret(bound) >> 23, 64u32), 190u32);
    (f32::reinterpret((267u32 - exponent) << 23), f32::reinterpret((exponent - 13) << 23))
}

/// Where a slot has the lane's first four of a column, counted in fours. Columns past the head repeat its last.
#[cube]
fn placement(slot: u32, #[comptime] side: usize, #[comptime] spec: Spec) -> (usize, bool) {
    let (unit, size) = (UNIT_POS as usize, comptime![spec.rule.size]);
    let column =
        CUBE_POS_X as usize * COLUMNS + unit / 32 * 16 + unit % 32 / 4 + comptime![8 * side];
    let head = slot as usize * comptime![spec.rule.value_heads] + CUBE_POS_Y as usize;
    let at = (head * size + min(column, comptime![size - 1])) * comptime![size / 4] + unit % 4;
    (at, column < size)
}

/// Which sum is element `j` of a column's four.
fn sum_index(step: usize, side: usize, j: usize) -> usize {
    8 * step + j / 2 * 4 + 2 * side + j % 2
}

#[cube]
fn load(state: &[Floats], slot: u32, #[comptime] spec: Spec) -> Held {
    let steps = comptime![spec.layout.steps];
    let (mut sums, mut peak) = (zeroed(comptime![8 * steps]), 0u32.runtime());
    if slot != NONE {
        #[unroll]
        for side in 0..2usize {
            let (at, _) = placement(slot, side, spec);
            #[unroll]
            for step in 0..steps {
                let four = state[at + comptime![4 * step]];
                peak = peak_bits(four, peak);
                #[unroll]
                for j in 0..4usize {
                    sums[comptime![sum_index(step, side, j)]] = four.extract(j);
                }
            }
        }
    }
    let peak = f32::reinterpret(team_max::<u32>(peak, 32usize));
    let bound = peak * comptime![(spec.rule.size as f32).sqrt()];
    let (scale, unit) = scales(bound);
    #[unroll]
    for i in 0..comptime![8 * steps] {
        sums[i] *= scale;
    }
    Held { sums, unit, bound }
}

#[cube]
fn store(held: &Held, state: &mut [Floats], slot: u32, #[comptime] spec: Spec) {
    #[unroll]
    for side in 0..2usize {
        let (at, within) = placement(slot, side, spec);
        if within {
            #[unroll]
            for step in 0..comptime![spec.layout.steps] {
                let mut four = Floats::empty();
                #[unroll]
                for j in 0..4usize {
                    four.insert(j, held.sums[comptime![sum_index(step, side, j)]] * held.unit);
                }
                state[at + comptime![4 * step]] = four;
            }
        }
    }
}

/// Takes the state through a staged run, and leaves the results there. Products are [column, token].
#[cube]
fn take_run(held: &mut Held, stage: u32, #[comptime] spec: Spec) {
    let layout = comptime![spec.layout];
    let (mut recalled, mut results) = (zeroed(8usize), zeroed(8usize));
    #[unroll]
    for step in 0..comptime![layout.steps] {
        let state = tile_of(&held.sums, comptime![8 * step]);
        add_product(
            state,
            load_right(stage, comptime![layout.keys(step)], true),
            &mut recalled,
            0usize,
        );
        add_product(
            state,
            load_right(stage, comptime![layout.queries(step)], true),
            &mut results,
            0usize,
        );
    }
    let factors = column_factors(stage, layout);
    let fade = load_float(stage, comptime![layout.factors() + 16 * (RUN as u32 - 1)]);
    let added = load_float(stage, comptime![layout.peak()]) * comptime![RUN as f32];
    let (scale, unit) = scales(held.bound + added);
    let rescale = scale * held.unit;
    held.unit = unit;
    held.bound = fma(held.bound, fade, added);

    let own =
        stage + UNIT_POS % 4 * comptime![2 * PITCH] + UNIT_POS / 32 * 64 + UNIT_POS % 32 / 4 * 4;
    #[unroll]
    for i in 0..8usize {
        let value = load_float(own, comptime![layout.values() + across(i) * PITCH + 4 * down(i)]);
        let before = factors[i].extract(BEFORE) * rescale;
        recalled[i] = fma(recalled[i], -before * factors[i].extract(BETA), value * scale);
        results[i] *= before;
    }
    let (inverse, mut updates) =
        (load_right(stage, comptime![layout.inverse()], true), zeroed(8usize));
    add_product(tile_of(&recalled, 0usize), inverse, &mut updates, 0usize);
    let scores = load_right(stage, comptime![layout.scores()], true);
    add_product(tile_of(&updates, 0usize), scores, &mut results, 0usize);

    #[unroll]
    for i in 0..8usize {
        updates[i] *= factors[i].extract(AFTER);
    }
    let (lasting, kept) = (tile_of(&updates, 0usize), fade * rescale);
    #[unroll]
    for step in 0..comptime![layout.steps] {
        #[unroll]
        for i in comptime![8 * step]..comptime![8 * step + 8] {
            held.sums[i] *= kept;
        }
        let keys = load_right(stage, comptime![layout.keys(step)], false);
        add_product(lasting, keys, &mut held.sums, comptime![8 * step]);
    }
    let unit = unit * comptime![(spec.rule.size as f32).sqrt().recip()];
    #[unroll]
    for i in 0..8usize {
        let at = comptime![layout.values() + across(i) * PITCH + 4 * down(i)];
        store_float(own, at, results[i] * unit);
    }
}

#[cube]
pub fn advance(span: Quad, state: &mut [Floats], memory: u32, #[comptime] spec: Spec) {
    let mut held = load(&*state, span.extract(2usize), spec);
    let runs = (span.extract(1usize) as usize + comptime![RUN - 1]) / RUN;
    meet(spec);
    for round in 0..rounds(span, spec) - 2 {
        for feeder in 0..min(runs - round * spec.feeders, spec.feeders) {
            take_run(&mut held, stage_of(memory, round, feeder, spec), spec);
        }
        meet(spec);
    }
    store(&held, state, span.extract(3usize), spec);
    meet(spec);
}
