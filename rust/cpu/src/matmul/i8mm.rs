//! Prompts at the level `i8mm`, where one instruction multiplies 2 tokens by 2 rows over 8 weights.
//!
//! A tile is 3 pairs of tokens by 8 rows. A vector of sums is a square, [2 tokens, 2 rows], and each
//! of its lanes takes the steps that it would at the level `neon`, so the two give the same bits.
//! Weights are paired up once for all the tokens, in runs that stay in the first-level cache.

use std::any::Any;
use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::{MaybeUninit, transmute};

use cuca_graph::format::CHUNK;

use super::integer::{Chunk, Kernel, Shaped, Shared, tiles};
use super::reader::Routines;
use super::rounding::{Rounded, WORDS};
use super::{Inputs, PANELS};
use crate::simd::Simd;
use crate::simd::neon::{Floats, Ints, Neon};

/// Pairs of rows in a tile.
const SQUARES: usize = 2 * PANELS;
/// Chunks that are paired up at a time: 12 KiB.
const RUN: usize = 32;

/// Changes nothing at another level.
pub fn sped_up<S: Simd>(simd: S, mut routines: Routines<S>) -> Routines<S> {
    let has_i8mm = (&simd as &dyn Any).downcast_ref::<Neon>().is_some_and(|simd| simd.has_i8mm());
    if let Some(own) = (&mut routines as &mut dyn Any).downcast_mut::<Routines<Neon>>()
        && has_i8mm
    {
        own.kernel = match (own.rounding.group, own.rounding.offset) {
            (32, false) => kernel::<Shared<8, 32, false>> as Kernel<Neon>,
            (32, true) => kernel::<Shared<8, 32, true>>,
            (_, false) => kernel::<Shared<8, 16, false>>,
            (_, true) => kernel::<Shared<8, 16, true>>,
        };
    }
    routines
}

/// A chunk of a tile's rows, by pairs of rows.
struct Paired {
    /// For each 8 weights: those of one row, then those of the other.
    codes: [[uint32x4_t; SQUARES]; CHUNK / 8],
    /// For each group: the two rows' values, twice.
    scales: [[float32x4_t; SQUARES]; 2],
    offsets: [[float32x4_t; SQUARES]; 2],
}

fn kernel<K: Shaped>(
    simd: Neon,
    weights: &[[Chunk<Neon>; PANELS]],
    x: Inputs,
    sums: &mut [f32],
    stride: usize,
) {
    assert!(simd.has_i8mm());
    let even = x.count() / 2 * 2;
    // SAFETY: by the assertion.
    unsafe { pairs_of_tokens::<K>(weights, &x, even, sums, stride) };
    if even < x.count() {
        let last = Inputs { rows: x.rows.part(even..even + 1), ..x };
        tiles::<Neon, K>(simd, weights, last, &mut sums[even * stride..], stride);
    }
}

/// The first `count` tokens, an even number.
#[target_feature(enable = "neon,i8mm")]
fn pairs_of_tokens<K: Shaped>(
    weights: &[[Chunk<Neon>; PANELS]],
    x: &Inputs,
    count: usize,
    sums: &mut [f32],
    stride: usize,
) {
    let mut room = [const { MaybeUninit::uninit() }; RUN];
    for (number, run) in weights.chunks(RUN).enumerate().filter(|_| count > 0) {
        for (place, chunk) in room.iter_mut().zip(run) {
            place.write(paired(chunk));
        }
        // SAFETY: just that many were written.
        let run = unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), run.len()) };
        let (x, mut token) = (x.columns(number * RUN * WORDS, run.len() * WORDS), 0);
        while token < count {
            let sums = &mut sums[token * stride..];
            token += match count - token {
                6.. => tile::<K, 3>(run, &x, token, sums, stride),
                _ => tile::<K, 1>(run, &x, token, sums, stride),
            };
        }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn paired(panels: &[Chunk<Neon>; PANELS]) -> Paired {
    let codes = |eighth: usize, square: usize| {
        let quads = &panels[square / 2].quads[2 * eighth..];
        // SAFETY: `Ints` is transparent.
        let [a, b] = [0, 1].map(|quad| unsafe { transmute::<Ints, uint32x4_t>(quads[quad]) });
        [vzip1q_u32(a, b), vzip2q_u32(a, b)][square % 2]
    };
    let twice = |rows: Floats, square: usize| {
        // SAFETY: `Floats` is transparent.
        let rows = unsafe { transmute::<Floats, float32x4_t>(rows) };
        halves(rows, rows)[square % 2]
    };
    use std::array::from_fn as each;
    Paired {
        codes: each(|eighth| each(|square| codes(eighth, square))),
        scales: each(|group| each(|square| twice(panels[square / 2].scales[group], square))),
        offsets: each(|group| each(|square| twice(panels[square / 2].offsets[group], square))),
    }
}

