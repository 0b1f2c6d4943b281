//! Draws through a chain of filters, as `cuca_graph::Filter` defines them: one cube a row.
//!
//! What is kept is always a [`Band`]. A filter surveys it in one pass over the row, and those that
//! keep a count or a share take three more. Rows that have no chain cost nothing.

use cubecl::prelude::*;
use cuca_graph::{COLDEST, Filter};

use super::band::{ANY_RADIUS, BINS, Band, WHOLE, best_within, max_all, reach, survey};
use super::kernels::{BARRED, DRAW_WORDS, Draw, Spec, key_at};
use crate::ops::common::Floats;
use crate::ops::common::math::{from_ordinal, ordinal};
use crate::ops::common::rows::NONE;

/// A link's first word. Its three others are the filter's settings.
const TEMPERATURE: u32 = 0;
const TOP_N_SIGMA: u32 = 1;
const MIN_P: u32 = 2;
/// XTC takes two links. The first keeps the likely tokens, and the second, which so learns the
/// least likely of those, keeps all up to that one.
const LIKELY: u32 = 3;
const UNLIKELY: u32 = 4;
/// These three search for a radius.
const TOP_K: u32 = 5;
const TOP_P: u32 = 6;
const TYPICAL_P: u32 = 7;

/// The number of links, and then each link's four words.
pub fn encode(chain: &[Filter], words: &mut Vec<u32>) {
    let link = |kind: u32, setting: f32| [kind, setting.to_bits(), 0, 0];
    let heat = |settings: [f32; 3]| {
        let [low, high, exponent] = settings.map(f32::to_bits);
        [TEMPERATURE, low, high, exponent]
    };
    let mut links = vec![];
    for &filter in chain {
        links.push(match filter {
            Filter::Temperature(factor) => heat([factor, factor, 1.0]),
            Filter::Dynatemp { low, high, exponent } => heat([low, high, exponent]),
            Filter::TopNSigma(deviations) => link(TOP_N_SIGMA, deviations),
            Filter::MinP(least) => link(MIN_P, least.ln()),
            Filter::Xtc { threshold, .. } => link(LIKELY, threshold.max(1e-30).ln()),
            Filter::TopK(count) => [TOP_K, count, 0, 0],
            Filter::TopP(share) => [TOP_P, (share * WHOLE) as u32, 0, 0],
            Filter::TypicalP(share) => [TYPICAL_P, (share * WHOLE) as u32, 0, 0],
        });
        links.extend(matches!(filter, Filter::Xtc { .. }).then_some([UNLIKELY, 0, 0, 0]));
    }
    words.push(links.len() as u32);
    words.extend(links.as_flattened());
}

/// Replaces the token of each row that has a chain. `choose` has left the likeliest one there, or
/// [`NONE`] if nothing can be drawn.
#[cube(launch_unchecked)]
pub fn follow_chain(logits: &[Floats], draws: &[u32], sampled: &mut [u32], #[comptime] spec: Spec) {
    let (block, row) = (comptime![spec.block], CUBE_POS_Y as usize);
    let (place, key_at) = (draws[row * DRAW_WORDS + 8] as usize, key_at(draws, &*sampled, row));
    let (start, likeliest) = (draws[row * DRAW_WORDS + 7], sampled[place]);
    if (start == NONE) | (likeliest == NONE) {
        terminate!();
    }
    let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
    let mut tokens = Shared::<[u32]>::new_slice(comptime![block.teams()]);
    let bins = Shared::<[Atomic<u32>]>::new_slice(BINS);
    let (key, other_key) = (draws[key_at], draws[key_at + 1]);
    let four = logits[row * comptime![spec.fours()] + likeliest as usize / 4];
    let mut ceiling = BARRED.runtime();
    #[unroll]
    for i in 0..4usize {
        ceiling = select(likeliest as usize % 4 == i, four.extract(i), ceiling);
    }
    let mut floor = from_ordinal(ordinal(BARRED) + 1);
    let mut earlier_floor = BARRED.runtime();
    let (mut centre, mut radius) = (0.0f32.runtime(), ANY_RADIUS.runtime());
    let mut temperature = 1.0f32.runtime();
    for link in 0..draws[start as usize] as usize {
        let at = start as usize + 1 + 4 * link;
        let (kind, setting) = (draws[at], f32::reinterpret(draws[at + 1]));
        // Masses are relative to the ceiling as it was, which may be above the highest logit.
        let peak = ceiling;
        let draw = Draw { temperature, peak, key, other_key };
        let band = Band { floor, ceiling, centre, radius };
        let kept = survey(logits, &band, &draw, &mut parts, spec);
        floor = kept.lowest;
        ceiling = kept.highest;
        centre = kept.highest;
        radius = ANY_RADIUS.runtime();
        if kind == TEMPERATURE {
            let entropy = kept.total.ln() - kept.expected;
            let share = min(max(entropy / max(kept.count, 2.0f32).ln(), 1e-30f32), 1.0f32);
            let power = (share.ln() * f32::reinterpret(draws[at + 3])).exp();
            temperature *= setting + (f32::reinterpret(draws[at + 2]) - setting) * power;
        } else if kind == TOP_N_SIGMA {
            floor = max(floor, ceiling - setting * kept.deviation);
        } else if kind == MIN_P {
            floor = max(floor, ceiling + setting * temperature);
        } else if kind == LIKELY {
            earlier_floor = kept.lowest;
            floor = max(floor, min(peak + (setting + kept.total.ln()) * temperature, ceiling));
        } else if kind == UNLIKELY {
            floor = earlier_floor;
            ceiling = kept.lowest;
        } else {
            if kind == TYPICAL_P {
                centre = peak + kept.expected * temperature;
            }
            let all = Band { floor, ceiling, centre, radius };
            let scale = select(kind == TOP_K, 0.0f32, WHOLE / max(kept.total, 1e-25f32));
            radius = reach(logits, &all, draws[at + 1], scale, &draw, &bins, spec);
        }
    }
    temperature = select(temperature < COLDEST, 0.0f32, temperature);
    let draw = Draw { temperature, peak: ceiling, key, other_key };
    let own = best_within(logits, &Band { floor, ceiling, centre, radius }, &draw, spec);
    let winning = max_all::<f32>(own.score, &mut parts, block);
    let rank = select(own.score == winning, NONE - own.token, 0u32);
    let lowest = NONE - max_all::<u32>(rank, &mut tokens, block);
    if UNIT_POS == 0 {
        sampled[place] = lowest;
    }
}
