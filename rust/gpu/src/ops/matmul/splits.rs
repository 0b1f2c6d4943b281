//! Ends a product that took several launches: sums its splits along the columns, or joins its gate.

use cubecl::prelude::*;

use crate::ops::common::Floats;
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

/// Four columns of this cube's row, summed over its splits, which lie `apart` fours apart.
#[cube]
fn over_splits(parts: &[Floats], first: usize, apart: usize, splits: usize) -> Floats {
    // All loads come first, so that their latencies overlap.
    let mut loaded = Array::<Floats>::new(PRODUCT_SPLITS);
    #[unroll]
    for split in 0..PRODUCT_SPLITS {
        loaded[split] = Floats::new(0.0f32);
        if split < splits {
            loaded[split] = parts[first + split * apart];
        }
    }
    let mut sum = loaded[0usize];
    #[unroll]
    for split in 1..PRODUCT_SPLITS {
        sum += loaded[split];
    }
    sum
}

/// Sums a product's splits, each of `count` rows of `pitch` fours. A unit makes four outputs. With a
/// gate, tiles alternate between gate and up.
#[cube(launch_unchecked)]
pub fn sum_splits(
    parts: &[Floats],
    pitch: usize,
    sink: &mut Sink,
    width: usize,
    splits: usize,
    count: usize,
    #[comptime] gate: Option<Join>,
) {
    await_previous();
    let (column, row) = (4 * ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        let (mut factors, mut residuals) = (Floats::empty(), Floats::empty());
        #[unroll]
        for i in 0..4usize {
            let (factor, residual) = operands(&*sink, row, min(column + i, width - 1));
            factors.insert(i, factor);
            residuals.insert(i, residual);
        }
        let sides = comptime![1 + usize::from(gate.is_some())];
        let first = row * pitch + (column / TILE * comptime![sides * TILE] + column % TILE) / 4;
        let mut values = over_splits(parts, first, count * pitch, splits);
        if comptime![gate.is_some()] {
            let up = over_splits(parts, first + comptime![TILE / 4], count * pitch, splits);
            #[unroll]
            for i in 0..4usize {
                values.insert(i, join(values.extract(i), up.extract(i), comptime![gate.unwrap()]));
            }
        }
        #[unroll]
        for i in 0..4usize {
            if column + i < width {
                let (factor, residual) = (factors.extract(i), residuals.extract(i));
                finish(sink, row, column + i, values.extract(i), factor, residual);
            }
        }
    }
}
