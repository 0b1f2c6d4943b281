//! Draws tokens as `cuca_graph::sampling` defines it.
//!
//! [`block_max`] finds the peak of each of up to [`GROUPS`] runs of logits. The k-th highest peak is
//! a bound that at least k logits reach, so [`choose`] looks only into those k runs. Where the few
//! logits above the bound do not settle the draw, it searches all of them instead ([`reach`]).

use cubecl::prelude::*;

use super::band::{ANY_RADIUS, BINS, Band, WHOLE, best_within, reach, survey};
use crate::ops::common::Floats;
use crate::ops::common::math::{
    BlockShape, cube_max, cube_sum, from_ordinal, ordinal, team_max, team_sum,
};
use crate::ops::common::rows::NONE;

pub const GROUPS: usize = 512;
/// The most runs that the quick way looks into, and the most logits that it keeps.
const RUNS: usize = 256;
const CANDIDATES: usize = 1024;
/// Words in a row's draw: temperature, top_k, top_p, ln(min_p), the key's two, where its mask
/// starts and where its chain does (each or [`NONE`]), its token's place in `sampled`, and where its
/// earlier keys start (or [`NONE`]).
pub const DRAW_WORDS: usize = 10;
/// A token that is not allowed.
pub const BARRED: f32 = f32::MIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub block: BlockShape,
    pub vocabulary: usize,
}

impl Spec {
    /// Fours in a row, and in a run.
    pub fn fours(&self) -> usize {
        self.vocabulary.div_ceil(4)
    }

    pub fn run(&self) -> usize {
        self.fours().div_ceil(GROUPS).next_multiple_of(self.block.lanes)
    }

    pub fn groups(&self) -> usize {
        self.fours().div_ceil(self.run())
    }
}

#[cube]
fn is_finite(x: f32) -> bool {
    (u32::reinterpret(x) & 0x7fff_ffffu32) < 0x7f80_0000u32
}

