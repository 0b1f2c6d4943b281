//! What a reader of quantized blocks provides, and the three loops that are built around it.

use cuca_graph::format::CHUNK;

use super::PANELS;
use super::few::{self, Few};
use super::integer::{self, Chunk, Kernel, Shaped, accumulate};
use super::panel::Panel;
use super::rounding::{Rounded, Rounding};
use crate::simd::{Simd, vectorized};

/// 1 in each byte.
pub const ONES: u32 = 0x0101_0101;

pub trait Reader: Shaped {
    /// In a block.
    const BYTES: usize;
    const CHUNKS: usize;

    /// Hands `take` each of a block's `CHUNKS` chunks, in order, with its index.
    fn block<S: Simd>(block: Panel<S>, codebook: &[u32], take: impl FnMut(usize, Chunk<S>));
}

type Unpack<S> = fn(Panel<S>, &[u32], &mut [[Chunk<S>; PANELS]], usize);
pub type Single<S> = fn(Panel<S>, &[u32], &[Rounded]) -> <S as Simd>::Floats;
pub type Several<S> = fn(Panel<S>, &[u32], &Few, (&mut [f32], usize));

/// A format's code at one level.
pub struct Routines<S: Simd> {
    #[cfg(target_arch = "x86_64")]
    pub shape: integer::Shape,
    pub rounding: Rounding,
    /// Fills one of the panels of each chunk.
    pub unpack: Unpack<S>,
    pub kernel: Kernel<S>,
    /// A panel times one token, straight from the file's bytes.
    pub single: Option<Single<S>>,
    /// Likewise for a few. It sets their sums, which are the given stride apart.
    pub several: Option<Several<S>>,
}

impl<S: Simd> Routines<S> {
    pub fn of<R: Reader>() -> Self {
        const { assert!(S::FEW <= few::MOST) };
        let shape = R::SHAPE;
        let zero = if shape.bits == 8 && !S::UNSIGNED { 0 } else { shape.zero };
        Self {
            #[cfg(target_arch = "x86_64")]
            shape,
            rounding: Rounding { group: shape.group, offset: shape.offset, zero, chunks: 1 },
            unpack: unpack::<S, R>,
            kernel: integer::kernel(shape),
            // Where tiles have one token, arithmetic is so slow that a second path would not pay.
            single: if const { S::TOKENS > 1 } { Some(single::<S, R>) } else { None },
            several: if const { S::FEW > 1 } { Some(several::<S, R>) } else { None },
        }
    }
}

/// Hands `take` chunks `0..count`.
#[inline(always)]
pub fn read<S: Simd, R: Reader>(
    panel: Panel<S>,
    codebook: &[u32],
    count: usize,
    mut take: impl FnMut(usize, Chunk<S>),
) {
    for (number, block) in panel.blocks(count / R::CHUNKS, R::BYTES).enumerate() {
        R::block(
            block,
            codebook,
            #[inline(always)]
            |index, chunk| {
                assert!(index < R::CHUNKS);
                take(number * R::CHUNKS + index, chunk);
                block.prefetch(index, R::BYTES.div_ceil(R::CHUNKS));
            },
        );
    }
}

fn unpack<S: Simd, R: Reader>(
    panel: Panel<S>,
    codebook: &[u32],
    out: &mut [[Chunk<S>; PANELS]],
    lane: usize,
) {
    vectorized!(panel.simd, {
        let (panel, lane, groups) = (panel, lane % PANELS, CHUNK / R::SHAPE.group);
        let out = &mut *out;
        read::<S, R>(
            panel,
            codebook,
            out.len(),
            #[inline(always)]
            |index, chunk| {
                // SAFETY: `read` stays below the count.
                let out = unsafe { &mut out.get_unchecked_mut(index)[lane] };
                out.quads = chunk.quads;
                out.scales[..groups].copy_from_slice(&chunk.scales[..groups]);
                if R::SHAPE.offset {
                    out.offsets[..groups].copy_from_slice(&chunk.offsets[..groups]);
                }
            },
        )
    })
}

fn single<S: Simd, R: Reader>(panel: Panel<S>, codebook: &[u32], x: &[Rounded]) -> S::Floats {
    vectorized!(panel.simd, {
        let (simd, x, mut sums) = (panel.simd, x, [[panel.simd.floats(0.0)]]);
        read::<S, R>(
            panel,
            codebook,
            x.len(),
            #[inline(always)]
            |index, chunk| {
                // SAFETY: `read` stays below the count.
                let x = unsafe { x.get_unchecked(index) };
                accumulate::<S, R, 1, 1>(simd, &[chunk], [x], &mut sums);
            },
        );
        sums[0][0]
    })
}

fn several<S: Simd, R: Reader>(
    panel: Panel<S>,
    codebook: &[u32],
    x: &Few,
    (out, stride): (&mut [f32], usize),
) {
    vectorized!(panel.simd, {
        let (simd, x) = (panel.simd, x);
        let sums = &mut [[[simd.floats(0.0)]]; few::MOST][..x.count()];
        read::<S, R>(
            panel,
            codebook,
            x.chunks(),
            #[inline(always)]
            // SAFETY: `read` stays below the count.
            |index, chunk| unsafe {
                x.each(
                    index,
                    sums,
                    #[inline(always)]
                    |[x], sum| accumulate::<S, R, 1, 1>(simd, &[chunk], [x], sum),
                );
            },
        );
        for (token, sum) in sums.iter().enumerate() {
            simd.set(&mut out[token * stride..], 0, sum[0][0]);
        }
    })
}
