//! How keys and values lie in their pages. Each has a buffer of [page, K/V head] blocks.
//!
//! A block is [64 positions, padded head size] halves. In a quantized cache it is as many bytes,
//! and then for each position a half for every 32 columns, filled up to whole words. A latent cache has
//! only the keys' buffer, which also serves as its values'.

use cubecl::prelude::*;
use cuca_graph::PAGE;
use half::f16;

use super::heads::Shape;
use crate::ops::common::math::{exchange, team_max};
use crate::ops::common::{Pair, Quad};
use crate::weights::reader::pack;

/// Words that one head of one position takes.
pub fn head_words(size: usize, quantized: bool) -> usize {
    cuca_graph::Cache::head_words(size, quantized)
}

/// Keys or values: as quads, or if quantized as words. The other buffer is a placeholder.
#[derive(CubeLaunch, CubeType)]
pub struct Store {
    pub quads: Box<[Quad]>,
    pub words: Box<[u32]>,
}

#[derive(CubeLaunch, CubeType)]
pub struct Cache {
    pub keys: Store,
    pub values: Store,
}

/// The row of a cache that holds a position.
#[cube]
pub fn cache_row(page: u32, kv_head: usize, position: usize, #[comptime] shape: Shape) -> usize {
    (page as usize * shape.kv_heads + kv_head) * PAGE + position % PAGE
}

/// The words at which a quantized row's codes and its scales start.
#[cube]
pub fn quantized_row(row: usize, #[comptime] shape: Shape) -> (usize, usize) {
    let (codes, all) = comptime![(shape.pitch() / 4, head_words(shape.pitch(), true))];
    let block = row / PAGE * comptime![PAGE * all];
    (
        block + row % PAGE * codes,
        block + comptime![PAGE * codes] + row % PAGE * comptime![all - codes],
    )
}

/// Starts loading columns `8 * eight..` of a row, for [`widen`].
#[cube]
pub fn load_eight(store: &Store, row: usize, eight: usize, #[comptime] shape: Shape) -> Quad {
    if shape.quantized {
        let (codes, scales) = quantized_row(row, shape);
        let mut loaded = Quad::new(store.words[codes + 2 * eight]);
        loaded.insert(1usize, store.words[codes + 2 * eight + 1]);
        loaded.insert(2usize, store.words[scales + eight / 8]);
        loaded.insert(3usize, (eight / 4 % 2 * 16) as u32);
        loaded
    } else {
        store.quads[row * comptime![shape.pitch() / 8] + eight]
    }
}

/// The eight halves that [`load_eight`] loaded.
#[cube]
pub fn widen(loaded: Quad, #[comptime] shape: Shape) -> Quad {
    if shape.quantized {
        let scale = (loaded.extract(2usize) >> loaded.extract(3usize)) & 0xffffu32;
        let (scale, mut eight) = (Pair::reinterpret(scale * 0x0001_0001u32), Quad::empty());
        #[unroll]
        for i in 0..4usize {
            // As `reader::halves` does, for which each four codes lie in the order 0 2 1 3.
            let codes =
                (loaded.extract(comptime![i / 2]) >> comptime![i as u32 % 2 * 8]) & 0x00ff_00ffu32;
            let exact =
                Pair::reinterpret(codes ^ 0x6480_6480u32) - Pair::new(f16::cast_from(1152.0f32));
            eight.insert(i, u32::reinterpret(exact * scale));
        }
        eight
    } else {
        loaded
    }
}

/// Stores what `heads::head` gave, as row `row` of halves.
#[cube]
pub fn store_halves(
    values: &Array<f32>,
    out: &mut [u32],
    row: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) {
    let words = comptime![shape.padded() / 2];
    for i in 0..comptime![shape.lane_pairs(lanes)] {
        let pair = i * lanes + UNIT_POS as usize % lanes;
        if pair < words {
            out[row * words + pair] = pack(values[2 * i], values[2 * i + 1]);
        }
    }
}

/// Rounds what `heads::head` gave to 8 bits, 64 columns at a time.
#[cube]
fn store_codes(
    values: &Array<f32>,
    out: &mut [u32],
    row: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) {
    let (lane, pairs) = (UNIT_POS as usize % lanes, comptime![shape.lane_pairs(lanes)]);
    let (codes, scales) = quantized_row(row, shape);
    for word in 0..comptime![shape.padded().div_ceil(64)] {
        // As integers, magnitudes rank a NaN highest, so it reaches the scale.
        let (mut low, mut high) = (0x0d00_0000u32.runtime(), 0x0d00_0000u32.runtime());
        #[unroll]
        for i in 0..comptime![32 / lanes] {
            let own = min(word * comptime![32 / lanes] + i, comptime![pairs - 1]);
            let pair = own * lanes + lane;
            let peak = max(
                u32::reinterpret(values[2 * own]) & 0x7fff_ffffu32,
                u32::reinterpret(values[2 * own + 1]) & 0x7fff_ffffu32,
            );
            low = max(low, select(pair / 16 == 2 * word, peak, 0u32));
            high = max(high, select(pair / 16 == 2 * word + 1, peak, 0u32));
        }
        let (low, high) = (
            f32::reinterpret(team_max::<u32>(low, lanes)),
            f32::reinterpret(team_max::<u32>(high, lanes)),
        );
        #[unroll]
        for i in 0..comptime![32 / lanes] {
            let wanted = word * comptime![32 / lanes] + i;
            let (own, pair) = (min(wanted, comptime![pairs - 1]), wanted * lanes + lane);
            let (inverse, mut both) =
                (127.0f32 / select(pair % 32 < 16, low, high), 0u32.runtime());
            #[unroll]
            for j in 0..2usize {
                // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
                let code = fma(values[2 * own + j], inverse, 12_582_912.0f32);
                both |= (u32::reinterpret(code) & 255u32) << comptime![16 * j as u32];
            }
            let four = both | (exchange::<u32>(both, 0u32) << 8u32);
            if (lane % 2 == 0) & (pair < comptime![shape.padded() / 2]) {
                out[codes + pair / 2] = four;
            }
        }
        if lane == 0 {
            out[scales + word] = pack(low / 127.0f32, high / 127.0f32);
        }
    }
}

/// Stores what `heads::head` gave, as a row of a cache.
#[cube]
pub fn store_row(
    values: &Array<f32>,
    out: &mut [u32],
    row: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) {
    if shape.quantized {
        store_codes(values, out, row, shape, lanes);
    } else {
        store_halves(values, out, row, shape, lanes);
    }
}
