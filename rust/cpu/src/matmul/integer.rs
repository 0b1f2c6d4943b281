//! The kernel for quantized weights: exact integer sums within a group, f32 sums across groups.

use cuca_graph::format::CHUNK;

use super::rounding::{Rounded, WORDS};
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

/// What the kernel must know of a format.
#[derive(Clone, Copy)]
pub struct Shape {
    /// That `code + zero` takes. With 8, a level that is not [`Simd::UNSIGNED`] gets `code` itself.
    pub bits: u32,
    pub zero: i32,
    /// Weights that share a scale: 16 or 32.
    pub group: usize,
    pub offset: bool,
}

pub trait Shaped {
    const SHAPE: Shape;
}

/// A shape that several formats share; their zeros are in the activations.
pub struct Shared<const BITS: u32, const GROUP: usize, const OFFSET: bool>;

impl<const BITS: u32, const GROUP: usize, const OFFSET: bool> Shaped
    for Shared<BITS, GROUP, OFFSET>
{
    const SHAPE: Shape = Shape { bits: BITS, zero: 0, group: GROUP, offset: OFFSET };
}

/// Adds a chunk of `P` panels times a chunk of `T` tokens to `sums`. Every path goes through here,
/// so all round alike.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn accumulate<S: Simd, K: Shaped, const P: usize, const T: usize>(
    simd: S,
    weights: &[Chunk<S>; P],
    x: [&Rounded; T],
    sums: &mut [[S::Floats; P]; T],
) {
    let quads = K::SHAPE.group / 4;
    // The quads whose products 16 bits can hold.
    let run = if S::SHORT_SUMS { (128 >> K::SHAPE.bits).clamp(1, quads) } else { quads };
    for group in 0..CHUNK / K::SHAPE.group {
        let mut totals = [[simd.ints(0); P]; T];
        if const { !K::SHAPE.offset && (K::SHAPE.bits < 8 || !S::SHORT_SUMS) } {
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
                            simd.dot(K::SHAPE.bits, partial[t][p], weights[p].quads[quad], four);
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
                if K::SHAPE.offset {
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

/// The fastest that holds the shape's codes.
pub fn kernel<S: Simd>(shape: Shape) -> Kernel<S> {
    if const { S::SHORT_SUMS } {
        match (shape.bits, shape.group, shape.offset) {
            (..=4, 32, false) => return tiles::<S, Shared<4, 32, false>>,
            (5, 32, false) => return tiles::<S, Shared<5, 32, false>>,
            (..=7, 32, false) => return tiles::<S, Shared<7, 32, false>>,
            (..=4, 32, true) => return tiles::<S, Shared<4, 32, true>>,
            (5, 32, true) => return tiles::<S, Shared<5, 32, true>>,
            (..=6, 16, false) => return tiles::<S, Shared<6, 16, false>>,
            (7, 16, false) => return tiles::<S, Shared<7, 16, false>>,
            (..=5, 16, true) => return tiles::<S, Shared<5, 16, true>>,
            _ => {}
        }
    }
    match (shape.group, shape.offset) {
        (32, false) => tiles::<S, Shared<8, 32, false>>,
        (32, true) => tiles::<S, Shared<8, 32, true>>,
        (_, false) => tiles::<S, Shared<8, 16, false>>,
        (_, true) => tiles::<S, Shared<8, 16, true>>,
    }
}

pub fn tiles<S: Simd, K: Shaped>(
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
            tile::<S, K, 6>(simd, weights, &x, token, sums, stride)
        } else if const { S::TOKENS >= 3 } && left >= 3 {
            tile::<S, K, 3>(simd, weights, &x, token, sums, stride)
        } else {
            tile::<S, K, 1>(simd, weights, &x, token, sums, stride)
        };
    }
}

/// Does `T` tokens from `first` on, and returns `T`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn tile<S: Simd, K: Shaped, const T: usize>(
    simd: S,
    weights: &[[Chunk<S>; PANELS]],
    x: &Inputs,
    first: usize,
    out: &mut [f32],
    stride: usize,
) -> usize {
    assert!((T - 1) * stride + PANELS * S::LANES <= out.len());
    assert!(weights.len() * WORDS <= x.table.width);
    let out = out.as_mut_ptr();
    // SAFETY: the assertions bound `out` and each row's chunks, and any bits are a chunk.
    vectorized!(simd, unsafe {
        let mut rows = [std::ptr::null::<Rounded>(); T];
        let mut sums = [[simd.floats(0.0); PANELS]; T];
        for t in 0..T {
            rows[t] = x.row(first + t).as_ptr().cast();
            for p in 0..PANELS {
                sums[t][p] = simd.load(out.add(t * stride + p * S::LANES));
            }
        }
        for (index, weights) in weights.iter().enumerate() {
            let chunks = rows.map(
                #[inline(always)]
                |row| &*row.add(index),
            );
            accumulate::<S, K, PANELS, T>(simd, weights, chunks, &mut sums);
        }
        for t in 0..T {
            for p in 0..PANELS {
                simd.store(out.add(t * stride + p * S::LANES), sums[t][p]);
            }
        }
    });
    T
}
