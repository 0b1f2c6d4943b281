//! The end of a `matvec`: a unit for each output sums that row's items. Whatever else it needs is
//! loaded long before, since nothing would hide the wait at the end.

use cubecl::prelude::*;

use super::{Part, Scratch, Spec};
use crate::ops::common::math::join;
use crate::weights::layout::TILE;
use crate::weights::reader;

/// Of an output's rows, as [side, input]. Each is unset where the matrix has none.
#[derive(CubeType)]
pub struct RowConstants {
    biases: Array<f32>,
    factors: Array<f32>,
}

#[cube]
pub fn no_constants(#[comptime] spec: Spec) -> RowConstants {
    let count = comptime![spec.sides() * spec.inputs()];
    RowConstants { biases: Array::<f32>::new(count), factors: Array::<f32>::new(count) }
}

/// The cube's row that holds one side of the unit's output.
#[cube]
fn own_row(#[comptime] side: usize, #[comptime] spec: Spec) -> usize {
    let unit = UNIT_POS as usize;
    unit / TILE * comptime![spec.sides() * TILE] + comptime![side * TILE] + unit % TILE
}

#[cube]
pub fn load_constants(
    part: &Part,
    first_tile: usize,
    scratch: &Scratch,
    constants: &mut RowConstants,
    #[comptime] spec: Spec,
) {
    if comptime![part.biased] {
        #[unroll]
        for i in 0..comptime![spec.sides() * spec.inputs()] {
            let mut row = first_tile * TILE + own_row(comptime![i / spec.inputs()], spec);
            if comptime![spec.is_summed()] {
                row += scratch.chosen[comptime![i % spec.inputs()]] as usize * part.tiles * TILE;
            }
            constants.biases[i] = reader::bias(&part.matrix, row);
            constants.factors[i] = reader::row_factor(&part.matrix, row);
        }
    }
}

#[cube]
fn side_total(
    part: &Part,
    norm_factor: f32,
    scratch: &Scratch,
    constants: &RowConstants,
    #[comptime] side: usize,
    #[comptime] spec: Spec,
) -> f32 {
    let row = own_row(side, spec);
    let first = row / TILE * comptime![spec.tile_items() * TILE] + row % TILE;
    let mut total = 0.0f32;
    #[unroll]
    for input in 0..comptime![spec.inputs()] {
        let mut sum = 0.0f32;
        for segment in 0..comptime![spec.segments()] {
            sum += scratch.sums[first + (comptime![input * spec.segments()] + segment) * TILE];
        }
        sum *= norm_factor;
        if comptime![part.biased] {
            let at = comptime![side * spec.inputs() + input];
            sum = fma(sum, constants.factors[at], constants.biases[at]);
        }
        if comptime![spec.is_summed()] {
            total = fma(f32::reinterpret(scratch.keys[input]), sum, total);
        } else {
            total = sum;
        }
    }
    total
}

/// The unit's output, before the epilogue.
#[cube]
pub fn total(
    part: &Part,
    norm_factor: f32,
    scratch: &Scratch,
    constants: &RowConstants,
    #[comptime] spec: Spec,
) -> f32 {
    let mut value = side_total(part, norm_factor, scratch, constants, 0usize, spec);
    if comptime![spec.gate.is_some()] {
        let up = side_total(part, norm_factor, scratch, constants, 1usize, spec);
        value = join(value, up, comptime![spec.gate.unwrap()]);
    }
    value
}
