//! A product of quantized weights and many tokens, in 8-bit integers.
//!
//! A GeForce's matrix units multiply bytes four times as fast as halves with f32 sums, and plain lanes
//! multiply four bytes in the time of one float. The weights' codes are used as they are; the tokens are
//! rounded as for `dp4a_small_batch`, with a scale for each chunk.
//!
//! A cube makes a tile of 32 to 128 tokens by 64 to 256 rows (`tiles.json`), in steps of 4 chunks. A step
//! loads into registers while the one before is multiplied from shared memory. Each 32 units take 32 rows
//! and all the tokens. Unit `4g + c` of them holds the sums of rows `g + 8i`, and of tokens `2c` and
//! `2c + 1` of every 8. That is how `mma` gives them, and dot products on lanes keep to the same.

use cubecl::prelude::*;

use super::batch::{Batch, expert_of, own_steps};
use super::dp4a_small_batch::rounded_at;
use super::matvec::stream::base;
use super::nvidia::epilogue::{share_tokens, write_out};
use super::rounded::{self, groups, has_shifts};
use crate::cubecl_ext::dots::dp4a;
use crate::ops::common::math::Join;
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::{
    in_register, load_float, load_matrices, mma_bytes, mma_floats, shared_address, zeroed,
};
use crate::ops::common::rows::Sink;
use crate::ops::common::{Floats, Quad};
use crate::weights::layout::{Layout, TILE};
use crate::weights::reader::{self, Matrix};

/// Tokens in a tile of the rounded input, whatever a cube takes.
pub const ROUNDED_TOKENS: usize = 32;
/// A step of a token or a row in shared memory: words of codes, and quads of measures. The spare ones
/// spread rows over the banks.
const CODE_PITCH: usize = 36;
const MEASURE_PITCH: usize = 5;
/// An integer sum that starts from the bits of this float, 1.5 * 2^23, is that float plus the sum.
const ORIGIN: f32 = 12_582_912.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// A power of two: 32 or more, and at least `8 * planes`.
    pub tokens: usize,
    /// Runs of 32 units.
    pub planes: usize,
    /// On the matrix instructions of Ampere and later cards, and not on lanes.
    pub mma: bool,
    pub gate: Option<Join>,
}

impl Spec {
    /// And as many rows.
    pub fn units(&self) -> usize {
        32 * self.planes
    }

    /// The cube's tokens, then its rows.
    fn lines(&self) -> usize {
        self.tokens + self.units()
    }

    /// Quads of a step's input for each unit: two thirds are codes, and the rest measures.
    fn input_quads(&self) -> usize {
        12 * self.tokens / self.units()
    }

    fn code_quads(&self) -> usize {
        self.input_quads() / 3 * 2
    }

    /// Of the tokens that the units' quad `i` comes from.
    fn first_token(&self, i: usize) -> usize {
        i.checked_sub(self.code_quads()).map_or(i, |round| 2 * round) * self.units() / 8
    }

    pub fn shared_bytes(&self) -> usize {
        (4 * CODE_PITCH + 16 * MEASURE_PITCH) * self.lines() + 8 * self.tokens + 64
    }
}

#[derive(CubeType)]
struct Stage {
    codes: Shared<[u32]>,
    /// For a token, those of `rounded::round_half`. For a row, its two scales and then its two shifts.
    measures: Shared<[Floats]>,
}

/// The token, counted from [`Spec::first_token`], the part and the chunk of a unit's quad `i` of the input.
#[cube]
fn input_quad(#[comptime] i: usize, #[comptime] spec: Spec) -> (usize, usize, usize) {
    let (unit, codes) = (UNIT_POS as usize, comptime![i < spec.code_quads()]);
    let (parts, first_part) = comptime![if codes { (2usize, 0usize) } else { (1usize, 2usize) }];
    (unit / 4 / parts, unit / 4 % parts + first_part, unit % 4)
}

