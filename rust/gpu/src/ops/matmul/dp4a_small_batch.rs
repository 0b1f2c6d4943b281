//! A product of quantized weights and a few tokens, in integer dot products on plain lanes.
//!
//! [`round_rows`] rounds the tokens to 8 bits. Then the 2 to 16 teams of a cube share 16 rows and 2 or 4
//! tokens, and take turns along them. A lane unpacks a chunk of two rows, and uses it for every token.
//! The rounded input comes from the cache, so nothing waits on a barrier until the sums meet.

use cubecl::prelude::*;

use super::batch::{Batch, destination, expert_of};
use super::matvec::InputNorm;
use super::rounded::{self, Weights, round_half};
use crate::ops::common::math::{BlockShape, Join, cube_sum, dot, join, strided_sum};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{Input, NONE, Sink, put};
use crate::ops::common::{Floats, Quad};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// Tiles in a cube. With a gate, they are its rows and those of the up weight.
pub const TILES: usize = 2;

/// Rounded rows lie as [tile of tokens, four chunks, token, part, chunk]. A chunk's three parts are
/// its two quads of codes and its measures. This is the first part of a tile's first token.
#[cube]
pub fn rounded_at(tile: usize, chunk: usize, chunks: usize, #[comptime] tokens: usize) -> usize {
    (tile * ((chunks + 3) / 4) + chunk / 4) * comptime![12 * tokens] + chunk % 4
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rounding {
    pub block: BlockShape,
    pub chunks: usize,
    pub norm: Option<InputNorm>,
    /// In a tile of the product.
    pub tokens: usize,
}

/// As `prepare`, with the norm's divisor for a row's scale.
#[cube(launch_unchecked)]
pub fn round_rows(
    x: &Input,
    order: &[u32],
    rounded: &mut [Quad],
    scales: &mut [f32],
    copies: usize,
    #[comptime] spec: Rounding,
) {
    await_previous();
    let (unit, row, block) = (UNIT_POS as usize, CUBE_POS_X as usize, comptime![spec.block]);
    let (halves, mut squares) = (comptime![2 * spec.chunks], 0.0f32.runtime());
    for round in 0..comptime![halves.div_ceil(block.units)] {
        let half = round * block.units + unit;
        let (mut values, mut own_squares) = (Array::<Floats>::new(4usize), 0.0f32.runtime());
        #[unroll]
        for i in 0..4usize {
            let at = 4 * min(half, comptime![halves - 1]) + i;
            values[i] = x.values[x.start + row * x.stride + at];
            own_squares = dot(values[i], values[i], own_squares);
            if comptime![spec.norm.is_some_and(|norm| norm.gain)] {
                values[i] *= x.gain[at];
            }
        }
        let (codes, measures) = round_half(&values);
        if half < halves {
            squares += own_squares;
            for copy in 0..max(copies, 1usize) {
                let place = place_of(order, row, copy, copies);
                let at = rounded_at(place / spec.tokens, half / 2, spec.chunks, spec.tokens)
                    + place % spec.tokens * 12;
                rounded[at + half % 2 * 4] = codes;
                if half % 2 == 0 {
                    rounded[at + 8] = Quad::reinterpret(measures);
                }
            }
        }
    }
    let mut divisor = 1.0f32;
    if comptime![spec.norm.is_some()] {
        let norm = comptime![spec.norm.unwrap()];
        let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
        let mean = cube_sum(squares, &mut parts, block) * comptime![1.0 / norm.width as f32];
        divisor = (mean + comptime![norm.epsilon.get()]).inverse_sqrt();
    }
    for copy in range_stepped(unit, max(copies, 1usize), block.units) {
        scales[place_of(order, row, copy, copies)] = divisor;
    }
}

#[cube]
fn place_of(order: &[u32], row: usize, copy: usize, copies: usize) -> usize {
    let mut place = row;
    if copies > 0 {
        place = order[row * copies + copy] as usize;
    }
    place
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub block: BlockShape,
    pub tokens: usize,
    pub gate: Option<Join>,
}

impl Spec {
    /// What each team hands in: [token, tile, row].
    fn team_sums(&self) -> usize {
        self.tokens * TILES * TILE
    }
}

/// The cube's tile number `own`. One past the matrix's end repeats the last.
#[cube]
fn tile_of(batch: &Batch, expert: usize, own: usize) -> usize {
    expert * batch.tiles + min(CUBE_POS_Y as usize * TILES + own, batch.tiles - 1)
}

#[cube]
fn load_tiles(matrix: &Matrix, batch: &Batch, expert: usize, chunk: usize, raw: &mut Array<u32>) {
    let (row, chunk) = (UNIT_POS as usize % TILE, min(chunk, batch.chunks - 1));
    #[unroll]
    for own in 0..TILES {
        let tile = tile_of(batch, expert, own);
        let start = reader::tile_start(tile, batch.chunks, comptime![matrix.layout]);
        reader::load(matrix, start, row, chunk, batch.chunks, raw, own);
    }
}

/// One token's result for a row of the cube, from the sums of all teams.
#[cube]
fn row_total(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    parts: &[f32],
    token: usize,
    row: usize,
    #[comptime] spec: Spec,
) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for team in 0..comptime![spec.block.teams()] {
        sum += parts[comptime![team * spec.team_sums()] + token * TILES * TILE + row];
    }
    let own = tile_of(batch, expert, row / TILE) * TILE + row % TILE;
    let (factor, bias) = (reader::row_factor(matrix, own), reader::bias(matrix, own));
    fma(sum * factor, batch.scales[CUBE_POS_X as usize * spec.tokens + token], bias)
}

