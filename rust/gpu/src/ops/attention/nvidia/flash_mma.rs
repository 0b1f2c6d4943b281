//! Attention for prompts on Ampere and later cards, after FlashAttention-2.
//!
//! A cube has 4 or 8 planes of 16 queries, and tiles of 16 to 64 keys. It holds one tile of keys and
//! one of values: the values arrive during the product with the keys, and the next keys during the
//! product with the values. So little shared memory lets several cubes share a core, and one's softmax
//! runs during another's products.

use cubecl::prelude::*;

use super::prefill::{Operands, Spec, begin_softmax, is_masked, load_queries, own_work, write_out};
use super::softmax::{packed, weigh};
use super::staging::{
    Tile, allocate, finish_tile, stage_queries, start_tile, swizzled, tile_pages,
};
use crate::ops::attention::cache::Cache;
use crate::ops::attention::heads::Reach;
use crate::ops::common::Quad;
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::{load_matrices, mma, quad_of, zeroed};
use crate::ops::common::rows::{Sink, Table};

#[cube]
fn operand(words: &Array<u32>, #[comptime] number: usize) -> Quad {
    quad_of(
        words[comptime![4 * number]],
        words[comptime![4 * number + 1]],
        words[comptime![4 * number + 2]],
        words[comptime![4 * number + 3]],
    )
}

/// The products of the plane's queries with the tile of keys.
#[cube]
fn score(queries: &Array<u32>, memory: u32, #[comptime] spec: Spec) -> Array<f32> {
    let (lane, mut scores) = (UNIT_POS % 32, zeroed(comptime![spec.keys / 2]));
    #[unroll]
    for step in 0..comptime![spec.shape.padded() / 16] {
        let quad = comptime![2 * step as u32];
        let left = if comptime![spec.shares_queries()] {
            let row = UNIT_POS / 32 * 16 + lane % 16;
            let at = swizzled(row, quad + lane / 16, comptime![spec.queries()]);
            load_matrices(memory + comptime![spec.queries_at()] + at, false)
        } else {
            operand(queries, step)
        };
        let at = memory + swizzled(lane / 16 * 8 + lane % 8, quad + lane / 8 % 2, spec.keys);
        #[unroll]
        for sixteen in 0..comptime![spec.keys / 16] {
            let keys = load_matrices(at + comptime![2048 * sixteen as u32], false);
            #[unroll]
            for i in 0..2usize {
                let (low, high) =
                    (keys.extract(comptime![2 * i]), keys.extract(comptime![2 * i + 1]));
                mma(left, low, high, &mut scores, comptime![8 * sixteen + 4 * i]);
            }
        }
    }
    scores
}

/// Adds the tile of values, by their weights.
#[cube]
fn absorb(weights: &Array<u32>, tile: u32, sums: &mut Array<f32>, #[comptime] spec: Spec) {
    let lane = UNIT_POS % 32;
    #[unroll]
    for sixteen in 0..comptime![spec.keys / 16] {
        #[unroll]
        for step in 0..comptime![spec.slice().min(spec.shape.padded()) / 16] {
            let at = swizzled(lane % 16, comptime![2 * step as u32] + lane / 16, spec.keys);
            let values = load_matrices(tile + at + comptime![2048 * sixteen as u32], true);
            #[unroll]
            for i in 0..2usize {
                let (low, high) =
                    (values.extract(comptime![2 * i]), values.extract(comptime![2 * i + 1]));
                mma(operand(weights, sixteen), low, high, sums, comptime![8 * step + 4 * i]);
            }
        }
    }
}

#[cube(launch_unchecked)]
pub fn flash_mma(
    operands: &Operands,
    table: &Table,
    reach: &Reach,
    cache: &Cache,
    partial: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    await_previous();
    let (work, memory) = (own_work(operands, table, reach, spec), allocate(spec));
    let (key_tile, value_tile) = comptime![(Tile::keys(spec), Tile::values(spec))];
    let values = memory + comptime![spec.values_at()];
    stage_queries(operands, &work, memory, spec);
    let opening = tile_pages(table, &work, work.start, spec);
    start_tile(&cache.keys, &opening, &work, work.start, memory, memory, key_tile);
    let queries = load_queries(operands, &work, spec);
    let mut softmax = begin_softmax(&work, reach, spec);
    let mut sums = zeroed(comptime![spec.slice() / 2]);

    for first in range_stepped(work.start, work.end, work.leap) {
        let pages = tile_pages(table, &work, first, spec);
        let next_pages = tile_pages(table, &work, first + work.leap, spec);
        finish_tile(memory, memory, key_tile);
        sync_cube();
        start_tile(&cache.values, &pages, &work, first, memory, values, value_tile);
        let mut scores = score(&queries, memory, spec);
        finish_tile(memory, values, value_tile);
        sync_cube();
        start_tile(&cache.keys, &next_pages, &work, first + work.leap, memory, memory, key_tile);
        if weigh(&mut softmax, &mut scores, first, is_masked(&work, first, spec), spec.keys) {
            #[unroll]
            for i in 0..comptime![spec.slice() / 2] {
                sums[i] *= softmax.fade[comptime![i / 2 % 2]];
            }
        }
        absorb(&packed(&scores, spec.keys), values, &mut sums, spec);
    }
    gpu_asm!("cp.async.wait_all;");
    write_out(operands, table, &work, &softmax, &sums, partial, sink, spec);
}
