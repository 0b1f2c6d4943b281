//! A norm node that the `matvec` after it computes on the way, which saves a launch.

use cubecl::prelude::*;

use super::Spec;
use crate::ops::common::math::{Curve, apply, dot, team_sum};
use crate::ops::common::rows::Input;
use crate::ops::common::{Floats, Real};

/// The one operand that the node's epilogue may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Other {
    Nothing,
    Residual,
    Factor(Curve),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FoldedNorm {
    pub width: usize,
    /// The whole row, or a power of two that a team's portions cover.
    pub group: usize,
    /// Columns after which the gains repeat.
    pub gains: usize,
    pub epsilon: Real,
    pub other: Other,
}

impl FoldedNorm {
    /// The fewest fours for a unit. Each team sums a whole row's squares, so few teams should have to.
    pub fn fewest_fours(&self, lanes: usize) -> usize {
        if self.group == self.width { 4 } else { self.group.div_ceil(4 * lanes) }
    }
}

/// The node's operand is the product's [`Input`]. All offsets count in fours.
#[derive(CubeLaunch, CubeType)]
pub struct Folded {
    pub gain: Box<[Floats]>,
    pub other: Box<[Floats]>,
    pub other_start: usize,
    pub result: Box<[Floats]>,
    pub scale: f32,
    pub total_scale: f32,
    #[cube(comptime)]
    pub norm: FoldedNorm,
}

/// Each team sums the whole row's squares, so that none waits for another.
#[cube]
fn row_squares(x: &Input, #[comptime] fours: usize, #[comptime] lanes: usize) -> f32 {
    let mut squares = 0.0f32;
    for round in 0..comptime![fours.div_ceil(lanes)] {
        let wanted = round * lanes + UNIT_POS as usize % lanes;
        let value = x.values[x.start + min(wanted, comptime![fours - 1])];
        squares += select(wanted < fours, dot(value, value, 0.0f32), 0.0f32);
    }
    team_sum(squares, lanes)
}

/// Sets `values` to the portion of results from four number `first` on. The first cube stores them too.
#[cube]
pub fn fold(
    x: &Input,
    node: &mut Folded,
    first: usize,
    values: &mut Array<Floats>,
    #[comptime] spec: Spec,
) {
    let norm = comptime![node.norm];
    let (mut others, mut squares) = (Array::<Floats>::new(spec.fours), 0.0f32.runtime());
    #[unroll]
    for i in 0..spec.fours {
        let value = x.values[x.start + first + i];
        squares = dot(value, value, squares);
        values[i] = value * node.gain[first % comptime![norm.gains / 4] + i];
        if comptime![norm.other != Other::Nothing] {
            others[i] = node.other[node.other_start + first + i];
        }
    }
    if comptime![norm.group == norm.width] {
        squares = row_squares(x, comptime![norm.width / 4], spec.block.lanes);
    } else {
        squares = team_sum(squares, comptime![norm.group / 4 / spec.fours]);
    }
    let mean = squares * comptime![1.0 / norm.group as f32];
    let factor = Floats::new((mean + comptime![norm.epsilon.get()]).inverse_sqrt() * node.scale);
    #[unroll]
    for i in 0..spec.fours {
        let mut value = values[i] * factor;
        if comptime![norm.other == Other::Residual] {
            value += others[i];
        } else if comptime![norm.other != Other::Nothing] {
            let curve = comptime![if let Other::Factor(curve) = norm.other {
                curve
            } else {
                Curve::Identity
            }];
            let mut activated = Floats::empty();
            #[unroll]
            for j in 0..4usize {
                activated.insert(j, apply(others[i].extract(j), curve));
            }
            value *= activated;
        }
        values[i] = value * Floats::new(node.total_scale);
        if CUBE_POS_X == 0 {
            node.result[first + i] = values[i];
        }
    }
}