/// The grid is [tiles of tokens, runs of tiles].
#[cube(launch_unchecked)]
pub fn dp4a_small_batch(matrix: &Matrix, batch: &Batch, sink: &mut Sink, #[comptime] spec: Spec) {
    await_previous();
    let (unit, expert, block) = (UNIT_POS as usize, expert_of(batch), comptime![spec.block]);
    if expert >= batch.experts {
        terminate!();
    }
    let (layout, across) = comptime![(matrix.layout, block.units / TILE)];
    let mut raw = Array::<u32>::new(comptime![TILES * layout.loaded_words()]);
    load_tiles(matrix, batch, expert, unit / TILE, &mut raw);
    let mut sums = Array::<f32>::new(comptime![spec.tokens * TILES]);
    #[unroll]
    for i in 0..comptime![spec.tokens * TILES] {
        sums[i] = 0.0f32;
    }

    for chunk in range_stepped(unit / TILE, batch.chunks, across) {
        let mut weights = Sequence::<Weights>::new();
        #[unroll]
        for own in 0..TILES {
            let record = reader::record(&raw, unit % TILE, chunk, own, layout);
            weights.push(rounded::unpack(matrix, &record));
        }
        if chunk + across < batch.chunks {
            load_tiles(matrix, batch, expert, chunk + across, &mut raw);
        }
        let at = rounded_at(CUBE_POS_X as usize, chunk, batch.chunks, spec.tokens);
        #[unroll]
        for token in 0..spec.tokens {
            let first = batch.halves[at + comptime![12 * token]];
            let second = batch.halves[at + comptime![12 * token + 4]];
            let measures = Floats::reinterpret(batch.halves[at + comptime![12 * token + 8]]);
            #[unroll]
            for own in 0..TILES {
                let i = comptime![token * TILES + own];
                sums[i] = rounded::product(&weights[own], first, second, measures, sums[i], layout);
            }
        }
    }

    let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams() * spec.team_sums()]);
    #[unroll]
    for i in 0..comptime![spec.tokens * TILES] {
        sums[i] = strided_sum(sums[i], TILE, block.lanes);
    }
    if unit % block.lanes < TILE {
        let first = unit / block.lanes * comptime![spec.team_sums()] + unit % TILE;
        #[unroll]
        for i in 0..comptime![spec.tokens * TILES] {
            parts[first + comptime![i * TILE]] = sums[i];
        }
    }
    sync_cube();
    let sides = comptime![if spec.gate.is_some() { 2usize } else { 1usize }];
    let outputs = comptime![TILES * TILE / sides];
    for at in range_stepped(unit, comptime![spec.tokens * outputs], block.units) {
        let (token, local) = (at / outputs, at % outputs);
        let target = destination(batch, CUBE_POS_X as usize * spec.tokens + token);
        let output = CUBE_POS_Y as usize * outputs + local;
        if (target != NONE) & (output < batch.outputs) {
            let row = local / TILE * comptime![sides * TILE] + local % TILE;
            let mut value = row_total(matrix, batch, expert, &parts, token, row, spec);
            if comptime![spec.gate.is_some()] {
                let up = row_total(matrix, batch, expert, &parts, token, row + TILE, spec);
                value = join(value, up, comptime![spec.gate.unwrap()]);
            }
            put(sink, target as usize, batch.column + output, value);
        }
    }
}
