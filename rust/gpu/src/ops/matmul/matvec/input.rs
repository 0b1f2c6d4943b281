//! A `matvec`'s input: its gain, its sum of squares, and its way into shared memory.
//!
//! A narrow input is spread thin, so that loads coalesce and all teams share the rounding. A unit
//! then has registers to keep the gains apart, after its values, and so never waits for a load here
//! before it has asked for its weights.

use cubecl::prelude::*;

use super::folded::{Folded, fold};
use super::spec::{Form, STAGED_FOURS};
use super::{Scratch, Spec};
use crate::ops::common::Floats;
use crate::ops::common::math::{dot, team_sum};
use crate::ops::common::rows::Input;
use crate::ops::matmul::rounded::{in_nibble_order, round_fours};

#[cube]
pub fn gained(x: &Input, at: usize, value: Floats, #[comptime] spec: Spec) -> Floats {
    if comptime![spec.has_gain()] { value * x.gain[at] } else { value }
}

/// Whether the unit's team has a portion in this round.
#[cube]
fn takes_part(round: usize, #[comptime] spec: Spec) -> bool {
    let (unit, block) = (UNIT_POS as usize, comptime![spec.block]);
    round * block.units + unit - unit % block.lanes < comptime![spec.portions()]
}

/// The first four of the unit's portion. A unit past the last repeats that one.
#[cube]
fn first_four(round: usize, #[comptime] spec: Spec) -> usize {
    min(round * spec.block.units + UNIT_POS as usize, comptime![spec.portions() - 1]) * spec.fours
}

/// Loads the gains that are kept apart. They do not depend on the kernel ahead.
#[cube]
pub fn load_gains(x: &Input, values: &mut Array<Floats>, #[comptime] spec: Spec) {
    if comptime![spec.fours < 4 && spec.has_gain()] {
        if takes_part(0usize, spec) {
            #[unroll]
            for i in 0..spec.fours {
                values[comptime![spec.fours + i]] = x.gain[first_four(0usize, spec) + i];
            }
        }
    }
}

/// Multiplies a portion by its gains, and gives its sum of squares before that.
#[cube]
fn apply_gains(x: &Input, round: usize, values: &mut Array<Floats>, #[comptime] spec: Spec) -> f32 {
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..spec.fours {
        let value = values[i];
        squares = dot(value, value, squares);
        if comptime![spec.fours < 4 && spec.has_gain()] {
            values[i] = value * values[comptime![spec.fours + i]];
        } else {
            values[i] = gained(x, first_four(round, spec) + i, value, spec);
        }
    }
    let portion = round * spec.block.units + UNIT_POS as usize;
    select(portion < comptime![spec.portions()], squares, 0.0f32)
}

/// Loads the unit's portion of a round. One of four fours gets its gains now, and gives its squares.
#[cube]
pub fn load_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    round: usize,
    values: &mut Array<Floats>,
    #[comptime] spec: Spec,
) -> f32 {
    let mut squares = 0.0f32;
    if takes_part(round, spec) {
        let first = first_four(round, spec);
        #[unroll]
        for i in 0..folded.len() {
            fold(x, folded.index_mut(i), first, values, spec);
        }
        if folded.len() == 0 {
            #[unroll]
            for i in 0..spec.fours {
                values[i] = x.values[start + first + i];
            }
        }
        if comptime![spec.fours == 4] {
            squares = apply_gains(x, round, values, spec);
        }
    }
    squares
}

#[cube]
fn store_portion(
    portion: usize,
    values: &Array<Floats>,
    scratch: &mut Scratch,
    #[comptime] by_nibbles: bool,
    #[comptime] spec: Spec,
) {
    let (first, real) = (portion * spec.fours, portion < comptime![spec.portions()]);
    if comptime![spec.form == Form::Rounded] {
        let (codes, measures) = round_fours(values, spec.fours);
        if real & (first % 4 == 0) {
            scratch.codes[first / 4] = if by_nibbles { in_nibble_order(codes) } else { codes };
        }
        if real & (first % 8 == 0) {
            scratch.floats[first / 8] = measures;
        }
    } else if comptime![spec.form == Form::Staged] {
        if real {
            #[unroll]
            for i in 0..spec.fours {
                scratch.floats[first / 8 * STAGED_FOURS + first % 8 + i] = values[i];
            }
        }
    }
}

/// Goes on from the first round of [`load_input`]. Only portions of four fours take more rounds.
#[cube]
pub fn prepare_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    values: &mut Array<Floats>,
    first_squares: f32,
    scratch: &mut Scratch,
    #[comptime] by_nibbles: bool,
    #[comptime] spec: Spec,
) {
    let (unit, units) = (UNIT_POS as usize, comptime![spec.block.units]);
    let mut squares = first_squares;
    for round in 0..comptime![spec.portions().div_ceil(units)] {
        if comptime![spec.portions() > units] {
            if round > 0 {
                squares += load_input(x, folded, start, round, values, spec);
            }
        }
        if takes_part(round, spec) {
            if comptime![spec.fours < 4] {
                squares = apply_gains(x, round, values, spec);
            }
            store_portion(round * units + unit, &*values, scratch, by_nibbles, spec);
        }
    }
    if comptime![spec.norm.is_some()] {
        if unit < comptime![spec.squaring_units()] {
            scratch.squares[unit] = squares;
        }
    }
}

/// What the norm multiplies the sums by, once the input is prepared. A whole team must call this.
#[cube]
pub fn norm_factor(scratch: &Scratch, #[comptime] spec: Spec) -> f32 {
    let (norm, lanes) = comptime![(spec.norm.unwrap(), spec.block.lanes)];
    let mut squares = 0.0f32;
    #[unroll]
    for team in 0..comptime![spec.squaring_units() / lanes] {
        squares += scratch.squares[comptime![team * lanes] + UNIT_POS as usize % lanes];
    }
    let mean = team_sum(squares, lanes) * comptime![1.0 / norm.width as f32];
    (mean + comptime![norm.epsilon.get()]).inverse_sqrt()
}