/// Copies the logits, barring what a row's mask does not allow. The grid is [tokens, rows].
#[cube(launch_unchecked)]
pub fn mask(logits: &[f32], draws: &[u32], adjusted: &mut [f32], vocabulary: usize) {
    let (token, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if token < vocabulary {
        let (at, start) = (row * ((vocabulary + 3) / 4 * 4) + token, draws[row * DRAW_WORDS + 6]);
        let mut logit = logits[at];
        if (start != NONE) & is_finite(logit) {
            if (draws[start as usize + token / 32] >> (token % 32) as u32) & 1u32 == 0 {
                logit = BARRED;
            }
        }
        adjusted[at] = logit;
    }
}

/// `count` adjustments of three words from `first` on: the logit's index, the penalty, the bias.
#[cube(launch_unchecked)]
pub fn adjust(draws: &[u32], adjusted: &mut [f32], first: usize, count: usize) {
    if ABSOLUTE_POS < count {
        let entry = first + 3 * ABSOLUTE_POS;
        let (at, penalty) = (draws[entry] as usize, f32::reinterpret(draws[entry + 1]));
        let logit = adjusted[at];
        if is_finite(logit) & (logit > BARRED) {
            let changed = select(logit > 0.0f32, logit / penalty, logit * penalty)
                + f32::reinterpret(draws[entry + 2]);
            adjusted[at] = min(max(changed, BARRED), f32::MAX);
        }
    }
}

/// Logits `4 * four..` of a row; [`BARRED`] past its end.
#[cube]
pub fn four_logits(logits: &[Floats], four: usize, #[comptime] spec: Spec) -> Floats {
    let mut values = logits
        [CUBE_POS_Y as usize * comptime![spec.fours()] + min(four, comptime![spec.fours() - 1])];
    #[unroll]
    for i in 0..4usize {
        values.insert(i, select(4 * four + i < spec.vocabulary, values.extract(i), BARRED));
    }
    values
}

/// A token's mass, relative to the peak's.
#[cube]
fn mass(logit: f32, peak: f32, temperature: f32) -> f32 {
    ((logit - peak) / temperature).exp()
}

/// A team for each run: writes its peak and its mass, or -1 for the mass if a logit is not finite.
#[cube(launch_unchecked)]
pub fn block_max(logits: &[Floats], draws: &[u32], runs: &mut [f32], #[comptime] spec: Spec) {
    let (lanes, row) = (comptime![spec.block.lanes], CUBE_POS_Y as usize);
    let (group, each) = (ABSOLUTE_POS_X as usize / lanes, comptime![spec.run() / lanes]);
    if group >= comptime![spec.groups()] {
        terminate!();
    }
    let temperature = max(f32::reinterpret(draws[row * DRAW_WORDS]), 1e-30f32);
    let mut values = Array::<Floats>::new(each);
    let (mut peak, mut broken, mut total) = (BARRED.runtime(), 0u32.runtime(), 0.0f32.runtime());
    #[unroll]
    for i in 0..each {
        values[i] = four_logits(
            logits,
            group * comptime![spec.run()] + comptime![i * lanes] + UNIT_POS as usize % lanes,
            spec,
        );
        #[unroll]
        for j in 0..4usize {
            peak = max(peak, values[i].extract(j));
            broken |= u32::cast_from(!is_finite(values[i].extract(j)));
        }
    }
    peak = team_max::<f32>(peak, lanes);
    broken = team_max::<u32>(broken, lanes);
    #[unroll]
    for i in 0..comptime![4 * each] {
        total += mass(values[comptime![i / 4]].extract(comptime![i % 4]), peak, temperature);
    }
    total = team_sum(total, lanes);
    if UNIT_POS as usize % lanes == 0 {
        runs[2 * (row * GROUPS + group)] = peak;
        runs[2 * (row * GROUPS + group) + 1] = select(broken == 0, total, -1.0f32);
    }
}

#[cube]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16u32)) * 0x7feb_352du32;
    let x = (x ^ (x >> 15u32)) * 0x846c_a68bu32;
    x ^ (x >> 16u32)
}

#[derive(CubeType)]
pub struct Draw {
    pub temperature: f32,
    pub peak: f32,
    pub key: u32,
    pub other_key: u32,
}

/// The logit over the temperature plus Gumbel noise, or for a greedy draw the logit.
#[cube]
pub fn score(logit: f32, token: u32, draw: &Draw) -> f32 {
    let bits = mix(mix(token ^ draw.key) ^ draw.other_key);
    let uniform = (f32::cast_from(bits >> 9u32) + 0.5f32) * comptime![1.0f32 / (1 << 23) as f32];
    // A driver's logarithm has too few digits just below 1.
    let gap = 1.0f32 - uniform;
    let wait = select(
        gap < 0.01f32,
        gap * (1.0f32 + gap * (0.5f32 + gap * 0.333_333_34f32)),
        -uniform.ln(),
    );
    select(draw.temperature == 0.0f32, logit, (logit - draw.peak) / draw.temperature - wait.ln())
}

/// The sum over the cube, where `parts` may still be in use by the last one.
#[cube]
pub fn sum_all(x: f32, parts: &mut [f32], #[comptime] block: BlockShape) -> f32 {
    sync_cube();
    cube_sum(x, parts, block)
}

/// How many of the first `count` entries come before this one: by value, then by lowest id.
#[cube]
fn rank(values: &[f32], ids: &[u32], count: usize, value: f32, id: u32) -> usize {
    let mut before = 0usize;
    for i in 0..count {
        before += usize::cast_from((values[i] > value) | ((values[i] == value) & (ids[i] < id)));
    }
    before
}

