//! Ends a product that took several launches: sums its splits along the columns, or joins its gate.

use cubecl::prelude::*;

use crate::ops::common::Floats;
use crate::ops::common::math::{Join, join};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::load_in_order;
use crate::ops::common::rows::{Sink, Source, finished, operands, put, read};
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

/// The four at `first` in each split, summed.
#[cube]
fn over_splits(parts: &Parts, first: usize) -> Floats {
    // The sum starts with the last load, so all are on their way before the first wait.
    let mut loaded = Array::<Floats>::new(PRODUCT_SPLITS);
    #[unroll]
    for split in 0..PRODUCT_SPLITS {
        let at = first + split * parts.count * parts.pitch;
        loaded[split] = load_in_order(split < parts.splits, &parts.values, at);
    }
    let mut sum = loaded[comptime![PRODUCT_SPLITS - 1]];
    #[unroll]
    for later in 1..PRODUCT_SPLITS {
        sum += loaded[comptime![PRODUCT_SPLITS - 1 - later]];
    }
    sum
}

/// A product's `splits`, each of `count` rows of `pitch` fours, which make rows of `width` outputs.
#[derive(CubeLaunch, CubeType)]
pub struct Parts {
    pub values: Box<[Floats]>,
    pub pitch: usize,
    pub width: usize,
    pub splits: usize,
    pub count: usize,
}

/// Sums, finishes and stores four outputs from `column` on, and gives them. With a gate, tiles alternate
/// between gate and up.
#[cube]
pub fn finish_four(
    parts: &Parts,
    sink: &mut Sink,
    row: usize,
    column: usize,
    #[comptime] gate: Option<Join>,
) -> Floats {
    let (mut factors, mut residuals) = (Floats::empty(), Floats::empty());
    #[unroll]
    for i in 0..4usize {
        let (factor, residual) = operands(&*sink, row, min(column + i, parts.width - 1));
        factors.insert(i, factor);
        residuals.insert(i, residual);
    }
    let sides = comptime![1 + usize::from(gate.is_some())];
    let first = row * parts.pitch + (column / TILE * comptime![sides * TILE] + column % TILE) / 4;
    let mut values = over_splits(parts, first);
    if comptime![gate.is_some()] {
        let up = over_splits(parts, first + comptime![TILE / 4]);
        #[unroll]
        for i in 0..4usize {
            values.insert(i, join(values.extract(i), up.extract(i), comptime![gate.unwrap()]));
        }
    }
    #[unroll]
    for i in 0..4usize {
        let value = finished(&*sink, values.extract(i), factors.extract(i), residuals.extract(i));
        values.insert(i, value);
        if column + i < parts.width {
            sink.values[row * sink.stride + sink.start + column + i] = value;
        }
    }
    values
}

/// The grid is [fours of columns, rows].
#[cube(launch_unchecked)]
pub fn sum_splits(parts: &Parts, sink: &mut Sink, #[comptime] gate: Option<Join>) {
    await_previous();
    let column = 4 * ABSOLUTE_POS_X as usize;
    if column < parts.width {
        finish_four(parts, sink, CUBE_POS_Y as usize, column, gate);
    }
}
