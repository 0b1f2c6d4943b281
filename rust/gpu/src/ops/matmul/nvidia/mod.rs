//! Products on the matrix instructions of Ampere and later cards, which only PTX reaches.
//!
//! In each product a plane multiplies 16 rows, in *steps* of 4 chunks. Lane `4g + c` unpacks chunk `c`
//! of rows `g` and `g + 8` straight into the registers that the instruction reads, so weights never
//! pass through shared memory; `prepare` has ordered the input's columns to match. Of every 8
//! tokens the lane then holds the sums for `2c` and `2c + 1`.

pub mod epilogue;
pub mod mma_pipelined;
pub mod mma_small_batch;
pub mod normed;
pub mod plan;
pub mod prepare_steps;
pub mod ring;
pub mod spread;
pub mod wgmma;

use cubecl::prelude::*;

use super::batch::{Batch, weight_chunk};
use super::tiled::Lead;
use crate::ops::common::Quad;
use crate::ops::common::overlap::{await_previous, run_beside_previous};
use crate::ops::common::ptx::{mma, quad_of};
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