#[cube]
fn fetch(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    step: usize,
    inputs: &mut Array<Quad>,
    weights: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    let unit = UNIT_POS as usize;
    #[unroll]
    for i in 0..comptime![spec.input_quads()] {
        let (token, part, chunk) = input_quad(i, spec);
        let first = comptime![spec.first_token(i)];
        let tile = (CUBE_POS_X as usize * spec.tokens + token) / ROUNDED_TOKENS
            + comptime![first / ROUNDED_TOKENS];
        let at = rounded_at(tile, chunk, batch.chunks, ROUNDED_TOKENS)
            + step * comptime![12 * ROUNDED_TOKENS];
        inputs[i] = batch.halves[base(at + token % ROUNDED_TOKENS * 12 + 4 * part)
            + comptime![first % ROUNDED_TOKENS * 12]];
    }
    let chunk = min(4 * step + unit % 32 / TILE, batch.chunks - 1);
    #[unroll]
    for i in 0..4usize {
        let tile = (CUBE_POS_Y as usize * spec.planes + unit / 32) * 4 + i;
        let tile = expert * batch.tiles + min(tile, batch.tiles - 1);
        let start = reader::tile_start(tile, batch.chunks, comptime![matrix.layout]);
        reader::load(matrix, start, unit % TILE, chunk, batch.chunks, weights, i);
    }
}

/// Puts what [`fetch`] loaded into shared memory.
#[cube]
fn unpack(
    matrix: &Matrix,
    batch: &Batch,
    step: usize,
    inputs: &Array<Quad>,
    raw: &Array<u32>,
    stage: &mut Stage,
    #[comptime] spec: Spec,
) {
    let (unit, layout) = (UNIT_POS as usize, comptime![matrix.layout]);
    #[unroll]
    for i in 0..comptime![spec.input_quads()] {
        let (token, part, chunk) = input_quad(i, spec);
        let token = token + comptime![spec.first_token(i)];
        if comptime![i < spec.code_quads()] {
            #[unroll]
            for word in 0..4usize {
                stage.codes[token * CODE_PITCH + 8 * chunk + 4 * part + word] =
                    inputs[i].extract(word);
            }
        } else {
            stage.measures[token * MEASURE_PITCH + chunk] = Floats::reinterpret(inputs[i]);
        }
    }
    let chunk = unit % 32 / TILE;
    #[unroll]
    for i in 0..4usize {
        let own = min(4 * step + chunk, batch.chunks - 1);
        let weights = rounded::unpack(matrix, &reader::record(raw, unit % TILE, own, i, layout));
        let line = comptime![spec.tokens + TILE * i] + unit / 32 * 32 + unit % TILE;
        #[unroll]
        for word in 0..8usize {
            stage.codes[line * CODE_PITCH + 8 * chunk + word] = weights.codes[word];
        }
        let mut measures = Floats::new(0.0f32);
        #[unroll]
        for group in 0..comptime![groups(layout)] {
            measures.insert(group, weights.scales[group]);
            measures.insert(comptime![2 + group], weights.shifts[group]);
        }
        stage.measures[line * MEASURE_PITCH + chunk] = measures;
    }
}

/// Adds a group's integer sum, which comes plus [`ORIGIN`], by its row's and its token's scales.
#[cube]
fn add_scaled(sum: f32, total: f32, of_row: f32, of_token: f32) -> f32 {
    // A scale has so few bits that its product with the origin is exact.
    fma(fma(total, of_row, of_row * comptime![-ORIGIN]), of_token, sum)
}

/// The eight words of a chunk, for `count` lines that are `apart` apart.
#[cube]
fn load_codes(
    stage: &Stage,
    line: usize,
    chunk: usize,
    #[comptime] count: usize,
    #[comptime] apart: usize,
) -> Array<u32> {
    let (first, mut codes) =
        (line * CODE_PITCH + 8 * chunk, Array::<u32>::new(comptime![8 * count]));
    #[unroll]
    for i in 0..comptime![8 * count] {
        codes[i] = stage.codes[first + comptime![i / 8 * apart * CODE_PITCH + i % 8]];
    }
    codes
}

