//! Prompts at the level `amx`, where one instruction multiplies 16 tokens by 16 rows over a group.
//!
//! Each group has scales of its own, so its integer sums leave the tile at once. Vectors then take
//! the steps of `integer::accumulate`, which gives the bits of the level `avx512`. That is the slower
//! half, so the tiles run [`LEAD`] laps ahead of it and are never waited for. The formats of
//! [`whole`] have a quicker way.

pub mod whole;

use bytemuck::{Pod, Zeroable};
use cuca_graph::format::CHUNK;

use super::PANELS;
use super::integer::{Chunk, Shaped, Shared};
use super::reader::ONES;
use super::rounding::{Rounded, Rounding};
use crate::simd::{Simd, WIDEST, prefetch, prefetch_near, vectorized};

/// Tokens in a tile.
pub const BAND: usize = 16;
/// Tiles for sums. The kernel takes a multiple of this many chunks.
pub const TURNS: usize = 4;
/// Laps that are started before the first is scaled.
const LEAD: usize = 2;
const LINE: usize = 64;
const BAND_LINES: usize = size_of::<Band>() / LINE;

/// One chunk of [`BAND`] tokens: their [`Rounded`], field by field.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Band {
    quads: [[u32; CHUNK / 4]; BAND],
    scales: [f32; BAND],
    /// For each group. Only formats with an offset read them.
    totals: [[f32; BAND]; 2],
}

/// The floats whose room a [`Band`] takes.
pub const BAND_WORDS: usize = size_of::<Band>() / 4;

/// Fills a band for each chunk from the rows of up to [`BAND`] tokens.
pub fn gather(tokens: &[&[Rounded]], bands: &mut [Band]) {
    for (chunk, band) in bands.iter_mut().enumerate() {
        if tokens.len() < BAND {
            *band = Band::zeroed();
        }
        for (token, row) in tokens.iter().enumerate().take(BAND) {
            let Rounded { quads, scale, terms } = row[chunk];
            (band.quads[token], band.scales[token]) = (quads, scale);
            [band.totals[0][token], band.totals[1][token]] = terms.map(f32::from_bits);
        }
    }
}

/// A tile's integer sums: [tokens, rows].
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Totals(pub [[i32; WIDEST]; BAND]);

/// Tile registers, of which [`TURNS`] hold sums.
pub trait Tiles {
    /// For products over `depth` weights, of `lanes` rows.
    fn start(depth: usize, lanes: usize) -> Self;

    /// Starts a product of signed bytes. `tokens` is [`BAND`] rows of `depth` bytes, [`CHUNK`] apart.
    /// `weights` is `depth / 4` vectors, in which each lane has four bytes of its row.
    ///
    /// # Safety
    /// Those are readable.
    unsafe fn multiply<const TURN: usize>(&mut self, tokens: *const u8, weights: *const u8);

    /// Fills a tile from consecutive rows: 4 and 5 take tokens, and 6 and 7 weights.
    ///
    /// # Safety
    /// `depth` is [`whole::DEPTH`], and the rows stay readable and unchanged while the tile is in use.
    unsafe fn load<const TILE: usize>(&mut self, from: *const u8);

    /// Adds tile `4 + TURN / 2` times tile `6 + TURN % 2`, whose bytes are unsigned, to the sums.
    fn add_product<const TURN: usize>(&mut self);

    fn clear<const TURN: usize>(&mut self);

    fn store<const TURN: usize>(&mut self, to: &mut Totals);
}

/// Some chunks of `count` tokens.
#[derive(Clone, Copy)]
pub struct Bands<'a> {
    /// From the first of those chunks on: [tokens / BAND, stride].
    pub all: &'a [Band],
    pub stride: usize,
    pub count: usize,
    /// How many tiles of rows these chunks have been multiplied by.
    pub round: usize,
}

