//! A `matvec`'s weights, by *items*: 8 rows by the chunks that a team has in flight. An item is
//! loaded, multiplied by the input, and at the end summed with the others of its rows.

use cubecl::prelude::*;

use super::input::gained;
use super::{Mode, Part, Scratch, Spec};
use crate::ops::common::Floats;
use crate::ops::common::math::dot;
use crate::ops::common::rows::Input;
use crate::ops::matmul::rounded;
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// The chunk of an item's step for this lane, which may lie past the row's end.
#[cube]
fn chunk_of(item: usize, #[comptime] step: usize, #[comptime] spec: Spec) -> usize {
    let lanes = comptime![spec.block.lanes];
    item % comptime![spec.segments()] * comptime![spec.item_chunks()]
        + comptime![step * lanes / TILE]
        + UNIT_POS as usize % lanes / TILE
}

#[cube]
fn within_row(chunk: usize, #[comptime] spec: Spec) -> usize {
    if comptime![spec.chunks % spec.item_chunks() == 0] {
        chunk
    } else {
        min(chunk, comptime![spec.chunks - 1])
    }
}

#[cube]
pub fn load_item(
    part: &Part,
    first_tile: usize,
    item: usize,
    scratch: &Scratch,
    raw: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    let mut tile = first_tile + item / comptime![spec.tile_items()];
    if comptime![matches!(spec.mode, Mode::Summed(_))] {
        let choice = item / comptime![spec.segments()] % comptime![spec.inputs()];
        tile += scratch.chosen[choice] as usize * part.tiles;
    }
    let start = reader::tile_start(tile, spec.chunks, comptime![part.matrix.layout]);
    #[unroll]
    for step in 0..spec.steps {
        let chunk = within_row(chunk_of(item, step, spec), spec);
        reader::load(&part.matrix, start, UNIT_POS as usize % TILE, chunk, spec.chunks, raw, step);
    }
}

#[cube]
pub fn item_dot(
    matrix: &Matrix,
    item: usize,
    x: &Input,
    x_start: usize,
    scratch: &Scratch,
    raw: &Array<u32>,
    #[comptime] spec: Spec,
) -> f32 {
    let layout = comptime![matrix.layout];
    let before = item / comptime![spec.segments()] % comptime![spec.inputs()] * spec.chunks;
    let mut sum = 0.0f32;
    #[unroll]
    for step in 0..spec.steps {
        let wanted = chunk_of(item, step, spec);
        let chunk = within_row(wanted, spec);
        let record = reader::record(raw, UNIT_POS as usize % TILE, chunk, step, layout);
        let mut own = 0.0f32;
        if comptime![layout.float().is_some()] {
            #[unroll]
            for four in 0..8usize {
                let at = 8 * (before + chunk) + four;
                let input = gained(x, at, x.values[x_start + at], spec.norm);
                own = dot(reader::floats(matrix, &record, four), input, own);
            }
        } else if comptime![!spec.rounds] {
            let mut inputs = Array::<Floats>::new(8usize);
            #[unroll]
            for four in 0..8usize {
                let at = 8 * (before + chunk) + four;
                inputs[four] = gained(x, at, x.values[x_start + at], spec.norm);
            }
            own = rounded::product_in_floats(&rounded::unpack(matrix, &record), &inputs, layout);
        } else {
            let (weights, at) = (rounded::unpack(matrix, &record), before + chunk);
            let (first, second) = (scratch.codes[2 * at], scratch.codes[2 * at + 1]);
            own = rounded::product(&weights, first, second, scratch.measures[at], own, layout);
        }
        sum += select(wanted == chunk, own, 0.0f32);
    }
    sum
}

/// Loads the factors of a scaled matrix for one output, as [side, input]. `row` is its first side's.
#[cube]
pub fn load_factors(
    part: &Part,
    first_tile: usize,
    row: usize,
    scratch: &Scratch,
    factors: &mut Array<f32>,
    #[comptime] sides: usize,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for i in 0..comptime![sides * spec.inputs()] {
        let mut tile = first_tile + comptime![i / spec.inputs()];
        if comptime![matches!(spec.mode, Mode::Summed(_))] {
            tile += scratch.chosen[comptime![i % spec.inputs()]] as usize * part.tiles;
        }
        factors[i] = reader::row_factor(&part.matrix, tile * TILE + row);
    }
}

/// One row's product, from its items' sums.
#[cube]
pub fn row_total(
    part: &Part,
    first_tile: usize,
    row: usize,
    divisor: f32,
    scratch: &Scratch,
    shares: &Array<f32>,
    factors: &Array<f32>,
    #[comptime] side: usize,
    #[comptime] spec: Spec,
) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for input in 0..comptime![spec.inputs()] {
        let first = (row / TILE * comptime![spec.inputs()] + input) * comptime![spec.segments()];
        let mut sum = 0.0f32;
        for segment in 0..comptime![spec.segments()] {
            sum += scratch.sums[(first + segment) * TILE + row % TILE];
        }
        let mut tile = first_tile;
        if comptime![matches!(spec.mode, Mode::Summed(_))] {
            tile += scratch.chosen[input] as usize * part.tiles;
        }
        if comptime![part.matrix.scaled] {
            sum *= factors[comptime![side * spec.inputs() + input]];
        }
        total += shares[input] * fma(sum, divisor, reader::bias(&part.matrix, tile * TILE + row));
    }
    total
}