#[cube]
fn multiply_on_lanes(
    stage: &Stage,
    chunk: usize,
    sums: &mut Sequence<Array<f32>>,
    #[comptime] layout: Layout,
    #[comptime] spec: Spec,
) {
    let (unit, count) = (UNIT_POS as usize, comptime![groups(layout)]);
    let row = spec.tokens + unit / 32 * 32 + unit % 32 / 4;
    let weights = load_codes(stage, row, chunk, 4usize, TILE);
    let mut rows = Array::<Floats>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        rows[i] = stage.measures[(row + comptime![TILE * i]) * MEASURE_PITCH + chunk];
    }
    #[unroll]
    for eight in 0..comptime![spec.tokens / 8] {
        let token = comptime![8 * eight] + unit % 4 * 2;
        let inputs = load_codes(stage, token, chunk, 2usize, 1usize);
        let mut tokens = Array::<Floats>::new(2usize);
        tokens[0usize] = stage.measures[token * MEASURE_PITCH + chunk];
        tokens[1usize] = stage.measures[(token + 1) * MEASURE_PITCH + chunk];
        #[unroll]
        for part in 0..comptime![8 * count] {
            let (pair, group, i) = comptime![(part / 4 / count, part / 4 % count, part % 4)];
            let mut total = comptime![ORIGIN.to_bits() as i32].runtime();
            #[unroll]
            for word in comptime![group * 8 / count]..comptime![(group + 1) * 8 / count] {
                let left = i32::reinterpret(weights[comptime![16 * pair + i / 2 * 8 + word]]);
                total = dp4a(left, i32::reinterpret(inputs[comptime![i % 2 * 8 + word]]), total);
            }
            let (of_row, of_token) = (rows[comptime![2 * pair + i / 2]], tokens[comptime![i % 2]]);
            let (own, at) = (sums.index_mut(pair), comptime![4 * eight + i]);
            let total = f32::reinterpret(total);
            own[at] = add_scaled(own[at], total, of_row.extract(group), of_token.extract(0usize));
            if comptime![has_shifts(layout)] {
                let inputs = of_token.extract(comptime![if count == 1 { 3 } else { 1 + group }]);
                own[at] = fma(of_row.extract(comptime![2 + group]), inputs, own[at]);
            }
        }
    }
}

/// `codes` and `measures` are the addresses of a chunk of the stage's first line. Indexing would cost an instruction for each load.
#[cube]
fn multiply_on_units(
    codes: u32,
    measures: u32,
    origin: Quad,
    sums: &mut Sequence<Array<f32>>,
    #[comptime] layout: Layout,
    #[comptime] spec: Spec,
) {
    let (lane, count) = (UNIT_POS % 32, comptime![groups(layout)]);
    let (code_line, measure_line) = comptime![(4 * CODE_PITCH as u32, 16 * MEASURE_PITCH as u32)];
    let first_row = comptime![spec.tokens as u32] + UNIT_POS / 32 * 32;
    // One load has 16 lines of the chunk, in the order that the product takes them: else each is copied.
    let token_codes = codes + (lane / 16 * 8 + lane % 8) * code_line + lane / 8 % 2 * 16;
    let row_codes = codes + (first_row + lane % 16) * code_line + lane / 16 * 16;
    let row_scales = measures + (first_row + lane / 4) * measure_line;
    let token_scales = measures + lane % 4 * 2 * measure_line;
    let (mut weights, mut scales) =
        (Array::<u32>::new(8usize), Array::<f32>::new(comptime![4 * count]));
    #[unroll]
    for pair in 0..2usize {
        let quad = load_matrices(row_codes + comptime![16 * pair as u32 * code_line], false);
        #[unroll]
        for i in 0..4usize {
            weights[comptime![4 * pair + i]] = quad.extract(i);
        }
    }
    #[unroll]
    for i in 0..comptime![4 * count] {
        let (row, group) = comptime![((i / count * TILE) as u32, (i % count) as u32)];
        scales[i] = load_float(row_scales, comptime![row * measure_line + 4 * group]);
    }
    #[unroll]
    for sixteen in 0..comptime![spec.tokens / 16] {
        let quad = load_matrices(token_codes + comptime![16 * sixteen as u32 * code_line], false);
        let (mut inputs, mut tokens) = (Array::<u32>::new(4usize), Array::<f32>::new(4usize));
        #[unroll]
        for i in 0..4usize {
            let token = comptime![(16 * sixteen + i / 2 * 8 + i % 2) as u32];
            inputs[i] = quad.extract(i);
            tokens[i] = load_float(token_scales, comptime![token * measure_line]);
        }
        #[unroll]
        for part in 0..comptime![4 * count] {
            let (eight, pair, group) =
                comptime![(part / 2 / count, part / count % 2, part % count)];
            let (left, right, halves) =
                comptime![(4 * pair + 2 * group, 2 * eight + group, 2 / count)];
            let totals = mma_bytes(&weights, left, &inputs, right, halves, origin);
            let (totals, own) = (Floats::reinterpret(totals), sums.index_mut(pair));
            #[unroll]
            for i in 0..4usize {
                let at = comptime![8 * sixteen + 4 * eight + i];
                let of_row = scales[comptime![(2 * pair + i / 2) * count + group]];
                own[at] = add_scaled(
                    own[at],
                    totals.extract(i),
                    of_row,
                    tokens[comptime![2 * eight + i % 2]],
                );
            }
        }
    }
}

