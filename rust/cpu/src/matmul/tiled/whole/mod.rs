//! Q4_K, Q5_K and Q6_K at the level `amx`, a whole block of 256 weights at a time.
//!
//! Scaling a tile costs more than multiplying it. A group's scale in these formats is an integer, so
//! it can join the codes, and if the activations have one scale for the block too, sums stay in the
//! tiles for all of it. A scaled code has up to 14 bits, so it is multiplied as two bytes.
//!
//! A block's integer sum is exact, so [`direct`] gives the same bits with vectors alone.

mod direct;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use cuca_graph::format::CHUNK;
use cuca_graph::{Format, Weight};

use super::{BAND, Band, LINE, TURNS, Tiles, Totals};
use crate::matmul::PANELS;
use crate::matmul::panel::Panel;
use crate::matmul::reader::{Reader, Several, Single};
use crate::matmul::rounding::{Rounded, Rounding};
use crate::matmul::tuned::{Q6K, WithMinimums};
use crate::memory::{PanelScratch, pieces};
use crate::simd::{Simd, prefetch, prefetch_near, vectorized};

/// In a block.
pub const CHUNKS: usize = 8;
/// Weights in one product of tiles, and such products in a block.
pub const DEPTH: usize = 64;
const STEPS: usize = CHUNKS * CHUNK / DEPTH;
/// Passes from one's products to the scaling of its sums: the pass between stores them.
const LAG: usize = 2;
/// This many times a format's zero makes its scaled codes unsigned.
const LIFT: u32 = 128;

/// A scaled code is `low + (high << shift)`. The formats with an offset have scales of 6 bits, and 3
/// of those times a code fit in a byte.
const fn shift(offset: bool) -> u32 {
    if offset { 3 } else { 8 }
}

/// One block of [`BAND`] tokens. It lies in the room of the block's [`Band`]s.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tokens {
    quads: [[[u32; DEPTH / 4]; BAND]; STEPS],
    /// With an offset, each chunk's sum. Without, the first is what takes the lift back out.
    terms: [[u32; CHUNKS]; BAND],
    scales: [f32; BAND],
}

/// A quarter of its cache lines.
const SHARE: usize = size_of::<Tokens>().div_ceil(4 * LINE);

/// As [`super::gather`].
pub fn gather(tokens: &[&[Rounded]], offset: bool, bands: &mut [Band]) {
    for (block, bands) in bands.chunks_exact_mut(CHUNKS).enumerate() {
        let room = &mut bytemuck::cast_slice_mut(bands)[..size_of::<Tokens>()];
        let out: &mut Tokens = bytemuck::from_bytes_mut(room);
        if tokens.len() < BAND {
            *out = Tokens::zeroed();
        }
        for (token, row) in tokens.iter().enumerate().take(BAND) {
            let row = &row[block * CHUNKS..][..CHUNKS];
            for (chunk, own) in row.iter().enumerate() {
                out.quads[chunk / 2][token].as_chunks_mut().0[chunk % 2] = own.quads;
                out.terms[token][chunk] = own.terms[0];
            }
            if !offset {
                let terms = row.iter().flat_map(|own| own.terms);
                out.terms[token][0] = terms.fold(0, u32::wrapping_add).wrapping_mul(LIFT);
            }
            out.scales[token] = row[0].scale;
        }
    }
}

/// One block of a panel.
#[repr(C)]
struct Block<S: Simd> {
    /// The low and the high bytes of the lifted, scaled codes.
    bytes: [[S::Ints; CHUNKS * CHUNK / 4]; 2],
    offsets: [S::Floats; CHUNKS],
    scale: S::Floats,
}

/// A thread's working memory. Passes take turns in the two sets of totals.
#[repr(C)]
struct Room<S: Simd> {
    totals: [[Totals; TURNS]; 2],
    blocks: [Block<S>; PANELS],
}

type Many<S> = fn(
    (S, &Weight),
    (Range<usize>, bool),
    (&[Band], usize),
    (&mut [f32], usize),
    &mut PanelScratch,
);

pub struct Routines<S: Simd> {
    pub rounding: Rounding,
    pub single: Single<S>,
    pub several: Several<S>,
    pub many: Many<S>,
}

impl<S: Simd> Routines<S> {
    pub fn find<T: Tiles>(format: &Format) -> Option<Self> {
        match format.name {
            "Q4_K" => Some(Self::of::<T, WithMinimums<false, true>>()),
            "Q5_K" => Some(Self::of::<T, WithMinimums<true, true>>()),
            "Q6_K" => Some(Self::of::<T, Q6K<true>>()),
            _ => None,
        }
    }

    fn of<T: Tiles, R: Reader>() -> Self {
        let (group, offset, zero) = (R::SHAPE.group, R::SHAPE.offset, R::SHAPE.zero);
        Self {
            rounding: Rounding { group, offset, zero, chunks: CHUNKS },
            single: direct::single::<S, R>,
            several: direct::several::<S, R>,
            many: many::<S, T, R>,
        }
    }
}

