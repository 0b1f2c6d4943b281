//! Chooses each token's experts, and sorts the choices so that an expert's rows lie together.
//!
//! A *pair* is a token and one of its choices, numbered `token * used + choice`. The routes buffer
//! has two words for each: the expert, and its share as a float.
//!
//! [`rank`] has one team take the best of a token's experts that is left, again and again, so a cube
//! that needs an early choice has it early. [`sort`] is a counting sort in one cube.

use cubecl::prelude::*;
use cuca_graph::{Experts, Route};

use crate::cubecl_ext::shuffle::lone_team_max;
use crate::ops::common::math::{BlockShape, from_ordinal, ordinal, sigmoid};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{NONE, Sink, Source, put, read};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Routing {
    pub experts: usize,
    pub used: usize,
    /// The logits are shares already.
    pub routed: bool,
    pub renormalise: bool,
    pub scaled: bool,
    /// Scores are sigmoids, and a bias sways the choice.
    pub biased: bool,
}

impl Routing {
    pub fn of(op: &Experts) -> Self {
        Self {
            experts: op.logits.width,
            used: op.used,
            routed: op.routed,
            renormalise: op.renormalise,
            scaled: op.scales.is_some(),
            biased: op.selection_bias.is_some(),
        }
    }

    /// Of [`Router::scales`].
    pub fn constant_bytes(self) -> usize {
        4 * self.experts * (usize::from(self.scaled) + usize::from(self.biased))
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Router {
    pub logits: Source,
    /// Any scales, and then any bias.
    pub scales: Box<[f32]>,
    pub routes: Box<[u32]>,
}

#[cube]
fn largest(values: &Array<u32>, #[comptime] count: usize) -> u32 {
    let mut peak = values[0usize];
    #[unroll]
    for i in 1..count {
        peak = max(peak, values[i]);
    }
    peak
}

/// The whole cube lists the experts with the `count` largest keys, the lower index winning a tie.
#[cube]
pub fn rank(
    keys: &[u32],
    chosen: &mut [u32],
    count: usize,
    #[comptime] experts: usize,
    #[comptime] lanes: usize,
) {
    let (lane, each) = (UNIT_POS as usize, comptime![experts.div_ceil(lanes)]);
    if lane < lanes {
        // An expert that is taken, or past the last, has 0.
        let mut left = Array::<u32>::new(each);
        #[unroll]
        for i in 0..each {
            let expert = comptime![i * lanes] + lane;
            if comptime![(i + 1) * lanes <= experts] {
                left[i] = max(keys[expert], 1u32);
            } else {
                let key = max(keys[min(expert, comptime![experts - 1])], 1u32);
                left[i] = select(expert < experts, key, 0u32);
            }
        }
        // Counted from the end, the lowest index is the largest.
        let from_end = comptime![experts as u32] - UNIT_POS;
        for place in 0..count {
            let best = lone_team_max(largest(&left, each), lanes);
            let mut tied = Array::<u32>::new(each);
            #[unroll]
            for i in 0..each {
                tied[i] = select(left[i] == best, from_end - comptime![(i * lanes) as u32], 0u32);
            }
            let winner = lone_team_max(largest(&tied, each), lanes);
            #[unroll]
            for i in 0..each {
                left[i] = select(tied[i] == winner, 0u32, left[i]);
            }
            if lane == 0 {
                chosen[place] = comptime![experts as u32] - winner;
            }
        }
    }
    sync_cube();
}

/// The whole cube ranks a token's first `count` experts into `chosen`. If `publish`, those must be all,
/// and it writes the routes. The order is total, so even NaNs choose real experts; their shares are NaN.
#[cube]
pub fn choose(
    router: &mut Router,
    token: usize,
    count: usize,
    publish: bool,
    keys: &mut [u32],
    chosen: &mut [u32],
    #[comptime] routing: Routing,
    #[comptime] block: BlockShape,
) {
    let unit = UNIT_POS as usize;
    #[unroll]
    for round in 0..comptime![routing.experts.div_ceil(block.units)] {
        let expert = comptime![round * block.units] + unit;
        if expert < routing.experts {
            let mut key = read(&router.logits, token, expert);
            if routing.biased {
                let first = comptime![usize::from(routing.scaled) * routing.experts];
                key = sigmoid(key) + router.scales[first + expert];
            }
            keys[expert] = ordinal(key);
        }
    }
    sync_cube();
    rank(&*keys, chosen, count, routing.experts, block.lanes);
    if publish & (unit < routing.used) {
        let expert = chosen[unit];
        let mut share = from_ordinal(keys[expert as usize]);
        if routing.biased {
            share = sigmoid(read(&router.logits, token, expert as usize));
            if routing.renormalise {
                let mut total = f32::new(comptime![Route::TINY]);
                #[unroll]
                for i in 0..routing.used {
                    total += sigmoid(read(&router.logits, token, chosen[i] as usize));
                }
                share /= total;
            }
        } else if comptime![!routing.routed] {
            let peak = from_ordinal(keys[chosen[0usize] as usize]);
            let mut total = 0.0f32;
            if routing.renormalise {
                for i in 0..routing.used {
                    total += (from_ordinal(keys[chosen[i] as usize]) - peak).exp();
                }
            } else {
                for i in 0..routing.experts {
                    total += (from_ordinal(keys[i]) - peak).exp();
                }
            }
            share = (share - peak).exp() / total;
        }
        if routing.scaled {
            share *= router.scales[expert as usize];
        }
        let pair = token * routing.used + unit;
        router.routes[2 * pair] = expert;
        router.routes[2 * pair + 1] = u32::reinterpret(share);
    }
}

/// One cube a token.
#[cube(launch_unchecked)]
pub fn route(router: &mut Router, #[comptime] routing: Routing, #[comptime] block: BlockShape) {
    await_previous();
    let mut keys = Shared::<[u32]>::new_slice(routing.experts);
    let mut chosen = Shared::<[u32]>::new_slice(routing.used);
    let (token, count) = (CUBE_POS_X as usize, routing.used.runtime());
    choose(router, token, count, true, &mut keys, &mut chosen, routing, block);
}

/// Experts whose tiles [`sort`] sums together, on the way to each one's start.
const RUN: usize = 16;

/// Gives each pair a place, with each expert's starting on a multiple of `tile`. One cube.
///
/// `order` has each pair's place, then from `pairs_at` each place's pair, then from `tiles_at` each
/// tile's expert; [`NONE`] where there is none. Places vary from run to run, but results do not.
#[cube(launch_unchecked)]
pub fn sort(
    routes: &[u32],
    order: &mut [u32],
    pairs: usize,
    pairs_at: usize,
    tiles_at: usize,
    tile: usize,
    #[comptime] experts: usize,
    #[comptime] units: usize,
) {
    let unit = UNIT_POS as usize;
    let counts = Shared::<[Atomic<u32>]>::new_slice(experts);
    let mut tiles = Shared::<[u32]>::new_slice(experts);
    let mut runs = Shared::<[u32]>::new_slice(comptime![experts.div_ceil(RUN)]);
    let mut starts = Shared::<[u32]>::new_slice(experts);
    for expert in range_stepped(unit, experts, units) {
        counts[expert].store(0u32);
    }
    await_previous();
    // A unit's first pair stays in registers, which spares a batch two waits for memory.
    let (own_expert, mut own_rank) = (routes[2 * min(unit, pairs - 1)] as usize, 0u32.runtime());
    for at in range_stepped(pairs_at + unit, tiles_at + (tiles_at - pairs_at) / tile, units) {
        order[at] = NONE;
    }
    sync_cube();
    if unit < pairs {
        own_rank = counts[own_expert].fetch_add(1u32);
    }
    for pair in range_stepped(unit + units, pairs, units) {
        order[pair] = counts[routes[2 * pair] as usize].fetch_add(1u32);
    }
    sync_storage();
    for expert in range_stepped(unit, experts, units) {
        tiles[expert] = (counts[expert].load() + tile as u32 - 1) / tile as u32;
    }
    sync_cube();
    for run in range_stepped(unit, comptime![experts / RUN], units) {
        let mut sum = 0u32;
        #[unroll]
        for i in 0..RUN {
            sum += tiles[run * RUN + i];
        }
        runs[run] = sum;
    }
    sync_cube();
    for expert in range_stepped(unit, experts, units) {
        let mut start = 0u32;
        for run in 0..expert / RUN {
            start += runs[run];
        }
        #[unroll]
        for i in 0..RUN {
            let before = expert - expert % RUN + i;
            start += select(before < expert, tiles[min(before, expert)], 0u32);
        }
        starts[expert] = start * tile as u32;
        for i in 0..tiles[expert] {
            order[tiles_at + (start + i) as usize] = expert as u32;
        }
    }
    sync_cube();
    for pair in range_stepped(unit, pairs, units) {
        let mut place = starts[own_expert] + own_rank;
        if pair != unit {
            place = starts[routes[2 * pair] as usize] + order[pair];
        }
        order[pair] = place;
        order[pairs_at + place as usize] = pair as u32;
    }
}

/// Sums each token's pairs by their shares. The grid is [columns, tokens].
#[cube(launch_unchecked)]
pub fn mix(pairs: &Source, routes: &[u32], sink: &mut Sink, width: usize, #[comptime] used: usize) {
    await_previous();
    let (token, column) = (CUBE_POS_Y as usize, ABSOLUTE_POS_X as usize);
    if column < width {
        let mut sum = 0.0f32;
        #[unroll]
        for choice in 0..used {
            let pair = token * used + choice;
            sum += f32::reinterpret(routes[2 * pair + 1]) * read(pairs, pair, column);
        }
        put(sink, token, column, sum);
    }
}
