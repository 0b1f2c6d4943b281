//! What one cube works out about an interval of a row's logits, in a few passes over the row.
//!
//! Nothing is sorted or gathered. Sums of floats have a fixed order, and those that need atomics are
//! of integers, so a draw repeats.

use cubecl::prelude::*;
use cuca_graph::{COLDEST, FARTHEST};

use super::kernels::{BARRED, Draw, Spec, four_logits, score, sum_all};
use crate::ops::common::Floats;
use crate::ops::common::math::{BlockShape, cube_max};
use crate::ops::common::rows::NONE;

/// A histogram: a bin for each value of an 11-bit digit, then the sums of each 32 of those.
const DIGITS: usize = 2048;
const SUMS: usize = DIGITS / 32;
pub const BINS: usize = DIGITS + SUMS;
/// All of a band's mass as an integer, with room for rounding: 2^31.
pub const WHOLE: f32 = 2_147_483_648.0;
pub const ANY_RADIUS: f32 = f32::MAX;

/// The logits from `floor` to `ceiling` that are within `radius` of `centre`. A radius is not turned
/// into a floor, since rounding could then lose the logit that set it.
#[derive(CubeType)]
pub struct Band {
    pub floor: f32,
    pub ceiling: f32,
    pub centre: f32,
    pub radius: f32,
}

#[cube]
fn holds(band: &Band, logit: f32) -> bool {
    (logit >= band.floor) & (logit <= band.ceiling) & ((logit - band.centre).abs() <= band.radius)
}

/// The logarithm of a token's mass, relative to that of the draw's peak.
#[cube]
fn log_mass(logit: f32, draw: &Draw) -> f32 {
    max((logit - draw.peak) * (1.0f32 / max(draw.temperature, COLDEST)), -1e4f32)
}

/// The maximum over the cube, where `parts` may still be in use by the last reduction.
#[cube]
pub fn max_all<T: Numeric>(x: T, parts: &mut [T], #[comptime] block: BlockShape) -> T {
    sync_cube();
    cube_max::<T>(x, parts, block)
}

/// Of the logits in a band.
#[derive(CubeType)]
pub struct Survey {
    pub lowest: f32,
    pub highest: f32,
    pub count: f32,
    /// Their standard deviation.
    pub deviation: f32,
    /// Their mass, and the mean of its logarithm by mass.
    pub total: f32,
    pub expected: f32,
}

#[cube]
pub fn survey(
    logits: &[Floats],
    band: &Band,
    draw: &Draw,
    parts: &mut [f32],
    #[comptime] spec: Spec,
) -> Survey {
    let (mut negated, mut highest) = (BARRED.runtime(), BARRED.runtime());
    let (mut count, mut sum, mut squares) = (0.0f32.runtime(), 0.0f32.runtime(), 0.0f32.runtime());
    let (mut total, mut moment) = (0.0f32.runtime(), 0.0f32.runtime());
    for four in range_stepped(UNIT_POS as usize, comptime![spec.fours()], spec.block.units) {
        let values = four_logits(logits, four, spec);
        #[unroll]
        for i in 0..4usize {
            let logit = values.extract(i);
            if holds(band, logit) {
                let (below, scaled) = (min(draw.peak - logit, FARTHEST), log_mass(logit, draw));
                let mass = scaled.exp();
                negated = max(negated, -logit);
                highest = max(highest, logit);
                count += 1.0f32;
                sum += below;
                squares += below * below;
                total += mass;
                moment += mass * scaled;
            }
        }
    }
    let lowest = -max_all::<f32>(negated, parts, spec.block);
    highest = max_all::<f32>(highest, parts, spec.block);
    count = sum_all(count, parts, spec.block);
    let mean = sum_all(sum, parts, spec.block) / count;
    let deviation = max(sum_all(squares, parts, spec.block) / count - mean * mean, 0.0f32).sqrt();
    total = max(sum_all(total, parts, spec.block), 1e-35f32);
    let expected = sum_all(moment, parts, spec.block) / total;
    Survey { lowest, highest, count, deviation, total, expected }
}

