//! The reader of every quantized format. It is compiled once for each row of the format table, whose
//! widths and places then fold into the shifts and masks of a reader written by hand.

use std::mem::MaybeUninit;

use cuca_graph::Weight;
use cuca_graph::format::{CHUNK, FORMATS};

use super::integer::{Chunk, Shape, Shaped};
use super::layout::*;
use super::panel::{LOAD, Panel};
use super::reader::{ONES, Reader, Routines};
use crate::simd::Simd;

/// The routines and the packed codebook; `None` for a weight that the reader cannot follow.
pub fn find<S: Simd>(weight: &Weight) -> Option<(Routines<S>, Vec<u32>)> {
    let row = FORMATS.iter().position(|format| format == weight.format)?;
    let whole = weight.codebook.len() == FORMATS[row].codebook_len();
    let codebook =
        Layout::of(row).filter(|layout| whole && layout.has_runs())?.pack(&weight.codebook)?;
    macro_rules! rows {
        ($($row:literal)+) => {
            const { assert!(FORMATS.len() <= [$($row),+].len(), "list more rows here") };
            $(if const { Layout::of($row).is_some() } {
                if row == $row {
                    return Some((Routines::of::<Row<$row>>(), codebook));
                }
            })+
        };
    }
    rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    None
}

struct Row<const ROW: usize>;

impl<const ROW: usize> Row<ROW> {
    // Rows that are not quantized are named but never used.
    const LAYOUT: Layout = {
        let mut row = ROW;
        while Layout::of(row).is_none() {
            row = (row + 1) % FORMATS.len();
        }
        Layout::of(row).unwrap()
    };
}

/// Runs a statement for each piece of a field, with the piece's width and place as constants.
macro_rules! for_pieces {
    ($field:ident, |$width:ident, $at:ident, $left:ident| $body:expr) => {
        let mut $left = 0;
        for_pieces!(@ $field, $width, $at, $left, $body, 0 1 2 3);
        let _ = $left;
    };
    (@ $field:ident, $width:ident, $at:ident, $left:ident, $body:expr, $($piece:literal)+) => {$(
        if const { Row::<ROW>::LAYOUT.fields[$field].pieces[$piece].width > 0 } {
            let $width = const { Row::<ROW>::LAYOUT.fields[$field].pieces[$piece].width as u32 };
            let $at = const { Row::<ROW>::LAYOUT.fields[$field].pieces[$piece].at };
            $body;
            $left += $width;
        }
    )+};
}

/// One block of each row of a panel. Words are cut so that the codes start on one.
struct Block<'a, S: Simd, const ROW: usize> {
    simd: S,
    words: &'a [S::Ints],
    /// The bits in `words` before the block's first.
    before: usize,
}

