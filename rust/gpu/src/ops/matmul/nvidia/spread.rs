//! Spreads a launch of `mma_small_batch` over the cores.
//!
//! Such a product lasts a few microseconds, so a second, partial wave of cubes would nearly double it. Each
//! core gets one cube with an equal share of the rows, and its planes are dealt out among those. Only where
//! a share has more rows than a cube can take, or for experts, are there many small cubes.

use serde::Deserialize;

use super::mma_small_batch::{Spec, TOKENS};
use super::ring::Ring;
use crate::device::hardware::Hardware;
use crate::weights::Piece;

/// A step of F32 takes more registers than a cube of more planes has.
const F32_PLANES: usize = 8;
/// The most words of a chunk with which a plane has registers for two pairs of tiles.
const PAIRED_WORDS: usize = 9;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizes {
    /// Planes that a core has registers for, where each has 16 rows by 8 tokens, and where more.
    core_planes: [usize; 2],
    /// KiB of shared memory for all their rings.
    ring_kib: usize,
    /// Planes of a small cube, and the fewest turns that each should have.
    small_planes: usize,
    small_turns: usize,
    /// Cycles of a quarter of a core for a step of 16 rows, with 8 tokens and with 16; what a load of
    /// the input adds for each 8; and the least that a plane's step lasts.
    step: [usize; 2],
    input: usize,
    latency: usize,
    /// Cycles for a cube's first input to come and its sums to leave, with 8 tokens and with 16.
    ends: [usize; 2],
}

impl Sizes {
    /// Its teams, and the planes of each. The sooner a cube ends, the less the last wave leaves idle.
    fn small_cube(&self, steps: usize) -> (usize, usize) {
        let planes = 1 << (steps / self.small_turns).clamp(1, self.small_planes).ilog2();
        (self.small_planes / planes, planes)
    }
}

/// Pieces that share a launch.
pub struct Run<'a> {
    pub pieces: &'a [Piece],
    pub chunks: usize,
    /// Of a cube.
    pub tokens: usize,
    /// Tiles of tokens, or nothing for experts.
    pub across: Option<usize>,
}

impl Run<'_> {
    /// With teams of so many pairs of tiles, and the cycles that it takes.
    fn with_pairs(&self, hardware: &Hardware, pairs: usize) -> Option<(Spec, usize)> {
        let (sizes, steps) = (hardware.tiles.mma_small_batch, self.chunks.div_ceil(4));
        let layouts = || self.pieces.iter().map(|piece| piece.layout);
        let passes = layouts().map(|layout| layout.passes()).max()?;
        let light = layouts().all(|layout| layout.loaded_words() <= PAIRED_WORDS);
        let lean = light && pairs == 1 && self.tokens == TOKENS;
        let most = if passes > 1 { F32_PLANES } else { sizes.core_planes[usize::from(!lean)] };
        let ring = (sizes.ring_kib << 10) / most;
        let slot = |layout| Ring::within(ring, 1..=1, 2 * pairs, layout, self.chunks).bytes();
        if pairs > 1 && !(light && layouts().all(|layout| slot(layout) > 0)) {
            return None;
        }
        let cubes = |teams: usize| {
            let each = self.pieces.iter().map(|piece| piece.tiles.div_ceil(2 * pairs * teams));
            self.across.unwrap_or(1) * each.sum::<usize>()
        };
        let eights = self.tokens / TOKENS;
        let step = passes * (pairs * sizes.step[eights - 1] + eights * sizes.input);
        let spec =
            |teams, planes| Spec { tokens: self.tokens, teams, planes, pairs, ring, gate: None };
        let alone =
            (1..=most).find(|&teams| self.across.is_some() && cubes(teams) <= hardware.cores);
        let Some(teams) = alone else {
            let (teams, planes) = sizes.small_cube(steps);
            let life = steps.div_ceil(planes) * (most / 4 * step);
            let cycles = cubes(1) * steps * step / (4 * hardware.cores);
            // With so many cubes, a second slot only scatters the memory's reads.
            let spec = Spec { ring: layouts().map(slot).max()?, ..spec(teams, planes) };
            return Some((spec, cycles + self.across.map_or(0, |_| life / 2)));
        };
        let turns = steps.div_ceil(most / teams);
        let planes = steps.div_ceil(turns);
        let turn = ((teams * planes).div_ceil(4) * step).max(sizes.latency);
        Some((spec(teams, planes), turns * turn))
    }

    /// The quickest way, and its cycles if the memory kept up.
    pub fn spread(&self, hardware: &Hardware) -> (Spec, usize) {
        let ways = [2, 1].into_iter().filter_map(|pairs| self.with_pairs(hardware, pairs));
        let (spec, cycles) =
            ways.min_by_key(|(_, cycles)| *cycles).expect("one pair suits any piece");
        (spec, cycles + hardware.tiles.mma_small_batch.ends[self.tokens / TOKENS - 1])
    }
}

/// F32 needs a kernel of other sizes, and so a launch of its own.
pub fn runs(pieces: &[Piece]) -> impl Iterator<Item = &[Piece]> {
    pieces.chunk_by(|one, next| one.layout.passes() == next.layout.passes())
}
