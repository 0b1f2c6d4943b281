//! Log-probabilities, worked out on the device so that only the few that are wanted leave it.
//!
//! `block_max` has left the peak and the mass of each run of the model's own logits. Those give the
//! softmax's divisor. The likeliest tokens then come off a tournament: take the run with the highest
//! peak, report that logit, and put the run's next highest in its place.

use cubecl::prelude::*;
use cuca_graph::{Draw, Sampled};

use super::band::max_all;
use super::kernels::{BARRED, DRAW_WORDS, GROUPS, Spec, sum_all};
use crate::ops::common::math::BlockShape;
use crate::ops::common::rows::NONE;

/// A row that wants more of the likeliest tokens is quicker to read whole, and to sort on the host.
const MOST_LISTED: usize = 128;

/// How many of the likeliest tokens the device lists for a draw, if it reports on that one.
pub fn listed(draw: &Draw) -> Option<usize> {
    draw.logprobs.filter(|&count| count <= MOST_LISTED)
}

/// The rows' words, laid out as `block_max` reads a draw's: the temperature 1, how many tokens to
/// list, the given token or [`NONE`], and where the report goes or [`NONE`]. Also all reports' words.
pub fn encode(draws: &[Draw], vocabulary: usize) -> (Vec<u32>, usize) {
    let (mut words, mut reported) = (vec![0; draws.len() * DRAW_WORDS], 0);
    for (row, draw) in words.chunks_exact_mut(DRAW_WORDS).zip(draws) {
        let count = listed(draw).map(|count| count.min(vocabulary));
        row[0] = 1.0f32.to_bits();
        row[1] = count.unwrap_or(0) as u32;
        row[2] = draw.given.unwrap_or(NONE);
        row[3] = count.map_or(NONE, |_| reported as u32);
        reported += count.map_or(0, |count| 2 + 2 * count);
    }
    (words, reported)
}

/// Takes a row's report off the front of `pairs`.
pub fn decode(pairs: &mut &[[u32; 2]], count: usize) -> Sampled {
    let (own, rest) = pairs.split_at(1 + count);
    *pairs = rest;
    let entry = |&[token, bits]: &[u32; 2]| (token, f32::from_bits(bits));
    let chosen = entry(&own[0]);
    if chosen.0 == NONE {
        return Sampled::default();
    }
    let mut logprobs: Vec<_> = own[1..].iter().map(entry).collect();
    if logprobs.iter().all(|listed| listed.0 != chosen.0) {
        logprobs.push(chosen);
    }
    Sampled { token: Some(chosen.0), logprobs }
}

/// One cube a row. A report is pairs of a token and its log-probability: the row's own token, or
/// [`NONE`] if it has none or a logit is not finite, and then the likeliest in order.
#[cube(launch_unchecked)]
pub fn report(
    logits: &[f32],
    wanted: &[u32],
    runs: &[f32],
    sampled: &[u32],
    reports: &mut [u32],
    #[comptime] spec: Spec,
) {
    let (block, groups, run) = comptime![(spec.block, spec.groups(), 4 * spec.run())];
    let (unit, row) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    if wanted[row * DRAW_WORDS + 3] == NONE {
        terminate!();
    }
    let (out, first) = (wanted[row * DRAW_WORDS + 3] as usize, row * comptime![4 * spec.fours()]);
    let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
    let mut places = Shared::<[u32]>::new_slice(comptime![block.teams()]);
    // A unit reads and writes only its own of these.
    let mut peaks = Shared::<[f32]>::new_slice(GROUPS);
    let (mut peak, mut total) = (BARRED.runtime(), 0.0f32.runtime());
    for group in range_stepped(unit, groups, block.units) {
        peaks[group] = runs[2 * (row * GROUPS + group)];
        let broken = runs[2 * (row * GROUPS + group) + 1] < 0.0f32;
        peak = max(peak, select(broken, f32::MAX, peaks[group]));
    }
    peak = max_all::<f32>(peak, &mut parts, block);
    let given = wanted[row * DRAW_WORDS + 2];
    let own = select(given == NONE, sampled[row], given);
    if (peak == f32::MAX) | (own == NONE) {
        reports[out] = NONE;
        terminate!();
    }
    for group in range_stepped(unit, groups, block.units) {
        total += runs[2 * (row * GROUPS + group) + 1] * (peaks[group] - peak).exp();
    }
    let divisor = sum_all(total, &mut parts, block).ln();
    if unit == 0 {
        reports[out] = own;
        reports[out + 1] = u32::reinterpret(logits[first + own as usize] - peak - divisor);
    }

    let (mut previous, mut previous_token) = (f32::MAX.runtime(), 0usize.runtime());
    for place in 0..wanted[row * DRAW_WORDS + 1] as usize {
        let (mut best, mut best_group) = (BARRED.runtime(), 0usize.runtime());
        for group in range_stepped(unit, groups, block.units) {
            best_group = select(peaks[group] > best, group, best_group);
            best = max(best, peaks[group]);
        }
        let logit = max_all::<f32>(best, &mut parts, block);
        let group = lowest(best == logit, best_group, &mut places, block);
        let (start, end) = (group * run + unit, min((group + 1) * run, spec.vocabulary));
        // Tokens that tie come in the order of their ids.
        let after = select(logit == previous, previous_token + 1, 0usize);
        let mut tied = end;
        for token in range_stepped(start, end, block.units) {
            let unlisted = (logits[first + token] == logit) & (token >= after);
            tied = select(unlisted, min(tied, token), tied);
        }
        let winner = lowest(tied < end, tied, &mut places, block);
        let mut next = BARRED.runtime();
        for token in range_stepped(start, end, block.units) {
            let other = logits[first + token];
            let behind = (other < logit) | ((other == logit) & (token > winner));
            next = select(behind, max(next, other), next);
        }
        next = max_all::<f32>(next, &mut parts, block);
        if unit == group % block.units {
            peaks[group] = next;
            reports[out + 2 + 2 * place] = winner as u32;
            reports[out + 3 + 2 * place] = u32::reinterpret(logit - peak - divisor);
        }
        previous = logit;
        previous_token = winner;
    }
}

/// The lowest `index` among the units that are `candidate`s, of which there is at least one.
#[cube]
fn lowest(
    candidate: bool,
    index: usize,
    places: &mut [u32],
    #[comptime] block: BlockShape,
) -> usize {
    (NONE - max_all::<u32>(select(candidate, NONE - index as u32, 0u32), places, block)) as usize
}
