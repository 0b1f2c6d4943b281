//! Chooses each token's experts, and sorts the choices so that an expert's rows lie together.
//!
//! A *pair* is a token and one of its choices, numbered `token * used + choice`. The routes buffer
//! has two words for each: the expert, and its share as a float.
//!
//! [`choose`] has a cube rank a token's experts by counting, four lanes to an expert, which needs two
//! barriers however many are used. [`sort`] is a counting sort in one cube.

use cubecl::prelude::*;
use cuca_graph::Route;

use crate::ops::common::math::{exchange, from_ordinal, ordinal, sigmoid};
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

#[derive(CubeLaunch, CubeType)]
pub struct Router {
    pub logits: Source,
    /// Any scales, and then any bias.
    pub scales: Box<[f32]>,
    pub routes: Box<[u32]>,
}

/// The whole cube lists the experts with the `used` largest keys, the lower index winning a tie.
#[cube]
pub fn rank(
    keys: &[u32],
    chosen: &mut [u32],
    #[comptime] experts: usize,
    #[comptime] used: usize,
    #[comptime] units: usize,
) {
    let unit = UNIT_POS as usize;
    // Four lanes share the count for one expert.
    let quarter = comptime![experts.div_ceil(4)];
    for round in 0..comptime![(4 * experts).div_ceil(units)] {
        let expert = round * comptime![units / 4] + unit / 4;
        let mine = keys[min(expert, comptime![experts - 1])];
        let mut place = 0u32;
        #[unroll(units > 64)]
        for i in 0..quarter {
            let other = 4 * i + unit % 4;
            let key = keys[min(other, comptime![experts - 1])];
            let ahead = (key > mine) | ((key == mine) & (other < expert));
            place += u32::cast_from(ahead & (other < experts));
        }
        place += exchange::<u32>(place, 0u32);
        place += exchange::<u32>(place, 1u32);
        if (unit % 4 == 0) & (expert < experts) & ((place as usize) < used) {
            chosen[place as usize] = expert as u32;
        }
    }
    sync_cube();
}

/// The whole cube ranks a token's experts into `chosen`, and writes its routes if `publish`.
/// The order is total, so even NaNs choose real experts; their shares are NaN.
#[cube]
pub fn choose(
    router: &mut Router,
    token: usize,
    publish: bool,
    keys: &mut [u32],
    chosen: &mut [u32],
    #[comptime] routing: Routing,
    #[comptime] units: usize,
) {
    let unit = UNIT_POS as usize;
    for expert in range_stepped(unit, routing.experts, units) {
        if routing.biased {
            let bias =
                router.scales[comptime![usize::from(routing.scaled) * routing.experts] + expert];
            keys[expert] = ordinal(sigmoid(read(&router.logits, token, expert)) + bias);
        } else {
            keys[expert] = ordinal(read(&router.logits, token, expert));
        }
    }
    sync_cube();
    rank(&*keys, chosen, routing.experts, routing.used, units);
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
pub fn route(router: &mut Router, #[comptime] routing: Routing, #[comptime] units: usize) {
    await_previous();
    let mut keys = Shared::<[u32]>::new_slice(routing.experts);
    let mut chosen = Shared::<[u32]>::new_slice(routing.used);
    choose(router, CUBE_POS_X as usize, true, &mut keys, &mut chosen, routing, units);
}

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
    await_previous();
    let unit = UNIT_POS as usize;
    let counts = Shared::<[Atomic<u32>]>::new_slice(experts);
    let mut tiles = Shared::<[u32]>::new_slice(experts);
    let mut starts = Shared::<[u32]>::new_slice(experts);
    for expert in range_stepped(unit, experts, units) {
        counts[expert].store(0u32);
    }
    for at in range_stepped(pairs_at + unit, tiles_at + (tiles_at - pairs_at) / tile, units) {
        order[at] = NONE;
    }
    sync_cube();
    for pair in range_stepped(unit, pairs, units) {
        order[pair] = counts[routes[2 * pair] as usize].fetch_add(1u32);
    }
    sync_storage();
    for expert in range_stepped(unit, experts, units) {
        tiles[expert] = (counts[expert].load() + tile as u32 - 1) / tile as u32;
    }
    sync_cube();
    for expert in range_stepped(unit, experts, units) {
        let mut start = 0u32;
        for before in 0..expert {
            start += tiles[before];
        }
        starts[expert] = start * tile as u32;
        for i in 0..tiles[expert] {
            order[tiles_at + (start + i) as usize] = expert as u32;
        }
    }
    sync_cube();
    for pair in range_stepped(unit, pairs, units) {
        let place = starts[routes[2 * pair] as usize] + order[pair];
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