/// Some rows times the bands of `count` tokens.
fn many<S: Simd, T: Tiles, R: Reader>(
    (simd, weight): (S, &Weight),
    (rows, more): (Range<usize>, bool),
    (bands, count): (&[Band], usize),
    (sums, stride): (&mut [f32], usize),
    PanelScratch { copied, unpacked }: &mut PanelScratch,
) {
    let room = unpacked.room(size_of::<Room<S>>() / 4);
    // SAFETY: a buffer is aligned for any vector, and any bits are valid vectors of a level at hand.
    let room = unsafe { &mut *room.as_mut_ptr().cast::<Room<S>>() };
    let kernel = if R::SHAPE.offset { kernel::<S, T, true> } else { kernel::<S, T, false> };
    let (mut tiles, lead) = (T::start(DEPTH, S::LANES), if more { rows.len() } else { 0 });
    sums.fill(0.0);
    for (number, bytes) in pieces(0..weight.row_bytes(), R::BYTES).enumerate() {
        for (round, tile_rows) in pieces(rows.clone(), PANELS * S::LANES).enumerate() {
            for (block, row) in room.blocks.iter_mut().zip(tile_rows.clone().step_by(S::LANES)) {
                unpack::<S, R>(Panel::new(simd, weight, row, bytes.clone(), lead, copied), block);
            }
            let x = (&bands[number * CHUNKS..], weight.cols / CHUNK, count);
            let sums = &mut sums[tile_rows.start - rows.start..];
            let (row, byte) = if tile_rows.end < rows.end {
                (tile_rows.end, bytes.start)
            } else {
                (rows.start, bytes.end)
            };
            let next = (weight.row(row).as_ptr().wrapping_add(byte), weight.row_bytes());
            kernel(simd, (&mut tiles, room), x, (round, next), sums, stride);
        }
    }
}

fn unpack<S: Simd, R: Reader>(panel: Panel<S>, out: &mut Block<S>) {
    vectorized!(panel.simd, {
        let (simd, out, zero) = (panel.simd, &mut *out, R::SHAPE.zero as u32);
        let (even, odd) = (simd.ints(0x00ff_00ff), simd.ints(0xff00_ff00));
        for block in panel.blocks(1, R::BYTES) {
            R::block(
                block,
                &[],
                #[inline(always)]
                |index, chunk| {
                    for (quad, &codes) in chunk.quads.iter().enumerate() {
                        let scale = simd.bits(chunk.scales[4 * quad / R::SHAPE.group]);
                        let (low, high) = if R::SHAPE.offset {
                            let (low, high) = (scale & simd.ints(7), scale >> shift(true));
                            let none = simd.ints(0);
                            (
                                simd.short_mul_add(codes, low, none),
                                simd.short_mul_add(codes, high, none),
                            )
                        } else {
                            // Two at a time become `(code - zero) * scale + LIFT * zero`, in 16 bits each.
                            let plus = (simd.ints(LIFT) - scale) * simd.ints(zero);
                            let a = simd.short_mul_add(codes & even, scale, plus);
                            let b = simd.short_mul_add(codes >> 8 & even, scale, plus);
                            ((a & even) | (b << 8 & odd), (a >> 8 & even) | (b & odd))
                        };
                        out.bytes[0][index * CHUNK / 4 + quad] = low;
                        out.bytes[1][index * CHUNK / 4 + quad] = high;
                    }
                    (out.offsets[index], out.scale) = (chunk.offsets[0], chunk.offsets[1]);
                    block.prefetch(index, R::BYTES.div_ceil(CHUNKS));
                },
            );
        }
    })
}

