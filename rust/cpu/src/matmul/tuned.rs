//! Readers written out for the commonest formats. They give the same bits as the generic one.

use cuca_graph::Format;
use cuca_graph::format::CHUNK;

use super::PANELS;
use super::generic::{ONES, spread};
use super::integer::{Chunk, accumulate};
use super::panel::Panel;
use super::rounding::Rounded;
use crate::simd::{Simd, vectorized};

const NIBBLES: u32 = 0x0f0f_0f0f;

/// A format's two entry points.
pub struct Tuned<S: Simd> {
    /// Fills one of the panels of each chunk.
    pub unpack: fn(Panel<S>, &mut [[Chunk<S>; PANELS]], usize),
    /// A panel times one token, straight from the file's bytes.
    pub single: fn(Panel<S>, &[Rounded]) -> S::Floats,
}

impl<S: Simd> Tuned<S> {
    pub fn find(format: &Format) -> Option<Self> {
        // Where tiles have one token, arithmetic is so slow that a faster reader would not show.
        if const { S::TOKENS == 1 } {
            return None;
        }
        Some(match format.name {
            "Q4_0" => Self::of::<Q4_0, 4, 32, false>(),
            "Q5_0" => Self::of::<Q5_0, 5, 32, false>(),
            "Q8_0" => Self::of::<Q8_0, 8, 32, false>(),
            "Q4_K" => Self::of::<WithMinimums<false>, 4, 32, true>(),
            "Q5_K" => Self::of::<WithMinimums<true>, 5, 32, true>(),
            "Q6_K" => Self::of::<Q6K, 6, 16, false>(),
            _ => return None,
        })
    }

    fn of<R: Reader, const BITS: u32, const GROUP: usize, const OFFSET: bool>() -> Self {
        Self {
            unpack: |panel, out, lane| {
                vectorized!(
                    panel.simd,
                    read::<S, R>(
                        panel,
                        #[inline(always)]
                        |index, chunk| {
                            let (out, groups) = (&mut out[index][lane], CHUNK / GROUP);
                            out.quads = chunk.quads;
                            out.scales[..groups].copy_from_slice(&chunk.scales[..groups]);
                            if OFFSET {
                                out.offsets[..groups].copy_from_slice(&chunk.offsets[..groups]);
                            }
                        }
                    )
                )
            },
            single: |panel, x| {
                vectorized!(panel.simd, {
                    let mut sums = [[panel.simd.floats(0.0)]];
                    read::<S, R>(
                        panel,
                        #[inline(always)]
                        |index, chunk| {
                            accumulate::<S, BITS, GROUP, OFFSET, 1, 1>(
                                panel.simd,
                                &[chunk],
                                [&x[index]],
                                &mut sums,
                            );
                        },
                    );
                    sums[0][0]
                })
            },
        }
    }
}

trait Reader {
    const BYTES: usize;
    const CHUNKS: usize;

    /// Hands a block's chunks to `take`, in order.
    fn block<S: Simd>(block: Panel<S>, take: impl FnMut(usize, Chunk<S>));
}

#[inline(always)]
fn read<S: Simd, R: Reader>(panel: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
    for number in 0..panel.blocks(R::BYTES) {
        let block = panel.block(number, R::BYTES);
        R::block(
            block,
            #[inline(always)]
            |index, chunk| {
                block.prefetch(index, R::BYTES.div_ceil(R::CHUNKS));
                take(number * R::CHUNKS + index, chunk);
            },
        );
    }
}

/// A chunk with one scale and no offset.
#[inline(always)]
fn scaled<S: Simd>(quads: [S::Ints; 8], scale: S::Floats) -> Chunk<S> {
    Chunk { quads, scales: [scale; 2], offsets: [scale; 2] }
}

/// The low nibbles of 16 bytes, then the high ones.
#[inline(always)]
fn nibbles<S: Simd>(simd: S, [a, b, c, d]: [S::Ints; 4]) -> [S::Ints; 8] {
    let mut quads = [a, b, c, d, a >> 4, b >> 4, c >> 4, d >> 4];
    for quad in &mut quads {
        *quad = *quad & simd.ints(NIBBLES);
    }
    quads
}

struct Q4_0;

impl Reader for Q4_0 {
    const BYTES: usize = 18;
    const CHUNKS: usize = 1;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
        let simd = block.simd;
        take(0, scaled(nibbles(simd, block.words(2)), simd.halves(block.words(0)[0])[0]));
    }
}

struct Q5_0;

