//! Attention for prompts on Hopper's asynchronous matrix units, after FlashAttention-3.
//!
//! A cube is two warpgroups of 64 queries, with tiles of up to 128 keys. They take turns on the matrix
//! units, so that one's softmax runs during the other's products. In turn `j` a warpgroup starts the
//! scores of tile `j` and the sums of tile `j - 1`, hands over once the scores are there, and weighs them.
//!
//! FlashAttention-3 has a third warpgroup for copies, which gives up its registers. CubeCL's launch
//! bounds rule that out, so here the first warpgroup copies the keys and the second the values. The
//! turns then order all copies and products, with no barrier for each buffer: in turn `j` the keys of
//! tile `j - 1` and the values of tile `j - 2` are free.

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::prefill::{
    Operands, Spec, Work, begin_softmax, is_masked, load_queries, own_work, write_out,
};
use super::softmax::{packed, weigh};
use super::staging::{Tile, allocate, finish_tile, stage_queries, start_tile, tile_pages};
use crate::ops::attention::cache::Cache;
use crate::ops::attention::heads::Reach;
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::{read_named, register_list, set_named};
use crate::ops::common::rows::{Sink, Table};

/// Sets `register` to the descriptor of a tile at `offset` bytes from the descriptor `base`. Its high
/// word says: 1,024 bytes from 8 rows to the next, swizzled by 128 bytes.
fn descriptor(register: &str, base: &str, offset: usize) -> String {
    format!("add.u32 low, {base}, {}; mov.b64 {register}, {{low, 0x40000040}}; ", offset / 16)
}

/// The products of the queries with the keys at `base`, 16 columns each.
fn score_products(spec: Spec) -> String {
    let product = |step: usize| {
        let offset = |rows: usize| step / 4 * 128 * rows + step % 4 * 32;
        let (setup, left, transposed) = if spec.shares_queries() {
            (descriptor("left", "queries", offset(spec.queries())), "left".into(), "0, 0")
        } else {
            let words = register_list("query", 4 * step..4 * step + 4);
            (String::new(), format!("{{{words}}}"), "0")
        };
        format!(
            "{setup}{}wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {{{}}}, {left}, right, {}, 1, 1, {transposed};\n",
            descriptor("right", "base", offset(spec.keys)),
            spec.keys,
            register_list("score", 0..spec.keys / 2),
            usize::from(step > 0),
        )
    };
    (0..spec.shape.padded() / 16).map(product).collect()
}

/// The products of the weights with the values at `base`, 16 keys each, which are read transposed.
fn sum_products(spec: Spec) -> String {
    let product = |step: usize| {
        format!(
            "{}wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {{{}}}, {{{}}}, right, 1, 1, 1, 1;\n",
            descriptor("right", "base", 2048 * step),
            spec.slice(),
            register_list("sum", 0..spec.slice() / 2),
            register_list("weight", 4 * step..4 * step + 4),
        )
    };
    (0..spec.keys / 16).map(product).collect()
}

/// A descriptor's low word: the address, and the bytes from one panel to the next, both in quads.
#[cube]
fn low_word(address: u32, #[comptime] panel_bytes: usize) -> u32 {
    address / 16 % 0x4000 + comptime![(panel_bytes as u32 / 16) << 16]
}

#[cube]
fn key_buffer(memory: u32, tile: usize, #[comptime] spec: Spec) -> u32 {
    memory + (tile % comptime![spec.buffers().0]) as u32 * comptime![spec.key_bytes()]
}

#[cube]
fn value_buffer(memory: u32, tile: usize, #[comptime] spec: Spec) -> u32 {
    let buffer = (tile % comptime![spec.buffers().1]) as u32;
    memory + comptime![spec.values_at()] + buffer * comptime![spec.value_bytes()]
}

#[cube]
fn start_scores(memory: u32, tile: usize, #[comptime] spec: Spec) {
    let products = comptime![score_products(spec)];
    gpu_asm!(
        "mov.b32 base, {}; wgmma.fence.sync.aligned;\n{products}wgmma.commit_group.sync.aligned;",
        in(_) low_word(key_buffer(memory, tile, spec), 16usize),
    );
}

#[cube]
fn start_sums(memory: u32, tile: usize, #[comptime] spec: Spec) {
    let products = comptime![sum_products(spec)];
    gpu_asm!(
        "mov.b32 base, {}; wgmma.fence.sync.aligned;\n{products}wgmma.commit_group.sync.aligned;",
        in(_) low_word(value_buffer(memory, tile, spec), comptime![128 * spec.keys]),
    );
}

/// Starts this warpgroup's copy for a tile, and looks up the next one's pages a turn ahead.
#[cube]
fn start_copy(
    cache: &Cache,
    table: &Table,
    pages: &mut Array<u32>,
    work: &Work,
    memory: u32,
    tile: usize,
    #[comptime] spec: Spec,
) {
    let first = work.start + tile * work.leap;
    if UNIT_POS < 128 {
        let to = key_buffer(memory, tile, spec);
        start_tile(&cache.keys, &*pages, work, first, memory, to, comptime![Tile::keys(spec)]);
    } else {
        let to = value_buffer(memory, tile, spec);
        start_tile(&cache.values, &*pages, work, first, memory, to, comptime![Tile::values(spec)]);
    }
    let next = tile_pages(table, work, first + work.leap, spec);
    #[unroll]
    for i in 0..comptime![spec.keys.div_ceil(PAGE)] {
        pages[i] = next[i];
    }
}

