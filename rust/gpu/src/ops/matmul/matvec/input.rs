//! A `matvec`'s input: its gain, its sum of squares, and its rounding to 8 bits in shared memory.
//! A unit takes 16 columns, half a chunk, in each round.

use cubecl::prelude::*;

use super::folded::{Folded, fold};
use super::{InputNorm, Scratch, Spec};
use crate::ops::common::Floats;
use crate::ops::common::math::{dot, team_sum};
use crate::ops::common::rows::Input;
use crate::ops::matmul::rounded::round_half;

#[cube]
pub fn gained(x: &Input, at: usize, value: Floats, #[comptime] norm: Option<InputNorm>) -> Floats {
    if comptime![norm.is_some_and(|norm| norm.gain)] { value * x.gain[at] } else { value }
}

/// The 16 values that a unit rounds in a round, times their gain, and the sum of their squares.
#[cube]
pub fn load_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    round: usize,
    values: &mut Array<Floats>,
    #[comptime] spec: Spec,
) -> f32 {
    let halves = comptime![2 * spec.chunks * spec.inputs()];
    let (wanted, mut squares) = (round * spec.block.units + UNIT_POS as usize, 0.0f32.runtime());
    if wanted - UNIT_POS as usize % spec.block.lanes < halves {
        let half = min(wanted, comptime![halves - 1]);
        #[unroll]
        for i in 0..folded.len() {
            fold(x, folded.index_mut(i), 4 * half, values, spec.block.lanes);
        }
        #[unroll]
        for i in 0..4usize {
            let value = if folded.len() == 0 { x.values[start + 4 * half + i] } else { values[i] };
            squares = dot(value, value, squares);
            values[i] = gained(x, 4 * half + i, value, spec.norm);
        }
    }
    select(wanted < halves, squares, 0.0f32)
}

/// Goes on from the first round of [`load_input`]. Two neighbouring units share a scale.
#[cube]
pub fn round_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    values: &mut Array<Floats>,
    first_squares: f32,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) {
    let (unit, block) = (UNIT_POS as usize, comptime![spec.block]);
    let halves = comptime![2 * spec.chunks * spec.inputs()];
    let mut squares = first_squares;
    for round in 0..comptime![halves.div_ceil(block.units)] {
        if comptime![halves > block.units] {
            if round > 0 {
                squares += load_input(x, folded, start, round, values, spec);
            }
        }
        let half = round * block.units + unit;
        if half - unit % block.lanes < halves {
            if spec.rounds {
                let (codes, measures) = round_half(&*values);
                if half < halves {
                    scratch.codes[half] = codes;
                    if half % 2 == 0 {
                        scratch.measures[half / 2] = measures;
                    }
                }
            }
        }
    }
    if comptime![spec.norm.is_some()] {
        squares = team_sum(squares, block.lanes);
        if unit % block.lanes == 0 {
            scratch.squares[unit / block.lanes] = squares;
        }
    }
}