impl<S: Simd, const ROW: usize> Block<'_, S, ROW> {
    /// The `width` bits at `bit`, with anything above them.
    #[inline(always)]
    fn bits(&self, bit: usize, width: u32) -> S::Ints {
        let (word, right) = ((self.before + bit) / 32, (self.before + bit) as u32 % 32);
        let low = self.words[word] >> right;
        if right + width > 32 { low | self.words[word + 1] << (32 - right) } else { low }
    }

    /// The item that covers a weight.
    #[inline(always)]
    fn item<const FIELD: usize>(&self, weight: usize) -> S::Ints {
        let index = weight * const { Row::<ROW>::LAYOUT.fields[FIELD].count }
            / const { Row::<ROW>::LAYOUT.weights };
        let mut item = self.simd.ints(0);
        for_pieces!(FIELD, |width, at, left| {
            item = item | (self.bits(at(index), width) & self.simd.ints((1 << width) - 1)) << left
        });
        item
    }

    /// The items of the [`RUN`] weights from `first` on, a byte each.
    #[inline(always)]
    fn run(&self, first: usize) -> [S::Ints; 4] {
        let (simd, mut quads) = (self.simd, [self.simd.ints(0); 4]);
        for_pieces!(CODES, |width, at, left| {
            let (bit, mask) = (at(first), simd.ints((((1 << width) - 1) * ONES) << left));
            let spacing = Spacing::of(at, width as usize, const { Row::<ROW>::LAYOUT.weights });
            if spacing == Spacing::Packed {
                let bits = self.bits(bit, width * RUN as u32);
                for (index, quad) in quads.iter_mut().enumerate() {
                    let own = bits >> (4 * width * index as u32);
                    let spread =
                        if width == 1 { simd.spread(own) } else { spread_pairs(simd, own) << left };
                    *quad = *quad | (spread & mask);
                }
            } else if spacing == Spacing::Quads {
                for (index, quad) in quads.iter_mut().enumerate() {
                    let bit = at(first + 4 * index);
                    let word = self.words[(self.before + bit) / 32];
                    *quad = *quad | (word >> (bit as u32 % 8) << left & mask);
                }
            } else {
                let words = &self.words[(self.before + bit) / 32..][..4];
                for (index, quad) in quads.iter_mut().enumerate() {
                    *quad = *quad | (words[index] >> (bit as u32 % 8) << left & mask);
                }
            }
        });
        quads
    }

    /// The codes of the 8 weights from `first` on, out of the codebook.
    #[inline(always)]
    fn entries(&self, codebook: &[u32], first: usize) -> [S::Ints; 2] {
        let (simd, layout) = (self.simd, const { Row::<ROW>::LAYOUT });
        let (index, quads) =
            (self.item::<CODES>(first), layout.weights / layout.fields[CODES].count / 4);
        assert!(codebook.len() > quads << layout.fields[CODES].width);
        // SAFETY: by the assertion, there is an entry for every value of an index's bits, and one more word.
        let [low, high] = unsafe {
            let pair = simd.pairs(codebook, index << (quads as u32 - 1));
            if const { Row::<ROW>::LAYOUT.weights == 8 * Row::<ROW>::LAYOUT.fields[CODES].count } {
                pair
            } else {
                [pair[0], simd.pairs(codebook, self.item::<CODES>(first + 4))[0]]
            }
        };
        let mut signs = self.item::<SIGNS>(first);
        if let Coding::Nudge = layout.coding {
            let down = (simd.ints(0) - signs) & simd.ints(2 * ONES);
            return [low - down, high - down];
        }
        if layout.fields[SIGNS].width == 7 {
            let odd = signs ^ signs << 4;
            let odd = odd ^ odd << 2;
            signs = signs | ((odd ^ odd << 1) & simd.ints(0x80));
        }
        [negate(simd, low, signs), negate(simd, high, signs >> 4)]
    }

    #[inline(always)]
    fn codes(&self, codebook: &[u32], first: usize) -> [S::Ints; 8] {
        let simd = self.simd;
        if const { Row::<ROW>::LAYOUT.fields[SIGNS].count > 0 } {
            let mut quads = [simd.ints(0); 8];
            for (eighth, quads) in quads.as_chunks_mut().0.iter_mut().enumerate() {
                *quads = self.entries(codebook, first + 8 * eighth);
            }
            quads
        } else {
            let ([a, b, c, d], [e, f, g, h]) = (self.run(first), self.run(first + RUN));
            let signed =
                if const { Row::<ROW>::SHAPE.bits == 8 && !S::UNSIGNED } { 0x80 } else { 0 };
            let mut quads = [a, b, c, d, e, f, g, h];
            for (index, quad) in quads.iter_mut().enumerate() {
                *quad = match const { Row::<ROW>::LAYOUT.coding } {
                    Coding::Lookup(table) => simd.lookup(&table, *quad) ^ simd.ints(signed * ONES),
                    Coding::Direct(flip) => *quad ^ simd.ints((flip ^ signed) * ONES),
                    Coding::Ternary(power) => digits(simd, *quad, power(first + 4 * index)),
                    Coding::Flip | Coding::Nudge => unreachable!("these have signs"),
                };
            }
            quads
        }
    }

    #[inline(always)]
    fn block_scale<const FIELD: usize>(&self) -> S::Floats {
        let (simd, item) = (self.simd, self.item::<FIELD>(0));
        let factor = simd.floats(const { Row::<ROW>::LAYOUT.fields[FIELD].factor });
        if const { Row::<ROW>::LAYOUT.fields[FIELD].width == 0 } {
            return factor;
        }
        if const { Row::<ROW>::LAYOUT.fields[FIELD].width != 8 } {
            return simd.halves(item)[0] * factor;
        }
        // A power of two, in two factors, since neither end of its range is a normal f32.
        let (half, rest) = ((item >> 1) + simd.ints(64), item - (item >> 1) + simd.ints(63));
        simd.reinterpret(half << 23) * factor * simd.reinterpret(rest << 23)
    }

    /// For both halves of the chunk that starts at `first`.
    #[inline(always)]
    fn group_scales<const FIELD: usize>(&self, whole: S::Floats, first: usize) -> [S::Floats; 2] {
        let (simd, mut scales) = (self.simd, [whole; 2]);
        if const { Row::<ROW>::LAYOUT.fields[FIELD].count > 0 } {
            let Flat { flip, times, plus, .. } = const { Row::<ROW>::LAYOUT.fields[FIELD] };
            for (half, scale) in scales.iter_mut().enumerate() {
                let item = self.item::<FIELD>(first + half * CHUNK / 2) ^ simd.ints(flip);
                *scale = if const { Row::<ROW>::LAYOUT.fields[FIELD].e4m3 } {
                    whole * e4m3(simd, item)
                } else {
                    whole * simd.convert(item * simd.ints(times as u32) + simd.ints(plus as u32))
                };
            }
        }
        scales
    }
}

