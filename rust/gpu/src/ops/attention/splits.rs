//! Joins softmaxes that were taken over parts of a context: within a cube, and by a kernel of its own
//! where several cubes split the keys.

use cubecl::prelude::*;

use super::heads::{SINKS, Shape};
use crate::ops::common::math::{LOWEST, reciprocal};
use crate::ops::common::overlap::{admit_next, await_previous};
use crate::ops::common::rows::{LONE, Sink, Table, put, row_flags, row_opening, span_entry};

pub const MAX_SPLITS: usize = 64;
/// Columns that one cube of [`merge_splits`] covers.
pub const MERGE_COLUMNS: usize = 64;

/// The rows that a launch is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    All,
    /// In a step that also reads prompts, the spans of one row. The grid and `partial` count spans.
    Lone,
    /// The other rows of such a step.
    Rest,
    /// All, where rows with a shared opening have further splits for that.
    Cascade,
}

/// Merges `count` softmaxes in shared memory, for one column: their peak, total and sum.
#[cube]
pub fn merge(
    states: &[f32],
    sums: &[f32],
    first: usize,
    column: usize,
    #[comptime] count: usize,
    #[comptime] width: usize,
) -> (f32, f32, f32) {
    let (mut peak, mut total, mut sum) = (LOWEST.runtime(), 0.0f32.runtime(), 0.0f32.runtime());
    #[unroll]
    for i in 0..count {
        peak = max(peak, states[2 * (first + i)]);
    }
    #[unroll]
    for i in 0..count {
        let weight = (states[2 * (first + i)] - peak).exp();
        total = fma(weight, states[2 * (first + i) + 1], total);
        sum = fma(weight, sums[(first + i) * width + column], sum);
    }
    (peak, total, sum)
}

/// A softmax's denominator, with the head's sink.
#[cube]
pub fn with_sink(
    total: f32,
    peak: f32,
    constants: &[f32],
    number: usize,
    #[comptime] shape: Shape,
) -> f32 {
    if shape.sinks {
        total + (constants[comptime![shape.constant_at(SINKS)] + number] - peak).exp()
    } else {
        total
    }
}

/// Where a split's peak, total and sums are in `partial`: [row, head, split, padded value size + 2].
#[cube]
pub fn split_slot(
    row: usize,
    number: usize,
    split: usize,
    splits: usize,
    #[comptime] shape: Shape,
) -> usize {
    ((row * comptime![shape.heads()] + number) * splits + split)
        * comptime![shape.values().padded() + 2]
}

/// Writes one column of what [`merge`] gave for a head: the result, or with several splits along the
/// grid's second axis, this cube's part of it, in row `place` of `partial`.
#[cube]
pub fn deliver(
    merged: (f32, f32, f32),
    row: usize,
    place: usize,
    splits: usize,
    number: usize,
    column: usize,
    constants: &[f32],
    partial: &mut [f32],
    sink: &mut Sink,
    #[comptime] shape: Shape,
) {
    let (peak, total, sum) = merged;
    if splits == 1 {
        let total = with_sink(total, peak, constants, number, shape);
        put(sink, row, number * shape.value_size + column, sum * reciprocal(total));
    } else {
        let slot = split_slot(place, number, CUBE_POS_Y as usize, splits, shape);
        partial[slot + 2 + column] = sum;
        if column == 0 {
            partial[slot] = peak;
            partial[slot + 1] = total;
        }
    }
}

/// The grid is [slices of columns, heads, rows], and a cube [`MERGE_COLUMNS`] x `ways` units.
/// `role` is a [`Role`]. In a cascade, a row without an opening has only the first `own` splits.
#[cube(launch_unchecked)]
pub fn merge_splits(
    partial: &[f32],
    constants: &[f32],
    table: &Table,
    sink: &mut Sink,
    splits: usize,
    own: usize,
    role: u32,
    #[comptime] shape: Shape,
    #[comptime] ways: usize,
) {
    admit_next();
    let (unit, number, place) = (UNIT_POS as usize, CUBE_POS_Y as usize, CUBE_POS_Z as usize);
    let (mut row, mut filled, mut idle) = (place, splits, false.runtime());
    if role == comptime![Role::Lone as u32] {
        let span = span_entry(table, place);
        row = span.extract(0usize) as usize;
        idle = span.extract(1usize) != 1;
    } else if role == comptime![Role::Rest as u32] {
        idle = (row_flags(table, row) & LONE) != 0;
    } else if role == comptime![Role::Cascade as u32] {
        filled = select(row_opening(table, row) == 0, own, splits);
    }
    await_previous();
    if idle {
        terminate!();
    }
    let (way, column) =
        (unit / MERGE_COLUMNS, CUBE_POS_X as usize * MERGE_COLUMNS + unit % MERGE_COLUMNS);
    let each = comptime![MAX_SPLITS / ways];
    let mut loaded = Array::<f32>::new(comptime![3 * each]);
    let (mut peak, mut total, mut sum) = (LOWEST.runtime(), 0.0f32.runtime(), 0.0f32.runtime());
    #[unroll]
    for i in 0..each {
        let split = comptime![i * ways] + way;
        let slot = split_slot(place, number, min(split, filled - 1), splits, shape);
        loaded[comptime![3 * i]] = select(split < filled, partial[slot], comptime![2.0 * LOWEST]);
        loaded[comptime![3 * i + 1]] = partial[slot + 1];
        loaded[comptime![3 * i + 2]] =
            partial[slot + 2 + min(column, comptime![shape.value_size - 1])];
        peak = max(peak, loaded[comptime![3 * i]]);
    }
    #[unroll]
    for i in 0..each {
        let weight = (loaded[comptime![3 * i]] - peak).exp();
        total = fma(weight, loaded[comptime![3 * i + 1]], total);
        sum = fma(weight, loaded[comptime![3 * i + 2]], sum);
    }
    let mut states = Shared::<[f32]>::new_slice(comptime![2 * ways]);
    let mut sums = Shared::<[f32]>::new_slice(comptime![ways * MERGE_COLUMNS]);
    sums[unit] = sum;
    if unit % MERGE_COLUMNS == 0 {
        states[2 * way] = peak;
        states[2 * way + 1] = total;
    }
    sync_cube();
    if (way == 0) & (column < shape.value_size) {
        let (peak, total, sum) = merge(&states, &sums, 0usize, unit, ways, MERGE_COLUMNS);
        put(
            sink,
            row,
            number * shape.value_size + column,
            sum / with_sink(total, peak, constants, number, shape),
        );
    }
}