/// The least radius within which the band's logits weigh `wanted`, or [`ANY_RADIUS`] if all of them
/// weigh less. Each weighs its mass times `scale`, or 1 if that is 0.
///
/// It is a radix select: distances order as their bits do, and each of three passes finds the next
/// digit of the answer in a histogram of the distances that share the digits so far.
#[cube]
pub fn reach(
    logits: &[Floats],
    band: &Band,
    wanted: u32,
    scale: f32,
    draw: &Draw,
    bins: &[Atomic<u32>],
    #[comptime] spec: Spec,
) -> f32 {
    let (unit, units) = (UNIT_POS as usize, comptime![spec.block.units]);
    let (mut found, mut left) = (0u32.runtime(), max(wanted, 1u32));
    for pass in 0..3u32 {
        let shift = 20u32 - 10u32 * pass;
        sync_cube();
        for bin in range_stepped(unit, DIGITS, units) {
            bins[bin].store(0u32);
        }
        sync_cube();
        for four in range_stepped(unit, comptime![spec.fours()], units) {
            let values = four_logits(logits, four, spec);
            #[unroll]
            for i in 0..4usize {
                let logit = values.extract(i);
                let bits = u32::reinterpret(logit - band.centre) & 0x7fff_ffffu32;
                let digit = ((max(bits, found) - found) >> shift) as usize;
                if holds(band, logit) & (bits >= found) & (digit < DIGITS) {
                    let mass = u32::cast_from(log_mass(logit, draw).exp() * scale + 0.5f32);
                    let weight = select(scale == 0.0f32, 1u32, mass);
                    if weight > 0 {
                        bins[digit].fetch_add(weight);
                    }
                }
            }
        }
        sync_cube();
        for group in range_stepped(unit, SUMS, units) {
            let mut sum = 0u32;
            for i in 0..32usize {
                // Neighbouring units start in different banks.
                sum += bins[32 * group + (i + group) % 32].load();
            }
            bins[DIGITS + group].store(sum);
        }
        sync_cube();
        let group = first_to_reach(bins, DIGITS.runtime(), left, SUMS);
        let digit = first_to_reach(bins, 32 * group.index, group.left, 32usize);
        left = digit.left;
        found += ((32 * group.index + digit.index) as u32) << shift;
    }
    f32::reinterpret(min(found, comptime![ANY_RADIUS.to_bits()]))
}

#[derive(CubeType)]
struct Reached {
    index: usize,
    /// What the bins before it leave of the weight that is wanted.
    left: u32,
}

/// Which of `count` bins from `first` on brings their running sum to `wanted`; or else the last.
#[cube]
fn first_to_reach(
    bins: &[Atomic<u32>],
    first: usize,
    wanted: u32,
    #[comptime] count: usize,
) -> Reached {
    let (mut index, mut sum, mut before) = (0usize.runtime(), 0u32.runtime(), 0u32.runtime());
    for i in 0..comptime![count - 1] {
        sum += bins[first + i].load();
        index += usize::cast_from(sum < wanted);
        before = select(sum < wanted, sum, before);
    }
    Reached { index, left: wanted - before }
}

#[derive(CubeType)]
pub struct Best {
    pub score: f32,
    pub token: u32,
}

/// The best score among this unit's share of a band, with the lowest token that has it.
#[cube]
pub fn best_within(logits: &[Floats], band: &Band, draw: &Draw, #[comptime] spec: Spec) -> Best {
    let (mut best, mut token) = (BARRED.runtime(), NONE.runtime());
    for four in range_stepped(UNIT_POS as usize, comptime![spec.fours()], spec.block.units) {
        let values = four_logits(logits, four, spec);
        #[unroll]
        for i in 0..4usize {
            if holds(band, values.extract(i)) {
                let own = score(values.extract(i), (4 * four + i) as u32, draw);
                if own > best {
                    best = own;
                    token = (4 * four + i) as u32;
                }
            }
        }
    }
    Best { score: best, token }
}