impl Reader for Q5_0 {
    const BYTES: usize = 22;
    const CHUNKS: usize = 1;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
        let (simd, head) = (block.simd, block.words(0));
        let fifth_bits = head[0] >> 16 | head[1] << 16;
        let mut quads = nibbles(simd, block.words(6));
        for (index, quad) in quads.iter_mut().enumerate() {
            *quad = *quad | spread(simd, fifth_bits >> (4 * index as u32)) << 4;
        }
        take(0, scaled(quads, simd.halves(head[0])[0]));
    }
}

struct Q8_0;

impl Reader for Q8_0 {
    const BYTES: usize = 34;
    const CHUNKS: usize = 1;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
        let (simd, mut quads) = (block.simd, block.eight_words(2));
        if S::UNSIGNED {
            for quad in &mut quads {
                *quad = *quad ^ simd.ints(0x80 * ONES);
            }
        }
        take(0, scaled(quads, simd.halves(block.words(0)[0])[0]));
    }
}

/// Q4_K, or with a fifth bit Q5_K.
struct WithMinimums<const FIFTH_BIT: bool>;

impl<const FIFTH_BIT: bool> Reader for WithMinimums<FIFTH_BIT> {
    const BYTES: usize = if FIFTH_BIT { 176 } else { 144 };
    const CHUNKS: usize = 8;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
        let simd = block.simd;
        let [halves, a, b, c] = block.words(0);
        let [scale, minimum] = simd.halves(halves);
        let offset = minimum * simd.floats(-1.0);
        let (four, six, top) = (simd.ints(NIBBLES), simd.ints(0x3f * ONES), simd.ints(0x30 * ONES));
        // A byte for each chunk.
        let scales = [a & six, (c & four) | (a >> 2 & top)];
        let minimums = [b & six, (c >> 4 & four) | (b >> 2 & top)];
        let fifth_bits = if FIFTH_BIT { block.eight_words(16) } else { [four; 8] };
        for pair in 0..4 {
            let words = block.eight_words(Self::BYTES - 128 + 32 * pair);
            macro_rules! chunk {
                ($nibble:literal) => {
                    let index = 2 * pair + $nibble;
                    let mut quads = words;
                    for (quad, &bits) in quads.iter_mut().zip(&fifth_bits) {
                        *quad = *quad >> (4 * $nibble) & four;
                        if FIFTH_BIT {
                            *quad = *quad | (bits >> (index as u32) << 4 & simd.ints(0x10 * ONES));
                        }
                    }
                    let (shift, byte) = (8 * (index % 4) as u32, simd.ints(0xff));
                    let scale = scale * simd.convert(scales[pair / 2] >> shift & byte);
                    let offset = offset * simd.convert(minimums[pair / 2] >> shift & byte);
                    take(index, Chunk { quads, scales: [scale; 2], offsets: [offset; 2] });
                };
            }
            chunk!(0);
            chunk!(1);
        }
    }
}

struct Q6K;

impl Reader for Q6K {
    const BYTES: usize = 210;
    const CHUNKS: usize = 8;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, mut take: impl FnMut(usize, Chunk<S>)) {
        let simd = block.simd;
        let scale = simd.halves(block.words(194)[3])[1];
        // Signed bytes are read at the top of a word, which multiplies them by 2^24.
        let (scale, top) = (scale * simd.floats(1.0 / (1 << 24) as f32), simd.ints(0xff00_0000));
        let groups = block.words(192);
        for half in 0..2 {
            let high = block.eight_words(128 + 32 * half);
            let low = [block.eight_words(64 * half), block.eight_words(64 * half + 32)];
            macro_rules! chunk {
                ($index:literal) => {
                    let mut quads = low[$index % 2];
                    for (quad, &high) in quads.iter_mut().zip(&high) {
                        let high =
                            if $index < 3 { high << (4 - 2 * ($index % 3)) } else { high >> 2 };
                        let low = *quad >> (4 * ($index / 2));
                        *quad = (low & simd.ints(NIBBLES)) | (high & simd.ints(0x30 * ONES));
                    }
                    let (word, shift) = (groups[2 * half + $index / 2], 16 - 16 * ($index % 2));
                    let scales = [
                        scale * simd.convert(word << (shift + 8) & top),
                        scale * simd.convert(word << shift & top),
                    ];
                    take(4 * half + $index, Chunk { quads, scales, offsets: scales });
                };
            }
            chunk!(0);
            chunk!(1);
            chunk!(2);
            chunk!(3);
        }
    }
}