/// Moves each 2 bits of the lowest byte to the bottom of a byte, with anything above them.
#[inline(always)]
fn spread_pairs<S: Simd>(simd: S, bits: S::Ints) -> S::Ints {
    let byte = bits & simd.ints(0xff);
    let twice = byte | byte << 12;
    twice | twice << 6
}

/// As [`cuca_graph::format::ternary_digits`].
#[inline(always)]
fn digits<S: Simd>(simd: S, bytes: S::Ints, power: u32) -> S::Ints {
    let (every_other, power) = (simd.ints(0x00ff_00ff), simd.ints(power));
    let even = ((bytes & every_other) * power) & every_other;
    let odd = ((bytes >> 8 & every_other) * power) & every_other;
    ((even + (even << 1)) >> 8 & simd.ints(0x0003_0003))
        | ((odd + (odd << 1)) & simd.ints(0x0300_0300))
}

/// As [`cuca_graph::format::Integer::E4m3`]. With its bits in an f16's places, it is 2^17 times smaller.
#[inline(always)]
fn e4m3<S: Simd>(simd: S, item: S::Ints) -> S::Floats {
    let unless_nan = (simd.ints(0) - (item ^ simd.ints(0x7f))) >> 8;
    simd.halves(item << 7 & simd.ints(0x3f80) & unless_nan)[0] * simd.floats(131_072.0)
}

/// Turns `64 + magnitude` into `64 - magnitude` in each byte whose bit, of the lowest four, is set.
#[inline(always)]
fn negate<S: Simd>(simd: S, quad: S::Ints, signs: S::Ints) -> S::Ints {
    let mask = simd.spread(signs);
    (quad ^ (mask & simd.ints(0x7f * ONES))) + (mask & simd.ints(ONES))
}

impl<const ROW: usize> Shaped for Row<ROW> {
    const SHAPE: Shape = Self::LAYOUT.shape;
}

impl<const ROW: usize> Reader for Row<ROW> {
    const BYTES: usize = Self::LAYOUT.bytes;
    const CHUNKS: usize = Self::LAYOUT.weights / CHUNK;

    #[inline(always)]
    fn block<S: Simd>(panel: Panel<S>, codebook: &[u32], mut take: impl FnMut(usize, Chunk<S>)) {
        let (simd, skew) =
            (panel.simd, (const { Self::LAYOUT.fields[CODES].pieces[0].at })(0) / 8 % 4);
        let loads = (Self::BYTES - skew).div_ceil(LOAD);
        let mut words = [MaybeUninit::uninit(); 1 + 256 / 4];
        words[0].write(if skew == 0 {
            simd.ints(0)
        } else {
            panel.words(0)[0] << (32 - 8 * skew as u32)
        });
        for load in 0..loads {
            for (index, &word) in panel.words(skew + LOAD * load).iter().enumerate() {
                words[1 + 4 * load + index].write(word);
            }
        }
        // SAFETY: just that many were written.
        let words = unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), 1 + 4 * loads) };
        let block = Block::<S, ROW> { simd, words, before: 32 - 8 * skew };
        let scale = block.block_scale::<SCALE>();
        let offset =
            if const { Self::SHAPE.offset } { block.block_scale::<OFFSET>() } else { scale };
        for index in 0..Self::CHUNKS {
            let first = index * CHUNK;
            let (scales, offsets) = (
                block.group_scales::<SCALE_GROUP>(scale, first),
                block.group_scales::<OFFSET_GROUP>(offset, first),
            );
            take(index, Chunk { quads: block.codes(codebook, first), scales, offsets });
        }
    }
}