/// Where a row's key is among `draws`. Its earlier keys come after two words: the place in `sampled`
/// that says how far the row has moved back, and their number.
#[cube]
pub fn key_at(draws: &[u32], sampled: &[u32], row: usize) -> usize {
    let (mut at, earlier) = (row * DRAW_WORDS + 4, draws[row * DRAW_WORDS + 9]);
    if earlier != NONE {
        let start = earlier as usize;
        let back = min(sampled[draws[start] as usize], draws[start + 1]) as usize;
        at = select(back == 0, at, start + 2 * back);
    }
    at
}

/// One cube a row: writes its token, or [`NONE`].
#[cube(launch_unchecked)]
pub fn choose(
    logits: &[Floats],
    draws: &[u32],
    runs: &[f32],
    sampled: &mut [u32],
    #[comptime] spec: Spec,
) {
    let (block, groups) = comptime![(spec.block, spec.groups())];
    let (unit, row) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let temperature = f32::reinterpret(draws[row * DRAW_WORDS]);
    let (own, key_at) = (draws[row * DRAW_WORDS + 8] as usize, key_at(draws, &*sampled, row));
    let top_k = select(temperature == 0.0f32, 1usize, draws[row * DRAW_WORDS + 1] as usize);
    let top_p =
        select(temperature == 0.0f32, 1.0f32, f32::reinterpret(draws[row * DRAW_WORDS + 2]));
    let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
    let mut peaks = Shared::<[f32]>::new_aligned_slice(GROUPS, 16usize);
    let mut best_runs = Shared::<[u32]>::new_slice(GROUPS);
    let found = Shared::<[Atomic<u32>]>::new_slice(1usize);
    let (mut peak, mut total) = (BARRED.runtime(), 0.0f32.runtime());
    for group in range_stepped(unit, groups, block.units) {
        peaks[group] = runs[2 * (row * GROUPS + group)];
        peak = max(
            peak,
            select(runs[2 * (row * GROUPS + group) + 1] < 0.0f32, f32::MAX, peaks[group]),
        );
    }
    if unit == 0 {
        found[0usize].store(0u32);
    }
    sync_cube();
    peak = cube_max::<f32>(peak, &mut parts, block);
    if (peak == f32::MAX) | (peak == BARRED) {
        sampled[own] = NONE;
        terminate!();
    }
    let draw = Draw { temperature, peak, key: draws[key_at], other_key: draws[key_at + 1] };
    for group in range_stepped(unit, groups, block.units) {
        let (own, mut before) = (peaks[group], 0usize.runtime());
        for eight in 0..comptime![groups.div_ceil(8)] {
            #[unroll]
            for i in 0..8usize {
                let other = 8 * eight + i;
                let ahead = (peaks[other] > own) | ((peaks[other] == own) & (other < group));
                before += usize::cast_from(ahead & (other < groups));
            }
        }
        best_runs[before] = group as u32;
        total += runs[2 * (row * GROUPS + group) + 1] * mass(own, peak, max(temperature, 1e-30f32));
    }
    total = sum_all(total, &mut parts, block);
    sync_cube();

    // Gather what reaches the bound. A run whose peak ties with it is looked into as well.
    let limited = (top_k > 0) & (top_k <= RUNS);
    let wanted = select(limited, top_k, RUNS);
    let least = from_ordinal(ordinal(BARRED) + 1);
    let (mut bound, mut looked) = (least, min(wanted, groups));
    if wanted <= groups {
        bound = max(least, peaks[best_runs[wanted - 1] as usize]);
    }
    while (looked < groups)
        & (peaks[best_runs[min(looked, comptime![groups - 1])] as usize] >= bound)
    {
        looked += 1;
    }
    let mut values = Shared::<[f32]>::new_slice(CANDIDATES);
    let mut tokens = Shared::<[u32]>::new_slice(CANDIDATES);
    let run = comptime![spec.run()];
    for first in range_stepped(unit, looked * run, comptime![4 * block.units]) {
        let (mut loaded, mut fours) = (Array::<Floats>::new(4usize), Array::<usize>::new(4usize));
        #[unroll]
        for i in 0..4usize {
            let at = first + comptime![i * block.units];
            let four = best_runs[min(at / run, looked - 1)] as usize * run + at % run;
            fours[i] = select(at < looked * run, four, comptime![spec.fours()]);
            loaded[i] = four_logits(logits, fours[i], spec);
        }
        #[unroll]
        for i in 0..16usize {
            let logit = loaded[comptime![i / 4]].extract(comptime![i % 4]);
            if logit >= bound {
                let slot = min(found[0usize].fetch_add(1u32) as usize, comptime![CANDIDATES - 1]);
                values[slot] = logit;
                tokens[slot] = (4 * fours[comptime![i / 4]] + comptime![i % 4]) as u32;
            }
        }
    }
    sync_cube();
    let fits = found[0usize].load() as usize <= CANDIDATES;
    let count = select(fits, found[0usize].load() as usize, 0usize);
    let mut sorted = Shared::<[f32]>::new_slice(CANDIDATES);
    let mut masses = Shared::<[f32]>::new_slice(CANDIDATES);
    for i in range_stepped(unit, count, block.units) {
        let place = rank(&values, &tokens, count, values[i], tokens[i]);
        sorted[place] = values[i];
        masses[place] = mass(values[i], peak, max(temperature, 1e-30f32));
    }
    sync_cube();

    // The floors, from the sorted candidates; `settled` says whether they hold all that is kept.
    let by_min_p = max(least, peak + f32::reinterpret(draws[row * DRAW_WORDS + 3]) * temperature);
    let (mut floor, mut kept) = (least, 0.0f32.runtime());
    if limited & (top_k <= count) {
        floor = sorted[top_k - 1];
    }
    for i in range_stepped(unit, count, block.units) {
        kept += select(sorted[i] >= floor, masses[i], 0.0f32);
    }
    kept = sum_all(kept, &mut parts, block);
    let goal = top_p * select(limited, kept, total);
    let settled = fits
        & (limited
            | ((top_k == 0)
                & ((bound == least) | (by_min_p >= bound) | ((top_p < 1.0f32) & (kept >= goal)))));
    let (mut best, mut token) = (BARRED.runtime(), NONE.runtime());
    if settled {
        for i in range_stepped(unit, count, block.units) {
            let (logit, mut above) = (values[i], 0.0f32.runtime());
            if top_p < 1.0f32 {
                for j in 0..count {
                    above += select(sorted[j] > logit, masses[j], 0.0f32);
                }
            }
            let own = score(logit, tokens[i], &draw);
            let allowed = (logit >= max(floor, by_min_p)) & ((above < goal) | (logit == peak));
            if allowed & ((own > best) | ((own == best) & (tokens[i] < token))) {
                best = own;
                token = tokens[i];
            }
        }
    } else {
        let bins = Shared::<[Atomic<u32>]>::new_slice(BINS);
        let (mut radius, mut left) = (ANY_RADIUS.runtime(), total);
        if top_k > 0 {
            let all = Band { floor: least, ceiling: peak, centre: peak, radius };
            radius = reach(logits, &all, top_k as u32, 0.0f32, &draw, &bins, spec);
        }
        if top_p < 1.0f32 {
            let band = Band { floor: least, ceiling: peak, centre: peak, radius };
            if top_k > 0 {
                left = survey(logits, &band, &draw, &mut parts, spec).total;
            }
            let share = u32::cast_from(top_p * WHOLE);
            radius = min(radius, reach(logits, &band, share, WHOLE / left, &draw, &bins, spec));
        }
        let band = Band { floor: by_min_p, ceiling: peak, centre: peak, radius };
        let own = best_within(logits, &band, &draw, spec);
        best = own.score;
        token = own.token;
    }
    sync_cube();
    let winning = cube_max::<f32>(best, &mut parts, block);
    let lowest =
        NONE - cube_max::<u32>(select(best == winning, NONE - token, 0u32), &mut best_runs, block);
    if unit == 0 {
        sampled[own] = lowest;
    }
}