/// Adds a block of both panels times `count` tokens to `out`, which has whole bands. Their bands are
/// `apart`, and `round` is as in [`super::Bands`]. `next` is where the weights to unpack after these
/// start, and their rows' stride.
///
/// A *pass* is two bands by one panel, whose two bytes make four tiles of sums in 16 products. After
/// each product, vectors scale two tokens of an earlier pass. In longer runs the two kinds of work do
/// not overlap where the core's other hyperthread is busy.
fn kernel<S: Simd, T: Tiles, const OFFSET: bool>(
    simd: S,
    (tiles, Room { totals, blocks }): (&mut T, &mut Room<S>),
    (all, apart, count): (&[Band], usize, usize),
    (round, next): (usize, (*const u8, usize)),
    out: &mut [f32],
    stride: usize,
) {
    let bands = count.div_ceil(BAND);
    assert!(bands > 0 && (bands - 1) * apart + CHUNKS <= all.len());
    assert!((bands * BAND - 1) * stride + PANELS * S::LANES <= out.len());
    // SAFETY: the assertions bound `out` and every band, of which a block's have room for `Tokens`.
    vectorized!(simd, unsafe {
        let (all, apart, bands, out, stride) =
            (all.as_ptr(), apart, bands, out.as_mut_ptr(), stride);
        let tokens = |band: usize| &*all.add(band.min(bands - 1) * apart).cast::<Tokens>();
        let (totals, blocks, passes) = (&mut *totals, &*blocks, bands.div_ceil(2) * PANELS);
        for pass in 0..passes + LAG {
            let first = pass / PANELS * 2;
            let multiplies = [first < bands, first + 1 < bands];
            // The same of the pass before.
            let multiplied = [0, 1].map(|half| pass > 0 && (pass - 1) / PANELS * 2 + half < bands);
            let x = [tokens(first), tokens(first + 1)].map(|x| x.quads.as_ptr());
            let weights = &blocks[pass % PANELS].bytes;
            // The pass whose totals are scaled.
            let earlier = pass.saturating_sub(LAG);
            let (band, panel) = (earlier / PANELS * 2, earlier % PANELS);
            let (scaled, scales) =
                ([tokens(band), tokens(band + 1)], [pass >= LAG, pass >= LAG && band + 1 < bands]);
            let (offsets, scale) = (blocks[panel].offsets, blocks[panel].scale);
            let mut place = out.add(band * BAND * stride + panel * S::LANES);
            let [own, other] = &mut *totals;
            let (stored, totals) = if pass % 2 == 0 { (own, &*other) } else { (other, &*own) };
            // A share of one of these bands' next block.
            let later = x[pass % PANELS]
                .cast::<u8>()
                .wrapping_add(CHUNKS * size_of::<Band>() + round % 4 * SHARE * LINE);
            // Two rows of the next weights, of which a block touches up to four lines.
            let unpacked = next.0.wrapping_add(2 * pass * next.1);
            macro_rules! vectors {
                ($slot:expr) => {
                    let (slot, half): (usize, usize) = ($slot, $slot / (BAND / 2));
                    if scales[half] {
                        for token in [2 * slot % BAND, 2 * slot % BAND + 1] {
                            let x = scaled[half];
                            let read = |tile: usize| {
                                totals[tile].0[token].as_ptr().cast::<S::Ints>().read()
                            };
                            let mut total = read(2 * half) + (read(2 * half + 1) << shift(OFFSET));
                            let mut sum = simd.load(place);
                            if OFFSET {
                                for (&offset, &term) in offsets.iter().zip(&x.terms[token]) {
                                    sum = simd.mul_add(
                                        offset,
                                        simd.floats(f32::from_bits(term)),
                                        sum,
                                    );
                                }
                            } else {
                                total = total + simd.ints(x.terms[token][0]);
                            }
                            let scale = scale * simd.floats(x.scales[token]);
                            simd.store(place, simd.mul_add(simd.convert(total), scale, sum));
                            prefetch_near(place.wrapping_add(4 * stride));
                            place = place.wrapping_add(stride);
                        }
                    }
                    for line in slot * SHARE / 16..(slot + 1) * SHARE / 16 {
                        prefetch(later.wrapping_add(line * LINE));
                    }
                    if slot % 2 == 0 {
                        prefetch(unpacked.wrapping_add(slot / 8 * next.1 + slot / 2 % 4 * LINE));
                    }
                };
            }
            macro_rules! load {
                (tokens $half:literal, $step:expr) => {
                    if multiplies[$half] {
                        tiles.load::<{ 4 + $half }>(x[$half].add($step).cast());
                    }
                };
                (byte $byte:literal, $step:expr) => {
                    if multiplies[0] {
                        let bytes = &weights[$byte][$step * DEPTH / 4..];
                        tiles.load::<{ 6 + $byte }>(bytes.as_ptr().cast());
                    }
                };
            }
            macro_rules! product {
                ($turn:literal, $step:expr) => {
                    if $step == 0 && multiplied[$turn / 2] {
                        tiles.store::<$turn>(&mut stored[$turn]);
                    }
                    if multiplies[$turn / 2] {
                        if $step == 0 {
                            tiles.clear::<$turn>();
                        }
                        tiles.add_product::<$turn>();
                    }
                };
            }
            macro_rules! steps {
                ($($step:literal)+) => {$(
                    let step: usize = $step;
                    load!(tokens 0, step);
                    load!(byte 0, step);
                    product!(0, step);
                    load!(byte 1, step);
                    vectors!(4 * step);
                    product!(1, step);
                    load!(tokens 1, step);
                    vectors!(4 * step + 1);
                    product!(2, step);
                    vectors!(4 * step + 2);
                    product!(3, step);
                    vectors!(4 * step + 3);
                )+};
            }
            steps!(0 1 2 3);
            let _ = place;
        }
    });
}
