//! The kernel for quantized weights: exact integer sums within a group, f32 sums across groups.

use cuca_graph::format::CHUNK;

use super::rounding::{Rounded, Rounding};
use super::{Inputs, PANELS};
use crate::simd::{Simd, vectorized};

/// 32 weights of each row of a panel: `scale * (code - zero) + offset`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Chunk<S: Simd> {
    /// Four codes in each lane.
    pub quads: [S::Ints; CHUNK / 4],
    /// For each group; a format with one leaves the second unread.
    pub scales: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

/// Adds a chunk of `P` panels times a chunk of `T` tokens to `sums`. Every path goes through here,
/// so all round alike. Codes have `BITS` bits.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn accumulate<
    S: Simd,
    const BITS: u32,
    const GROUP: usize,
    const OFFSET: bool,
    const P: usize,
    const T: usize,
>(
    simd: S,
    weights: &[Chunk<S>; P],
    x: [&Rounded; T],
    sums: &mut [[S::Floats; P]; T],
) {
    let quads = GROUP / 4;
    // The quads whose products 16 bits can hold.
    let run = if S::SHORT_SUMS { (128 >> BITS).clamp(1, quads) } else { quads };
    for group in 0..CHUNK / GROUP {
        let mut totals = [[simd.ints(0); P]; T];
        if !OFFSET && (BITS < 8 || !S::SHORT_SUMS) {
            for t in 0..T {
                totals[t] = [simd.ints(x[t].terms[group]); P];
            }
        }
        for part in 0..quads / run {
            let mut partial = if S::SHORT_SUMS { [[simd.ints(0); P]; T] } else { totals };
            for step in 0..run {
                let quad = group * quads + part * run + step;
                for t in 0..T {
                    let four = simd.ints(x[t].quads[quad]);
                    for p in 0..P {
                        partial[t][p] =
                            simd.dot::<BITS>(partial[t][p], weights[p].quads[quad], four);
                    }
                }
            }
            for t in 0..T {
                for p in 0..P {
                    let wide = simd.widen(partial[t][p]);
                    totals[t][p] = if S::SHORT_SUMS { totals[t][p] + wide } else { wide };
                }
            }
        }
        for t in 0..T {
            for p in 0..P {
                let scale = weights[p].scales[group] * simd.floats(x[t].scale);
                sums[t][p] = simd.mul_add(simd.convert(totals[t][p]), scale, sums[t][p]);
                if OFFSET {
                    let total = simd.floats(f32::from_bits(x[t].terms[group]));
                    sums[t][p] = simd.mul_add(weights[p].offsets[group], total, sums[t][p]);
                }
            }
        }
    }
}

/// Adds unpacked weights times every token's [`Rounded`] chunks to `sums`, whose rows, one a token,
/// are the given stride apart.
pub type Kernel<S> = fn(S, &[[Chunk<S>; PANELS]], Inputs, &mut [f32], usize);

/// The fastest that holds codes of `bits` bits.
pub fn kernel<S: Simd>(bits: u32, rounding: Rounding) -> Kernel<S> {
    if const { S::SHORT_SUMS } {
        match (bits, rounding.group, rounding.offset) {
            (..=4, 32, false) => return tiles::<S, 4, 32, false>,
            (5, 32, false) => return tiles::<S, 5, 32, false>,
            (..=7, 32, false) => return tiles::<S, 7, 32, false>,
            (..=4, 32, true) => return tiles::<S, 4, 32, true>,
            (5, 32, true) => return tiles::<S, 5, 32, true>,
            (..=6, 16, false) => return tiles::<S, 6, 16, false>,
            (7, 16, false) => return tiles::<S, 7, 16, false>,
            (..=5, 16, true) => return tiles::<S, 5, 16, true>,
            _ => {}
        }
    }
    match (rounding.group, rounding.offset) {
        (32, false) => tiles::<S, 8, 32, false>,
        (32, true) => tiles::<S, 8, 32, true>,
        (_, false) => tiles::<S, 8, 16, false>,
        (_, true) => tiles::<S, 8, 16, true>,
    }
}

fn tiles<S: Simd, const BITS: u32, const GROUP: usize, const OFFSET: bool>(
    simd: S,
    weights: &[[Chunk<S>; PANELS]],
    x: Inputs,
    sums: &mut [f32],
    stride: usize,
) {
    let mut token = 0;
    while token < x.count() {
        let (left, sums) = (x.count() - token, &mut sums[token * stride..]);
        token += if const { S::TOKENS >= 6 } && left >= 6 {
            tile::<S, BITS, GROUP, OFFSET, 6>(simd, weights, &x, token, sums, stride)
        } else if const { S::TOKENS >= 4 } && left >= 4 {
            tile::<S, BITS, GROUP, OFFSET, 4>(simd, weights, &x, token, sums, stride)
        } else if const { S::TOKENS >= 2 } && left >= 2 {
            tile::<S, BITS, GROUP, OFFSET, 2>(simd, weights, &x, token, sums, stride)
        } else {
            tile::<S, BITS, GROUP, OFFSET, 1>(simd, weights, &x, token, sums, stride)
        };
    }
}

/// Does `T` tokens from `first` on, and returns `T`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn tile<S: Simd, const BITS: u32, const GROUP: usize, const OFFSET: bool, const T: usize>(
    simd: S,
    weights: &[[Chunk<S>; PANELS]],
    x: &Inputs,
    first: usize,
    out: &mut [f32],
    stride: usize,
) -> usize {
    assert!((T - 1) * stride + PANELS * S::LANES <= out.len());
    let out = out.as_mut_ptr();
    vectorized!(simd, {
        let mut rows: [&[Rounded]; T] = [&[]; T];
        let mut sums = [[simd.floats(0.0); PANELS]; T];
        for t in 0..T {
            rows[t] = &bytemuck::cast_slice(x.row(first + t))[..weights.len()];
            for p in 0..PANELS {
                // SAFETY: within `out`, by the assertion.
                sums[t][p] = unsafe { simd.load(out.add(t * stride + p * S::LANES)) };
            }
        }
        for (index, weights) in weights.iter().enumerate() {
            let mut chunks = [&rows[0][index]; T];
            for t in 0..T {
                // SAFETY: each row was cut to the length of `weights`.
                chunks[t] = unsafe { rows[t].get_unchecked(index) };
            }
            accumulate::<S, BITS, GROUP, OFFSET, PANELS, T>(simd, weights, chunks, &mut sums);
        }
        for t in 0..T {
            for p in 0..PANELS {
                // SAFETY: as for the load.
                unsafe { simd.store(out.add(t * stride + p * S::LANES), sums[t][p]) };
            }
        }
    });
    T
}
