//! A run in shared memory.
//!
//! A *tile* is [16, 16] halves, as the four words of the left side of `mma`: each word of the 32 lanes in
//! turn. Where its columns are rows of the state, lane `4g + c` has `4c..4c + 4` of them in place of
//! `2c`, `2c + 1`, `2c + 8` and `2c + 9`. No sum over them minds the order, and memory is read in fours.

use cubecl::prelude::*;

use super::{COLUMNS, RUN};
use crate::ops::common::ptx::{load_matrices, mma, quad_of};
use crate::ops::common::{Floats, Quad};
use crate::weights::reader::pack;

const TILE: u32 = 512;
/// Bytes from one token's values to the next's. The four spare floats spread them over the banks.
pub const PITCH: u32 = 4 * (COLUMNS as u32 + 4);

/// A token's four factors: `D(-1, i)`, `D(i, last)`, the binary logarithm of the first, and beta.
pub const BEFORE: usize = 0;
pub const AFTER: usize = 1;
pub const LOGARITHM: usize = 2;
pub const BETA: usize = 3;

/// The bytes at which a stage has its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Sixteens in a head.
    pub steps: usize,
}

impl Layout {
    /// A tile of [token, row of the state], as unit vectors.
    pub fn keys(&self, step: usize) -> u32 {
        TILE * step as u32
    }

    pub fn queries(&self, step: usize) -> u32 {
        self.keys(self.steps + step)
    }

    /// The tile of `(I + A)⁻¹`. Before that, `A` lies here as floats, and over the next tile.
    pub fn inverse(&self) -> u32 {
        self.queries(self.steps)
    }

    /// The tile of `D(j, i) q(i)·k(j)` at [i, j], for `j <= i`.
    pub fn scores(&self) -> u32 {
        self.inverse() + TILE
    }

    /// [token, column] floats: `beta v`, which the results then replace.
    pub fn values(&self) -> u32 {
        self.scores() + TILE
    }

    pub fn factors(&self) -> u32 {
        self.values() + RUN as u32 * PITCH
    }

    /// The largest magnitude among the values.
    pub fn peak(&self) -> u32 {
        self.factors() + 16 * RUN as u32
    }

    pub fn bytes(&self) -> u32 {
        self.peak() + 16
    }
}

#[cube]
pub fn store_float(address: u32, #[comptime] bytes: u32, value: f32) {
    gpu_asm!("st.shared.f32 [{}+{bytes}], {};", in(_) u32::reinterpret(address), in(_) f32::reinterpret(value));
}

#[cube]
pub fn load_four(address: u32, #[comptime] bytes: u32) -> Floats {
    let four: Floats;
    gpu_asm!("ld.shared.v4.f32 {}, [{}+{bytes}];", out(_) four, in(_) u32::reinterpret(address));
    four
}

#[cube]
pub fn store_word(address: u32, #[comptime] bytes: u32, word: u32) {
    gpu_asm!(
        "st.shared.b32 [{}+{bytes}], {};",
        in(_) u32::reinterpret(address), in(_) u32::reinterpret(word),
    );
}

#[cube]
pub fn store_tile(stage: u32, #[comptime] at: u32, tile: Quad) {
    #[unroll]
    for word in 0..4usize {
        store_word(
            stage + UNIT_POS % 32 * 4,
            comptime![at + 128 * word as u32],
            tile.extract(word),
        );
    }
}

/// A tile, or its transpose, as the right side of a product.
#[cube]
pub fn load_right(stage: u32, #[comptime] at: u32, #[comptime] transpose: bool) -> Quad {
    let lane = UNIT_POS % 32;
    let row = if transpose { lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16 } else { lane };
    load_matrices(stage + 16 * row + at, comptime![!transpose])
}

/// A tile's transpose, as the right side of a product.
#[cube]
pub fn transposed(tile: Quad) -> Quad {
    quad_of(tile.extract(0usize), tile.extract(2usize), tile.extract(1usize), tile.extract(3usize))
}

/// Eight sums from `at` on, which are a [16, 16] product, as a tile.
#[cube]
pub fn tile_of(sums: &Array<f32>, #[comptime] at: usize) -> Quad {
    quad_of(
        pack(sums[at], sums[comptime![at + 1]]),
        pack(sums[comptime![at + 2]], sums[comptime![at + 3]]),
        pack(sums[comptime![at + 4]], sums[comptime![at + 5]]),
        pack(sums[comptime![at + 6]], sums[comptime![at + 7]]),
    )
}

/// Adds a [16, 16] product to the eight sums from `at` on.
#[cube]
pub fn add_product(left: Quad, right: Quad, sums: &mut Array<f32>, #[comptime] at: usize) {
    mma(left, right.extract(0usize), right.extract(1usize), sums, at);
    mma(left, right.extract(2usize), right.extract(3usize), sums, comptime![at + 4]);
}

/// Sum `i` of lane `4g + c` is in row `g + down(i)` and column `2c + across(i)`.
pub fn down(i: usize) -> u32 {
    (i / 2 % 2 * 8) as u32
}

pub fn across(i: usize) -> u32 {
    (i / 4 * 8 + i % 2) as u32
}

/// The factors of the token in whose column the lane's sum `i` is, for each of the eight.
#[cube]
pub fn column_factors(stage: u32, #[comptime] layout: Layout) -> Array<Floats> {
    let mut factors = Array::<Floats>::new(8usize);
    #[unroll]
    for i in 0..8usize {
        if comptime![down(i) == 0] {
            let at = comptime![layout.factors() + 16 * across(i)];
            factors[i] = load_four(stage + UNIT_POS % 4 * 32, at);
        } else {
            factors[i] = factors[comptime![i - 2]];
        }
    }
    factors
}