/// Finishes this warpgroup's copy for a tile, and waits for its turn. Barrier 1 is the first
/// warpgroup's, and 2 the second's.
#[cube]
fn take_turn(memory: u32, tile: usize, #[comptime] spec: Spec) {
    if UNIT_POS < 128 {
        finish_tile(memory, key_buffer(memory, tile, spec), comptime![Tile::keys(spec)]);
    } else {
        finish_tile(memory, value_buffer(memory, tile, spec), comptime![Tile::values(spec)]);
    }
    gpu_asm!("fence.proxy.async.shared::cta; bar.sync {}, 256;", in(_) 1 + UNIT_POS / 128);
}

#[cube]
fn hand_over() {
    gpu_asm!("bar.arrive {}, 256;", in(_) 2 - UNIT_POS / 128);
}

#[cube(launch_unchecked)]
pub fn flash_wgmma(
    operands: &Operands,
    table: &Table,
    reach: &Reach,
    cache: &Cache,
    partial: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    await_previous();
    let (scores, weights) = comptime![(spec.keys / 2, spec.keys / 4)];
    let (sums, words) = comptime![(spec.slice() / 2, spec.shape.padded() / 4)];
    gpu_asm!(
        ".reg .f32 score<{scores}>, sum<{sums}>; .reg .b64 left, right; ",
        ".reg .b32 weight<{weights}>, query<{words}>, queries, base, low;",
        options(nomem),
    );
    let (work, memory) = (own_work(operands, table, reach, spec), allocate(spec));
    stage_queries(operands, &work, memory, spec);
    let mut pages = tile_pages(table, &work, work.start, spec);
    start_copy(cache, table, &mut pages, &work, memory, 0usize, spec);
    if comptime![spec.shares_queries()] {
        // Both warpgroups have copied each one's queries.
        gpu_asm!("cp.async.wait_all; fence.proxy.async.shared::cta;");
        sync_cube();
        let own = memory + comptime![spec.queries_at()] + UNIT_POS / 128 * 8192;
        gpu_asm!("mov.b32 queries, {};", in(_) low_word(own, 16usize), options(nomem));
    } else {
        set_named("query", &load_queries(operands, &work, spec), words);
    }
    let zeros = comptime![(0..sums).map(|i| format!("mov.f32 sum{i}, 0.0;")).collect::<String>()];
    gpu_asm!("{zeros}", options(nomem));
    let mut softmax = begin_softmax(&work, reach, spec);
    // A split that starts past the end takes one tile all the same, and sees none of it.
    let tiles = (max(work.end, work.start + 1) - work.start - 1) / work.leap + 1;
    if UNIT_POS >= 128 {
        hand_over();
    }

    take_turn(memory, 0usize, spec);
    start_scores(memory, 0usize, spec);
    start_copy(cache, table, &mut pages, &work, memory, 1usize, spec);
    gpu_asm!("wgmma.wait_group.sync.aligned 0;");
    hand_over();
    let mut opening = read_named("score", scores);
    weigh(&mut softmax, &mut opening, work.start, is_masked(&work, work.start, spec), spec.keys);
    set_named("weight", &packed(&opening, spec.keys), weights);

    for tile in 1..tiles {
        let first = work.start + tile * work.leap;
        take_turn(memory, tile, spec);
        start_scores(memory, tile, spec);
        start_copy(cache, table, &mut pages, &work, memory, tile + 1, spec);
        start_sums(memory, tile - 1, spec);
        gpu_asm!("wgmma.wait_group.sync.aligned 1;");
        hand_over();
        let mut own = read_named("score", scores);
        let fades = weigh(&mut softmax, &mut own, first, is_masked(&work, first, spec), spec.keys);
        // The assembler moves a wait to the top of its block. This branch keeps it below the softmax.
        if fades {
            gpu_asm!("wgmma.wait_group.sync.aligned 0;");
            #[unroll]
            for i in 0..sums {
                let fade = softmax.fade[comptime![i / 2 % 2]];
                gpu_asm!("mul.f32 sum{i}, sum{i}, {};", in(_) fade, options(nomem));
            }
        }
        gpu_asm!("wgmma.wait_group.sync.aligned 0;");
        set_named("weight", &packed(&own, spec.keys), weights);
    }
    // The second warpgroup's last hand-over says that the last values are there.
    if UNIT_POS < 128 {
        gpu_asm!("bar.sync 1, 256;");
    }
    start_sums(memory, tiles - 1, spec);
    // The last turn started a copy of zeros.
    gpu_asm!("wgmma.wait_group.sync.aligned 0; cp.async.wait_all;");
    write_out(operands, table, &work, &softmax, &read_named("sum", sums), partial, sink, spec);
}
