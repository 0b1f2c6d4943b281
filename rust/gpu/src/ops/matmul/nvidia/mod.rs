//! Products on the matrix instructions of Ampere and later cards, which only PTX reaches.
//!
//! In each product a plane multiplies 16 rows, in *steps* of 4 chunks. Lane `4g + c` unpacks chunk `c`
//! of rows `g` and `g + 8` straight into the registers that the instruction reads, so weights never
//! pass through shared memory; `prepare` has ordered the input's columns to match. Of every 8
//! tokens the lane then holds the sums for `2c` and `2c + 1`.

pub mod mma_pipelined;
pub mod mma_small_batch;
pub mod plan;
pub mod prepare_steps;
pub mod ring;
pub mod spread;
pub mod wgmma;

use cubecl::prelude::*;

use super::batch::{Batch, destination, own_bias, weight_chunk};
use super::tiled::Lead;
use crate::ops::common::Quad;
use crate::ops::common::math::{Join, join};
use crate::ops::common::overlap::{await_previous, run_beside_previous};
use crate::ops::common::ptx::{mma, quad_of, store_if, zeroed};
use crate::ops::common::rows::{NONE, Sink, factor_of, finished, read};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// A kernel's start, for a tile of tokens. As `batch::expert_of`, but a cube without work ends here. The order is two kernels
/// old, so it can be read before the wait, though not from this core's cache.
#[cube]
fn begin(batch: &Batch, tile: usize) -> usize {
    end_lead(batch, Lead::Nothing);
    let mut expert = 0usize;
    if batch.tiles_at != 0 {
        let listed: u32;
        gpu_asm!(
            "ld.relaxed.gpu.global.u32 {}, [{}];",
            out(_) listed, mem_in(_) batch.order[batch.tiles_at + tile..].as_ptr(),
            options(explicit_mem),
        );
        expert = listed as usize - batch.first_expert;
    }
    if expert >= batch.experts {
        await_previous();
        terminate!();
    }
    expert
}

/// Waits for the kernel ahead, if this is the point at which the launch's [`Lead`] ends. A kernel
/// passes each lead's point in turn: its start, its first loads of weights, and its end.
#[cube]
fn end_lead(batch: &Batch, #[comptime] point: Lead) {
    if batch.lead == comptime![point as u32] {
        await_previous();
    }
    if comptime![point == Lead::Weights] {
        if batch.lead == comptime![Lead::Whole as u32] {
            run_beside_previous();
        }
    }
}

/// Starts loading a step of rows `16 * pair..` into the two slots of `raw`.
#[cube]
fn load_rows(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    step: usize,
    raw: &mut Array<u32>,
) {
    let unit = UNIT_POS as usize;
    let (chunk, _) = weight_chunk(batch, 4 * step + unit % 4, comptime![matrix.layout.passes()]);
    #[unroll]
    for side in 0..2usize {
        let tile = expert * batch.tiles + min(2 * pair + side, batch.tiles - 1);
        let start = reader::tile_start(tile, batch.chunks, comptime![matrix.layout]);
        reader::load(matrix, start, unit % 32 / 4, chunk, batch.chunks, raw, side);
    }
}

/// What [`load_rows`] loaded, as 16 words of halves for each of the lane's two rows.
#[cube]
fn unpack_rows(matrix: &Matrix, batch: &Batch, step: usize, raw: &Array<u32>) -> Array<u32> {
    unpack_part(matrix, batch, step, raw, 0usize, 16usize)
}

/// Likewise `count` words for each, from `first` on.
#[cube]
fn unpack_part(
    matrix: &Matrix,
    batch: &Batch,
    step: usize,
    raw: &Array<u32>,
    #[comptime] first: usize,
    #[comptime] count: usize,
) -> Array<u32> {
    let own = 4 * step + UNIT_POS as usize % 4;
    let (chunk, low) = weight_chunk(batch, own, comptime![matrix.layout.passes()]);
    unpack_words(matrix, chunk, low, raw, first, count)
}

/// Likewise for what `weight_chunk` gave.
#[cube]
fn unpack_words(
    matrix: &Matrix,
    chunk: usize,
    low: bool,
    raw: &Array<u32>,
    #[comptime] first: usize,
    #[comptime] count: usize,
) -> Array<u32> {
    let (unit, layout) = (UNIT_POS as usize, comptime![matrix.layout]);
    let mut both = Array::<u32>::new(comptime![2 * count]);
    #[unroll]
    for side in 0..2usize {
        let record = reader::record(raw, unit % 32 / 4, chunk, side, layout);
        let words = reader::some_halves(matrix, &record, low, 0u32, first, count);
        #[unroll]
        for i in 0..count {
            both[comptime![count * side + i]] = words[i];
        }
    }
    both
}

