//! Ends a product that took several launches: sums its splits along the columns, or joins its gate.
//! A unit makes one output.

use cubecl::prelude::*;

use crate::ops::common::math::{Join, join};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{Sink, Source, finish, operands, put, read};
use crate::weights::layout::TILE;

/// Joins a gate and an up projection that lie side by side. This grid is [rows, columns].
#[cube(launch_unchecked)]
pub fn join_halves(x: &Source, sink: &mut Sink, width: usize, #[comptime] kind: Join) {
    await_previous();
    let (column, row) = ((CUBE_POS_Y * CUBE_DIM_X + UNIT_POS_X) as usize, CUBE_POS_X as usize);
    if column < width {
        put(sink, row, column, join(read(x, row, column), read(x, row, width + column), kind));
    }
}

/// The most parts that a product's columns are split into.
pub const PRODUCT_SPLITS: usize = 12;

#[cube]
fn over_splits(x: &Source, column: usize, splits: usize, count: usize) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for split in 0..PRODUCT_SPLITS {
        let value = read(x, min(split, splits - 1) * count + CUBE_POS_Y as usize, column);
        sum += select(split < splits, value, 0.0f32);
    }
    sum
}

/// Sums a product's splits, `count` rows each. With a gate, tiles alternate between gate and up.
#[cube(launch_unchecked)]
pub fn sum_splits(
    x: &Source,
    sink: &mut Sink,
    width: usize,
    splits: usize,
    count: usize,
    #[comptime] gate: Option<Join>,
) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        let (factor, residual) = operands(&*sink, row, column);
        let value = if comptime![gate.is_some()] {
            let at = column / TILE * comptime![2 * TILE] + column % TILE;
            let (gated, up) =
                (over_splits(x, at, splits, count), over_splits(x, at + TILE, splits, count));
            join(gated, up, comptime![gate.unwrap()])
        } else {
            over_splits(x, column, splits, count)
        };
        finish(sink, row, column, value, factor, residual);
    }
}