/// As [`super::integer::Kernel`], with sums for whole bands. It takes the zero of the weights' codes,
/// and spoils them.
pub type Kernel<S> = fn(S, (&mut [[Chunk<S>; PANELS]], i32), Bands, &mut [f32], usize);

pub fn kernel<S: Simd, T: Tiles>(rounding: Rounding) -> Kernel<S> {
    match (rounding.group, rounding.offset) {
        (32, false) => multiply::<S, T, Shared<8, 32, false>>,
        (32, true) => multiply::<S, T, Shared<8, 32, true>>,
        (_, false) => multiply::<S, T, Shared<8, 16, false>>,
        (_, true) => multiply::<S, T, Shared<8, 16, true>>,
    }
}

/// Where the operands of a *lap* start: [`TURNS`] products of consecutive groups, one in each tile.
struct Lap<S: Simd> {
    band: *const Band,
    chunk: *const Chunk<S>,
}

impl<S: Simd> Lap<S> {
    /// The band, the chunk and the group of a turn.
    ///
    /// # Safety
    /// Both pointers have all of a lap's chunks.
    #[inline(always)]
    unsafe fn at<K: Shaped>(&self, turn: usize) -> (&Band, &Chunk<S>, usize) {
        let (chunk, group) = (turn * K::SHAPE.group / CHUNK, turn % (CHUNK / K::SHAPE.group));
        // SAFETY: the caller's promise. A panel's chunks are `PANELS` apart.
        unsafe { (&*self.band.add(chunk), &*self.chunk.add(chunk * PANELS), group) }
    }

    /// Starts a turn's product, and stores the one from two turns before it.
    ///
    /// # Safety
    /// As for [`Lap::at`].
    #[inline(always)]
    unsafe fn start<K: Shaped, const TURN: usize, const EARLIER: usize>(
        &self,
        tiles: &mut impl Tiles,
        earlier: &mut [Totals; TURNS],
    ) {
        // SAFETY: the caller's promise, and a band and a chunk have all of a group's quads.
        unsafe {
            let (band, chunk, group) = self.at::<K>(TURN);
            let quad = group * K::SHAPE.group / 4;
            let tokens = band.quads.as_flattened()[quad..].as_ptr();
            tiles.multiply::<TURN>(tokens.cast(), chunk.quads[quad..].as_ptr().cast());
        }
        tiles.store::<EARLIER>(&mut earlier[EARLIER]);
    }

    /// Adds a turn's `totals`, scaled, to each token's sums.
    ///
    /// # Safety
    /// As for [`Lap::at`].
    #[inline(always)]
    unsafe fn scale<K: Shaped>(
        &self,
        simd: S,
        turn: usize,
        totals: &Totals,
        sums: &mut [S::Floats; BAND],
    ) {
        // SAFETY: the caller's promise.
        let (band, chunk, group) = unsafe { self.at::<K>(turn) };
        for (token, sum) in sums.iter_mut().enumerate() {
            // SAFETY: a row has the lanes of any vector, and is aligned for it.
            let total = unsafe { totals.0[token].as_ptr().cast::<S::Ints>().read() };
            let scale = chunk.scales[group] * simd.floats(band.scales[token]);
            *sum = simd.mul_add(simd.convert(total), scale, *sum);
            if K::SHAPE.offset {
                let total = simd.floats(band.totals[group][token]);
                *sum = simd.mul_add(chunk.offsets[group], total, *sum);
            }
        }
    }
}

