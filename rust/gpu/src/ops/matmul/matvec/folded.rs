//! A norm node that the `matvec` after it computes on the way, which saves a launch.

use cubecl::prelude::*;

use crate::ops::common::math::{dot, team_sum};
use crate::ops::common::rows::Input;
use crate::ops::common::{Floats, Real};

/// The node's operand is the product's [`Input`]. All offsets count in fours.
#[derive(CubeLaunch, CubeType)]
pub struct Folded {
    pub gain: Box<[Floats]>,
    pub residual: Box<[Floats]>,
    pub residual_start: usize,
    pub result: Box<[Floats]>,
    pub scale: f32,
    pub total_scale: f32,
    #[cube(comptime)]
    pub width: usize,
    #[cube(comptime)]
    pub epsilon: Real,
}

/// Sets `values` to the 16 results from four number `first` on. The first cube stores them too.
///
/// Each team that calls this sums the whole row's squares, so that none waits for another.
#[cube]
pub fn fold(
    x: &Input,
    node: &mut Folded,
    first: usize,
    values: &mut Array<Floats>,
    #[comptime] lanes: usize,
) {
    let (width, fours, epsilon) = comptime![(node.width, node.width / 4, node.epsilon.get())];
    let mut residuals = Array::<Floats>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        values[i] = x.values[x.start + first + i] * node.gain[first + i];
        residuals[i] = node.residual[node.residual_start + first + i];
    }
    let mut squares = 0.0f32;
    for round in 0..comptime![fours.div_ceil(lanes)] {
        let wanted = round * lanes + UNIT_POS as usize % lanes;
        let value = x.values[x.start + min(wanted, comptime![fours - 1])];
        squares += select(wanted < fours, dot(value, value, 0.0f32), 0.0f32);
    }
    let mean = team_sum(squares, lanes) * comptime![1.0 / width as f32];
    let factor = Floats::new((mean + epsilon).inverse_sqrt() * node.scale);
    #[unroll]
    for i in 0..4usize {
        values[i] = fma(values[i], factor, residuals[i]) * Floats::new(node.total_scale);
        if CUBE_POS_X == 0 {
            node.result[first + i] = values[i];
        }
    }
}