/// The low halves of both side by side, and the high halves. It turns two tokens' sums of 4 rows
/// into two squares, and back.
#[inline]
#[target_feature(enable = "neon")]
fn halves(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
    let (a, b) = (vreinterpretq_u64_f32(a), vreinterpretq_u64_f32(b));
    [vreinterpretq_f32_u64(vzip1q_u64(a, b)), vreinterpretq_f32_u64(vzip2q_u64(a, b))]
}

/// Adds [2, 8] signed bytes times the transpose of [2, 8] more. Stable Rust lacks the intrinsic.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn multiply_add(mut square: uint32x4_t, tokens: uint32x4_t, rows: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only the registers named.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) square, in(vreg) tokens, in(vreg) rows,
            options(pure, nomem, nostack, preserves_flags));
    }
    square
}

/// Does `P` pairs of tokens from `first` on, and returns how many tokens those are.
#[inline]
#[target_feature(enable = "neon,i8mm")]
#[allow(clippy::needless_range_loop)]
fn tile<K: Shaped, const P: usize>(
    weights: &[Paired],
    x: &Inputs,
    first: usize,
    out: &mut [f32],
    stride: usize,
) -> usize {
    let place = |token: usize, panel: usize| token * stride + 4 * panel;
    let rows: [[&[Rounded]; 2]; P] = std::array::from_fn(|pair| {
        [0, 1].map(|t| &bytemuck::cast_slice(x.row(first + 2 * pair + t))[..weights.len()])
    });
    let mut sums = [[vdupq_n_f32(0.0); SQUARES]; P];
    for pair in 0..P {
        for panel in 0..PANELS {
            // SAFETY: the slice has 4 values.
            let load = |t| unsafe { vld1q_f32(out[place(2 * pair + t, panel)..][..4].as_ptr()) };
            [sums[pair][2 * panel], sums[pair][2 * panel + 1]] = halves(load(0), load(1));
        }
    }
    for (index, weights) in weights.iter().enumerate() {
        accumulate::<K, P>(weights, rows.map(|[a, b]| [&a[index], &b[index]]), &mut sums);
    }
    for pair in 0..P {
        for panel in 0..PANELS {
            let tokens = halves(sums[pair][2 * panel], sums[pair][2 * panel + 1]);
            for t in 0..2 {
                // SAFETY: the slice has 4 values.
                unsafe {
                    vst1q_f32(out[place(2 * pair + t, panel)..][..4].as_mut_ptr(), tokens[t])
                };
            }
        }
    }
    2 * P
}

/// As [`super::integer::accumulate`], for `P` pairs of tokens.
#[inline]
#[target_feature(enable = "neon,i8mm")]
#[allow(clippy::needless_range_loop)]
fn accumulate<K: Shaped, const P: usize>(
    weights: &Paired,
    x: [[&Rounded; 2]; P],
    sums: &mut [[float32x4_t; SQUARES]; P],
) {
    let by_token = |[first, second]: [u32; 2]| vcombine_u32(vdup_n_u32(first), vdup_n_u32(second));
    let eighths = K::SHAPE.group / 8;
    for group in 0..CHUNK / K::SHAPE.group {
        let terms = |pair: usize| by_token(x[pair].map(|x| x.terms[group]));
        let mut totals = [[vdupq_n_u32(0); SQUARES]; P];
        for pair in (0..P).filter(|_| !K::SHAPE.offset) {
            totals[pair] = [terms(pair); SQUARES];
        }
        for step in 0..eighths {
            let eighth = group * eighths + step;
            // SAFETY: the slice has 2 words.
            let load = |x: &Rounded| unsafe { vld1_u32(x.quads[2 * eighth..][..2].as_ptr()) };
            for pair in 0..P {
                let tokens = vcombine_u32(load(x[pair][0]), load(x[pair][1]));
                for (total, &rows) in totals[pair].iter_mut().zip(&weights.codes[eighth]) {
                    *total = multiply_add(*total, tokens, rows);
                }
            }
        }
        for pair in 0..P {
            let x_scales = vreinterpretq_f32_u32(by_token(x[pair].map(|x| x.scale.to_bits())));
            for (square, sum) in sums[pair].iter_mut().enumerate() {
                let total = vcvtq_f32_s32(vreinterpretq_s32_u32(totals[pair][square]));
                *sum = vfmaq_f32(*sum, total, vmulq_f32(weights.scales[group][square], x_scales));
                if K::SHAPE.offset {
                    let x_totals = vreinterpretq_f32_u32(terms(pair));
                    *sum = vfmaq_f32(*sum, weights.offsets[group][square], x_totals);
                }
            }
        }
    }
}