/// Adds a quarter of a step, for 8 tokens, to the four sums from `at` on.
#[cube]
fn multiply(
    weights: &Array<u32>,
    input: Quad,
    sums: &mut Array<f32>,
    #[comptime] quarter: usize,
    #[comptime] at: usize,
) {
    #[unroll]
    for slice in 0..2usize {
        let word = comptime![4 * quarter + 2 * slice];
        let left = quad_of(
            weights[word],
            weights[comptime![word + 16]],
            weights[comptime![word + 1]],
            weights[comptime![word + 17]],
        );
        let (low, high) =
            (input.extract(comptime![2 * slice]), input.extract(comptime![2 * slice + 1]));
        mma(left, low, high, sums, at);
    }
}

/// Where each of a cube's tokens goes, and its scale.
#[derive(CubeType)]
pub struct Tokens {
    targets: Shared<[u32]>,
    scales: Shared<[f32]>,
}

/// From place `first` on. They can be read after the next barrier. Unless `scaled`, the sums have had their scales already.
#[cube]
pub fn share_tokens(
    batch: &Batch,
    first: usize,
    #[comptime] count: usize,
    #[comptime] units: usize,
    #[comptime] scaled: bool,
) -> Tokens {
    let mut tokens = Tokens {
        targets: Shared::<[u32]>::new_slice(count),
        scales: Shared::<[f32]>::new_slice(count),
    };
    #[unroll]
    for round in 0..comptime![count.div_ceil(units)] {
        let token = comptime![round * units] + UNIT_POS as usize;
        if token < count {
            let place = first + token;
            let scale = if scaled { batch.scales[place] } else { 1.0f32.runtime() };
            tokens.targets[token] = destination(batch, place);
            tokens.scales[token] = scale;
        }
    }
    tokens
}

/// Finishes a plane's sums for rows `16 * pair..` and `count` tokens.
#[cube]
pub fn write_out(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    sums: &Array<f32>,
    tokens: &Tokens,
    sink: &mut Sink,
    #[comptime] count: usize,
    #[comptime] gate: Option<Join>,
) {
    let unit = UNIT_POS as usize;
    let results = comptime![if gate.is_some() { 1usize } else { 2usize }];
    let output = pair * comptime![results * TILE] + unit % 32 / 4;
    let (mut biases, mut factors) = (Array::<f32>::new(2usize), Array::<f32>::new(2usize));
    #[unroll]
    for side in 0..2usize {
        let tile = expert * batch.tiles + min(2 * pair + side, batch.tiles - 1);
        biases[side] = own_bias(matrix, tile * TILE + unit % 32 / 4);
        factors[side] = reader::row_factor(matrix, tile * TILE + unit % 32 / 4);
    }
    // A column past the end is read as the last, and not stored.
    let mut columns = Array::<usize>::new(results);
    #[unroll]
    for side in 0..results {
        columns[side] = batch.column + min(output + comptime![side * TILE], batch.outputs - 1);
    }
    let together = comptime![(count / 4).min(16)];
    #[unroll]
    for round in 0..comptime![count / 4 / together] {
        let mut targets = Array::<u32>::new(together);
        #[unroll]
        for i in 0..together {
            targets[i] = tokens.targets[own_token(comptime![round * together + i])];
        }
        // All loads come first, so that their latencies overlap.
        let mut residuals = zeroed(comptime![together * results]);
        if sink.residual.stride != 0 {
            #[unroll]
            for i in 0..comptime![together * results] {
                let row = readable(targets[comptime![i / results]]);
                residuals[i] = read(&sink.residual, row, columns[comptime![i % results]]);
            }
        }
        let mut multipliers = Array::<f32>::new(comptime![together * results]);
        #[unroll]
        for i in 0..comptime![together * results] {
            let row = readable(targets[comptime![i / results]]);
            multipliers[i] = factor_of(&*sink, row, columns[comptime![i % results]]);
        }
        #[unroll]
        for i in 0..comptime![together * results] {
            let (own, side) = comptime![(round * together + i / results, i % results)];
            let (target, at) = (targets[comptime![i / results]], comptime![own / 2 * 4 + own % 2]);
            let scale = tokens.scales[own_token(own)];
            let mut value =
                fma(sums[comptime![at + 2 * side]] * factors[side], scale, biases[side]);
            if comptime![gate.is_some()] {
                let up = fma(sums[comptime![at + 2]] * factors[1usize], scale, biases[1usize]);
                value = join(value, up, comptime![gate.unwrap()]);
            }
            let value = finished(&*sink, value, multipliers[i], residuals[i]);
            let place = target as usize * sink.stride + sink.start + batch.column + output;
            let real = (target != NONE) & (output + comptime![side * TILE] < batch.outputs);
            store_if(real, &mut sink.values[place..], comptime![side * TILE], value);
        }
    }
}

/// The place in the tile of the lane's token number `own`.
#[cube]
fn own_token(#[comptime] own: usize) -> usize {
    comptime![own / 2 * 8 + own % 2] + UNIT_POS as usize % 4 * 2
}

#[cube]
fn readable(target: u32) -> usize {
    select(target == NONE, 0usize, target as usize)
}
