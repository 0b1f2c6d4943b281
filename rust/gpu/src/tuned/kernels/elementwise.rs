//! The small kernels: embedding, maps, norms and copies. Their grids are [columns, rows].

use cubecl::prelude::*;

use super::math::{Crew, Join, cube_sum, join};
use super::nvidia::overlap::await_previous;
use super::reader::{self, Matrix};
use super::rows::{SAMPLED, Sink, Source, Table, finish, operands, put, read, row_entry};
use super::{Quad, Real};
use crate::tuned::layout::TILE;

/// A unit for each chunk of the rows whose tokens are among the matrix's `first..first + count`.
#[cube(launch_unchecked)]
pub fn embed(
    matrix: &Matrix,
    table: &Table,
    sampled: &[u32],
    sink: &mut Sink,
    first: usize,
    count: usize,
    width: usize,
) {
    await_previous();
    let (chunk, row, layout) =
        (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize, comptime![matrix.layout]);
    let mut token = row_entry(table, row).extract(0usize);
    if token >= SAMPLED {
        token = sampled[(token - SAMPLED) as usize];
    }
    let (own, chunks) = (token as usize - first, (width + 31) / 32);
    if (own < count) & (chunk < chunks) {
        let mut raw = Array::<u32>::new(comptime![layout.loaded_words()]);
        reader::load(
            matrix,
            reader::tile_start(own / TILE, chunks, layout),
            own % TILE,
            chunk,
            chunks,
            &mut raw,
            0usize,
        );
        let record = reader::record(&raw, own % TILE, chunk, 0usize, layout);
        #[unroll]
        for four in 0..8usize {
            let values = reader::floats(matrix, &record, four);
            #[unroll]
            for i in 0..4usize {
                let column = 32 * chunk + comptime![4 * four + i];
                if column < width {
                    put(sink, row, column, values.extract(i));
                }
            }
        }
    }
}

/// Copies `width` columns and fills up to `padded` with zeros; if `picks`, from the token rows.
#[cube(launch_unchecked)]
pub fn map(x: &Source, table: &Table, sink: &mut Sink, width: usize, padded: usize, picks: u32) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let mut from = row;
    if picks != 0 {
        from = row_entry(table, row).extract(0usize) as usize;
    }
    if column < padded {
        put(
            sink,
            row,
            column,
            select(column < width, read(x, from, min(column, width - 1)), 0.0f32),
        );
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormSpec {
    pub crew: Crew,
    pub group: usize,
    pub epsilon: Real,
    pub gain: bool,
}

/// A cube for each group of each row.
#[cube(launch_unchecked)]
pub fn norm(x: &Source, gain: &[f32], sink: &mut Sink, #[comptime] spec: NormSpec) {
    await_previous();
    let (start, row) = (CUBE_POS_X as usize * spec.group, CUBE_POS_Y as usize);
    let rounds = comptime![spec.group.div_ceil(spec.crew.units)];
    let mut loaded = Array::<f32>::new(comptime![3 * rounds]);
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..rounds {
        let wanted = comptime![i * spec.crew.units] + UNIT_POS as usize;
        let column = min(wanted, comptime![spec.group - 1]);
        let value = read(x, row, start + column);
        let (factor, residual) = operands(&*sink, row, start + column);
        squares += select(wanted == column, value * value, 0.0f32);
        loaded[comptime![3 * i]] = if spec.gain { value * gain[column] } else { value };
        loaded[comptime![3 * i + 1]] = factor;
        loaded[comptime![3 * i + 2]] = residual;
    }
    let mut parts = Shared::<[f32]>::new_slice(comptime![spec.crew.teams()]);
    let mean = cube_sum(squares, &mut parts, spec.crew) * comptime![1.0 / spec.group as f32];
    let divisor = (mean + comptime![spec.epsilon.get()]).inverse_sqrt();
    #[unroll]
    for i in 0..rounds {
        let column = comptime![i * spec.crew.units] + UNIT_POS as usize;
        if column < spec.group {
            let value = loaded[comptime![3 * i]] * divisor;
            finish(
                sink,
                row,
                start + column,
                value,
                loaded[comptime![3 * i + 1]],
                loaded[comptime![3 * i + 2]],
            );
        }
    }
}

/// Copies `count` quads within a buffer.
#[cube(launch_unchecked)]
pub fn copy_within(quads: &mut [Quad], from: usize, to: usize, count: usize) {
    if ABSOLUTE_POS < count {
        quads[to + ABSOLUTE_POS] = quads[from + ABSOLUTE_POS];
    }
}