/// Adds each row's shifts times each token's sums, for a step's first `chunks` chunks. That is a product
/// with a column for each chunk, and on lanes it would be a third of the arithmetic.
#[cube]
fn add_shifts(
    stage: &Stage,
    chunks: usize,
    sums: &mut Sequence<Array<f32>>,
    #[comptime] layout: Layout,
    #[comptime] spec: Spec,
) {
    let (unit, count) = (UNIT_POS as usize, comptime![groups(layout)]);
    let (g, chunk) = (unit % 32 / 4, unit % 4);
    let mut rows = Array::<Floats>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        let line = comptime![spec.tokens + TILE * i] + unit / 32 * 32 + g;
        rows[i] = stage.measures[line * MEASURE_PITCH + chunk];
    }
    #[unroll]
    for eight in 0..comptime![spec.tokens / 8] {
        let token = stage.measures[(comptime![8 * eight] + g) * MEASURE_PITCH + chunk];
        #[unroll]
        for part in 0..comptime![2 * count] {
            let (pair, group) = comptime![(part / count, part % count)];
            let inputs = token.extract(comptime![if count == 1 { 3 } else { 1 + group }]);
            mma_floats(
                rows[comptime![2 * pair]].extract(comptime![2 + group]),
                rows[comptime![2 * pair + 1]].extract(comptime![2 + group]),
                select(chunk < chunks, inputs, 0.0f32),
                sums.index_mut(pair),
                comptime![4 * eight],
            );
        }
    }
}

/// The grid is [tiles of tokens, tiles of rows, splits].
#[cube(launch_unchecked)]
pub fn gemm_int8(matrix: &Matrix, batch: &Batch, sink: &mut Sink, #[comptime] spec: Spec) {
    await_previous();
    let (expert, layout) = (expert_of(batch), comptime![matrix.layout]);
    if expert >= batch.experts {
        terminate!();
    }
    let (first, end) = own_steps(batch, 4usize, 1usize);
    let mut inputs = Array::<Quad>::new(comptime![spec.input_quads()]);
    let mut raw = Array::<u32>::new(comptime![4 * layout.loaded_words()]);
    fetch(matrix, batch, expert, first, &mut inputs, &mut raw, spec);
    let mut stage = Stage {
        codes: Shared::<[u32]>::new_aligned_slice(comptime![spec.lines() * CODE_PITCH], 16usize),
        measures: Shared::<[Floats]>::new_slice(comptime![spec.lines() * MEASURE_PITCH]),
    };
    let tokens = share_tokens(
        batch,
        CUBE_POS_X as usize * spec.tokens,
        spec.tokens,
        comptime![spec.units()],
    );
    let mut sums = Sequence::<Array<f32>>::new();
    sums.push(zeroed(comptime![spec.tokens / 2]));
    sums.push(zeroed(comptime![spec.tokens / 2]));
    let mut origin = Quad::new(0u32);
    #[unroll]
    for i in 0..comptime![if spec.mma { 4usize } else { 0usize }] {
        origin.insert(i, in_register(comptime![ORIGIN.to_bits()], comptime![i as u32 + 1]));
    }

    for step in first..end {
        unpack(matrix, batch, step, &inputs, &raw, &mut stage, spec);
        sync_cube();
        fetch(matrix, batch, expert, min(step + 1, end - 1), &mut inputs, &mut raw, spec);
        // Past a row's end the rounded input holds anything.
        let chunks = if comptime![layout.is_ragged()] {
            min(batch.chunks - 4 * step, 4usize)
        } else {
            4usize.runtime()
        };
        if spec.mma {
            let codes = shared_address::<u32>(&mut stage.codes);
            let measures = shared_address::<Floats>(&mut stage.measures);
            #[unroll]
            for chunk in 0..4u32 {
                if chunk < chunks as u32 {
                    let (codes, measures) = (codes + 32 * chunk, measures + 16 * chunk);
                    multiply_on_units(codes, measures, origin, &mut sums, layout, spec);
                }
            }
            if comptime![has_shifts(layout)] {
                add_shifts(&stage, chunks, &mut sums, layout, spec);
            }
        } else {
            for chunk in 0..chunks {
                multiply_on_lanes(&stage, chunk, &mut sums, layout, spec);
            }
        }
        sync_cube();
    }
    #[unroll]
    for own in 0..2usize {
        let pair = (CUBE_POS_Y as usize * spec.planes + UNIT_POS as usize / 32) * 2 + own;
        write_out(matrix, batch, expert, pair, &sums[own], &tokens, sink, spec.tokens, spec.gate);
    }
}
