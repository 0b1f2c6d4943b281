//! The running softmax of a plane's queries.
//!
//! Scores are taken against a reference that may lag a query's peak by [`SLACK`]. So most tiles need
//! no shuffle, and leave the sums as they are.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use crate::ops::attention::heads::{Reach, Shape, first_visible, last_visible};
use crate::ops::common::math::{Curve, LOWEST, apply, team_max, team_sum};
use crate::ops::common::ptx::{exp2, in_any_lane, zeroed};
use crate::weights::reader::pack;

/// `exp(SLACK)` fits a half with room to spare.
const SLACK: f32 = 8.0;

/// Each array has an entry for each of the lane's `sides` queries.
#[derive(CubeType)]
pub struct Softmax {
    /// A query sees the positions `low..=last`.
    low: Array<u32>,
    last: Array<u32>,
    pub reference: Array<f32>,
    /// Of this lane's columns alone.
    total: Array<f32>,
    /// What the latest tile leaves of the earlier sums.
    pub fade: Array<f32>,
    #[cube(comptime)]
    sides: usize,
    #[cube(comptime)]
    shape: Shape,
}

/// For the queries from `first` on, of a span that has `count` and starts at position `origin`.
#[cube]
pub fn begin(
    origin: usize,
    span_last: usize,
    first: usize,
    count: usize,
    reach: &Reach,
    #[comptime] sides: usize,
    #[comptime] shape: Shape,
) -> Softmax {
    let (mut low, mut last) = (Array::<u32>::new(sides), Array::<u32>::new(sides));
    let mut reference = Array::<f32>::new(sides);
    #[unroll]
    for side in 0..sides {
        let query = min(first + comptime![8 * side] + UNIT_POS as usize % 32 / 4, count - 1);
        let position = origin + query / shape.group;
        low[side] = first_visible(position, reach) as u32;
        last[side] = last_visible(position, span_last, reach, shape) as u32;
        reference[side] = LOWEST;
    }
    Softmax { low, last, reference, total: zeroed(sides), fade: zeroed(sides), sides, shape }
}

/// Turns the scores of `keys` keys from position `first` on into weights, and says whether the sums
/// must first be multiplied by `fade`. Unless `masked`, every query sees all these keys.
#[cube]
pub fn weigh(
    softmax: &mut Softmax,
    scores: &mut Array<f32>,
    first: usize,
    masked: bool,
    #[comptime] keys: usize,
) -> bool {
    let (sides, each) = comptime![(softmax.sides, keys / 4)];
    let cap = comptime![softmax.shape.softcap.map_or(Curve::Identity, Curve::Softcap)];
    #[unroll]
    for i in 0..comptime![sides * each] {
        let at = comptime![score_index(i / each, i % each)];
        scores[at] = apply(scores[at], cap);
    }
    if masked {
        #[unroll]
        for i in 0..comptime![sides * each] {
            let (side, own) = comptime![(i / each, i % each)];
            let (at, key) = comptime![(score_index(side, own), (own / 2 * 8 + own % 2) as u32)];
            // Wraps around for keys before the window.
            let ahead = first as u32 + UNIT_POS % 4 * 2 - softmax.low[side] + key;
            let seen = ahead <= softmax.last[side] - softmax.low[side];
            // Far below the first reference, so that a hidden key weighs exactly 0.
            scores[at] = select(seen, scores[at], comptime![2.0 * LOWEST]);
        }
    }
    let (mut peaks, mut outgrown) = (Array::<f32>::new(sides), false.runtime());
    #[unroll]
    for side in 0..sides {
        // Two chains, for the latency.
        let mut even = scores[comptime![score_index(side, 0)]];
        let mut odd = scores[comptime![score_index(side, 1)]];
        #[unroll]
        for pair in 1..comptime![each / 2] {
            even = max(even, scores[comptime![score_index(side, 2 * pair)]]);
            odd = max(odd, scores[comptime![score_index(side, 2 * pair + 1)]]);
        }
        peaks[side] = max(even, odd);
        outgrown |= peaks[side] > softmax.reference[side] + SLACK;
    }
    let fades = in_any_lane(outgrown);
    if fades {
        #[unroll]
        for side in 0..sides {
            let peak = max(team_max::<f32>(peaks[side], 4usize), softmax.reference[side]);
            softmax.fade[side] = exp2((softmax.reference[side] - peak) * LOG2_E);
            softmax.total[side] *= softmax.fade[side];
            softmax.reference[side] = peak;
        }
    }
    #[unroll]
    for i in 0..comptime![sides * each] {
        let (side, at) = comptime![(i % sides, score_index(i % sides, i / sides))];
        scores[at] = exp2(fma(scores[at], LOG2_E, -LOG2_E * softmax.reference[side]));
        softmax.total[side] += scores[at];
    }
    fades
}

/// Where a lane has the score number `own` of one side.
fn score_index(side: usize, own: usize) -> usize {
    own / 2 * 4 + 2 * side + own % 2
}

/// The weights as halves: every four words are the left side of a product with 16 values.
#[cube]
pub fn packed(weights: &Array<f32>, #[comptime] keys: usize) -> Array<u32> {
    let mut words = Array::<u32>::new(comptime![keys / 4]);
    #[unroll]
    for i in 0..comptime![keys / 4] {
        words[i] = pack(weights[comptime![2 * i]], weights[comptime![2 * i + 1]]);
    }
    words
}

/// A query's total over all its lanes.
#[cube]
pub fn total(softmax: &Softmax, #[comptime] side: usize) -> f32 {
    team_sum(softmax.total[side], 4usize)
}