/// A *pass* is one band of tokens by one panel, over all the chunks.
fn multiply<S: Simd, T: Tiles, K: Shaped>(
    simd: S,
    (weights, zero): (&mut [[Chunk<S>; PANELS]], i32),
    x: Bands,
    out: &mut [f32],
    stride: usize,
) {
    let (bands, chunks) = (x.count.div_ceil(BAND), weights.len());
    assert!(chunks > 0 && chunks.is_multiple_of(TURNS));
    assert!(bands > 0 && (bands - 1) * x.stride + chunks <= x.all.len());
    assert!((bands * BAND - 1) * stride + PANELS * S::LANES <= out.len());
    // SAFETY: the assertions bound every lap, and `out`.
    vectorized!(simd, unsafe {
        let (Bands { all, stride: apart, round, .. }, out, stride, chunks) =
            (x, out.as_mut_ptr(), stride, chunks);
        if zero != 0 {
            // Each byte becomes `code - zero`. No sum carries into the next.
            let (plus, top) = (simd.ints((128 - zero) as u32 * ONES), simd.ints(0x80 * ONES));
            for chunk in weights.as_flattened_mut() {
                for quad in &mut chunk.quads {
                    *quad = (*quad + plus) ^ top;
                }
            }
        }
        let (weights, passes) = (weights.as_ptr().cast::<Chunk<S>>(), bands * PANELS);
        let lap = |pass: usize, chunk: usize| Lap {
            band: all.as_ptr().add(pass / PANELS * apart + chunk),
            chunk: weights.add(chunk * PANELS + pass % PANELS),
        };
        let lap_chunks = TURNS * K::SHAPE.group / CHUNK;
        // Past the last pass the tiles repeat that one, to no effect.
        let mut ahead = (0, 0);
        let mut next_lap = || {
            let (pass, chunk) = ahead;
            let ends = chunk + lap_chunks == chunks;
            ahead = if ends { ((pass + 1).min(passes - 1), 0) } else { (pass, chunk + lap_chunks) };
            lap(pass, chunk)
        };
        let mut tiles = T::start(K::SHAPE.group, S::LANES);
        // Laps take turns in these.
        let (mut ring, mut laps) = ([[Totals([[0; WIDEST]; BAND]); TURNS]; 2], 0);
        for number in 0..LEAD {
            let next = next_lap();
            next.start::<K, 0, 2>(&mut tiles, &mut ring[(number + 1) % 2]);
            next.start::<K, 1, 3>(&mut tiles, &mut ring[(number + 1) % 2]);
            next.start::<K, 2, 0>(&mut tiles, &mut ring[number % 2]);
            next.start::<K, 3, 1>(&mut tiles, &mut ring[number % 2]);
        }
        for pass in 0..passes {
            let place = out.add(pass / PANELS * BAND * stride + pass % PANELS * S::LANES);
            let mut sums = [simd.floats(0.0); BAND];
            for (token, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(place.add(token * stride));
            }
            // A pass asks for half of the next tokens' lines, and for two of these tokens' next chunks.
            let soon = apart * size_of::<Band>() + pass % PANELS * (BAND_LINES / 2) * LINE;
            let later = chunks * size_of::<Band>()
                + 2 * (round * PANELS + pass % PANELS) % BAND_LINES * LINE;
            for chunk in (0..chunks).step_by(lap_chunks) {
                let (own, next) = (lap(pass, chunk), next_lap());
                macro_rules! turns {
                    ($($turn:literal stores $earlier:literal),+) => {$(
                        let half = (laps + LEAD + usize::from($turn < 2)) % 2;
                        next.start::<K, $turn, $earlier>(&mut tiles, &mut ring[half]);
                        let (band, _, group) = own.at::<K>($turn);
                        let line = |at: usize| (&raw const *band).cast::<u8>().wrapping_add(at);
                        if group == 0 {
                            (0..BAND_LINES.div_ceil(2)).for_each(|it| prefetch_near(line(soon + it * LINE)));
                            (0..2).for_each(|it| prefetch(line(later + it * LINE)));
                        }
                        own.scale::<K>(simd, $turn, &ring[laps % 2][$turn], &mut sums);
                    )+};
                }
                turns!(0 stores 2, 1 stores 3, 2 stores 0, 3 stores 1);
                laps += 1;
            }
            for (token, &sum) in sums.iter().enumerate() {
                simd.store(place.add(token * stride), sum);
            }
        }
    });
}

#[cfg(test)]
mod tests;
