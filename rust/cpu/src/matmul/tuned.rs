//! Readers for common formats whose scales and bit planes gain from being unpacked together. They
//! give the same bits as the generic reader.
//!
//! With `WHOLE`, for `tiled::whole`, a chunk's scales are the bits of its groups' integers, and its
//! second offset is the block's scale.

use cuca_graph::Format;

use super::integer::{Chunk, Shape, Shaped};
use super::panel::Panel;
use super::reader::{ONES, Reader, Routines};
use crate::simd::Simd;

const NIBBLES: u32 = 0x0f0f_0f0f;

pub fn find<S: Simd>(format: &Format) -> Option<Routines<S>> {
    if const { S::TOKENS == 1 } {
        return None;
    }
    match format.name {
        "Q4_K" => Some(Routines::of::<WithMinimums<false, false>>()),
        "Q5_K" => Some(Routines::of::<WithMinimums<true, false>>()),
        "Q6_K" => Some(Routines::of::<Q6K<false>>()),
        _ => None,
    }
}

/// Q4_K, or with a fifth bit Q5_K.
pub struct WithMinimums<const FIFTH_BIT: bool, const WHOLE: bool>;

impl<const FIFTH_BIT: bool, const WHOLE: bool> Shaped for WithMinimums<FIFTH_BIT, WHOLE> {
    const SHAPE: Shape = Shape { bits: 4 + FIFTH_BIT as u32, zero: 0, group: 32, offset: true };
}

impl<const FIFTH_BIT: bool, const WHOLE: bool> Reader for WithMinimums<FIFTH_BIT, WHOLE> {
    const BYTES: usize = if FIFTH_BIT { 176 } else { 144 };
    const CHUNKS: usize = 8;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, _: &[u32], mut take: impl FnMut(usize, Chunk<S>)) {
        let simd = block.simd;
        let [halves, a, b, c] = block.words(0);
        let [scale, minimum] = simd.halves(halves);
        let offset = minimum * simd.floats(-1.0);
        let (four, six, top) = (simd.ints(NIBBLES), simd.ints(0x3f * ONES), simd.ints(0x30 * ONES));
        // A byte for each chunk.
        let scales = [a & six, (c & four) | (a >> 2 & top)];
        let minimums = [b & six, (c >> 4 & four) | (b >> 2 & top)];
        let fifth_bits = if FIFTH_BIT { block.eight_words(16) } else { [four; 8] };
        macro_rules! chunk {
            ($words:ident, $index:expr) => {
                let (index, mut quads): (usize, _) = ($index, $words);
                for (quad, &bits) in quads.iter_mut().zip(&fifth_bits) {
                    *quad = *quad >> (4 * (index as u32 % 2)) & four;
                    if FIFTH_BIT {
                        let bits = if index < 4 {
                            bits << (4 - index as u32)
                        } else {
                            bits >> (index as u32 - 4)
                        };
                        *quad = *quad | (bits & simd.ints(0x10 * ONES));
                    }
                }
                let (shift, byte) = (8 * (index % 4) as u32, simd.ints(0xff));
                let own = scales[index / 4] >> shift & byte;
                let own = if WHOLE { simd.reinterpret(own) } else { scale * simd.convert(own) };
                let offset = offset * simd.convert(minimums[index / 4] >> shift & byte);
                let offsets = [offset, if WHOLE { scale } else { offset }];
                take(index, Chunk { quads, scales: [own; 2], offsets });
            };
        }
        macro_rules! pairs {
            ($($pair:literal)+) => {$({
                let words = block.eight_words(Self::BYTES - 128 + 32 * $pair);
                { chunk!(words, 2 * $pair); }
                { chunk!(words, 2 * $pair + 1); }
            })+};
        }
        pairs!(0 1 2 3);
    }
}

pub struct Q6K<const WHOLE: bool>;

impl<const WHOLE: bool> Shaped for Q6K<WHOLE> {
    const SHAPE: Shape = Shape { bits: 6, zero: 32, group: 16, offset: false };
}

impl<const WHOLE: bool> Reader for Q6K<WHOLE> {
    const BYTES: usize = 210;
    const CHUNKS: usize = 8;

    #[inline(always)]
    fn block<S: Simd>(block: Panel<S>, _: &[u32], mut take: impl FnMut(usize, Chunk<S>)) {
        let simd = block.simd;
        let whole = simd.halves(block.words(194)[3])[1];
        // Signed bytes are read at the top of a word, which multiplies them by 2^24.
        let (scale, top) = (whole * simd.floats(1.0 / (1 << 24) as f32), simd.ints(0xff00_0000));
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
                    let (a, b) = (word << (shift + 8) & top, word << shift & top);
                    let (scales, offsets) = if WHOLE {
                        let sign = simd.ints(0x80);
                        let (a, b) = (((a >> 24) ^ sign) - sign, ((b >> 24) ^ sign) - sign);
                        ([simd.reinterpret(a), simd.reinterpret(b)], [whole; 2])
                    } else {
                        let scales = [scale * simd.convert(a), scale * simd.convert(b)];
                        (scales, scales)
                    };
                    take(4 * half + $index, Chunk { quads, scales, offsets });
                };
            }
            chunk!(0);
            chunk!(1);
            chunk!(2);
            chunk!(3);
        }
    }
}
