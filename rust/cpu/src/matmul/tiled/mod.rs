//! Prompts at the level `amx`, where one instruction multiplies 16 tokens by 16 rows over a group.
//!
//! Each group has scales of its own, so its integer sums leave the tile at once. Vectors then take
//! the steps of `integer::accumulate`, which gives the bits of the level `avx512`. That is the slower
//! half, so the tiles run [`LEAD`] groups ahead of it and are never waited for.

use bytemuck::{Pod, Zeroable};
use cuca_graph::format::CHUNK;

use super::PANELS;
use super::integer::{Chunk, Shaped, Shared};
use super::reader::ONES;
use super::rounding::{Rounded, Rounding};
use crate::simd::{Simd, WIDEST, prefetch, prefetch_near, vectorized};

/// Tokens in a tile.
pub const BAND: usize = 16;
/// With fewer tokens, vectors alone are quicker than a mostly empty tile.
pub const FEWEST_TOKENS: usize = 10;
/// Products that are started before the first is scaled. Each is stored two products after its own.
const LEAD: usize = 4;
const RING: usize = 8;
const LINE: usize = 64;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
static KNOBS: [AtomicUsize; 5] = [
    AtomicUsize::new(LEAD),
    AtomicUsize::new(2),
    AtomicUsize::new(1),
    AtomicUsize::new(128),
    AtomicUsize::new(264),
];

pub fn read_knobs() {
    if let Ok(text) = std::env::var("CUCA_X_AMX") {
        KNOBS
            .iter()
            .zip(text.split(','))
            .for_each(|(knob, it)| knob.store(it.parse().unwrap(), Relaxed));
    }
}

pub fn knob(which: usize) -> usize {
    KNOBS[which].load(Relaxed)
}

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

/// Tile registers: four for sums, which take turns.
pub trait Tiles {
    /// For products over `depth` weights, of `lanes` rows.
    fn start(depth: usize, lanes: usize) -> Self;

    /// Starts a product of signed bytes. `tokens` is [`BAND`] rows of `depth` bytes, [`CHUNK`] apart.
    /// `weights` is `depth / 4` vectors, in which each lane has four bytes of its row.
    ///
    /// # Safety
    /// Those are readable.
    unsafe fn multiply<const TURN: usize>(&mut self, tokens: *const u8, weights: *const u8);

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

/// As [`super::integer::Kernel`]. It takes the zero of the weights' codes, and spoils them.
pub type Kernel<S> = fn(S, (&mut [[Chunk<S>; PANELS]], i32), Bands, &mut [f32], usize);

pub fn kernel<S: Simd, T: Tiles>(rounding: Rounding) -> Kernel<S> {
    match (rounding.group, rounding.offset) {
        (32, false) => multiply::<S, T, Shared<8, 32, false>>,
        (32, true) => multiply::<S, T, Shared<8, 32, true>>,
        (_, false) => multiply::<S, T, Shared<8, 16, false>>,
        (_, true) => multiply::<S, T, Shared<8, 16, true>>,
    }
}

/// Walks the products in the order that they are scaled in. A *pass* is one band by one panel, and a
/// *step* one of its groups. Past the last pass it repeats that one, to no effect.
struct Ahead<'a, S: Simd, T> {
    tiles: T,
    weights: &'a [[Chunk<S>; PANELS]],
    x: Bands<'a>,
    last_pass: usize,
    pass: usize,
    step: usize,
    started: usize,
    near: usize,
}

impl<S: Simd, T: Tiles> Ahead<'_, S, T> {
    /// Starts the next product, and stores an earlier one at its number in `ring`.
    #[inline(always)]
    fn advance<K: Shaped>(&mut self, ring: &mut [Totals; RING]) {
        let groups = CHUNK / K::SHAPE.group;
        let (chunk, quad) = (self.step / groups, self.step % groups * K::SHAPE.group / 4);
        let earlier = &mut ring[(self.started + RING - 2) % RING];
        // SAFETY: `multiply` has checked that every pass has its bands, and `step` stays within a pass.
        unsafe {
            let band = self.x.all.as_ptr().add(self.pass / PANELS * self.x.stride + chunk);
            let tokens = band.cast::<u32>().add(quad).cast();
            let panel = &self.weights.get_unchecked(chunk)[self.pass % PANELS];
            let weights = panel.quads.as_ptr().add(quad).cast();
            macro_rules! turn {
                ($turn:literal, $earlier:literal) => {{
                    self.tiles.multiply::<$turn>(tokens, weights);
                    self.tiles.store::<$earlier>(earlier);
                }};
            }
            match (self.started & 2 == 0, self.started & 1 == 0) {
                (true, true) => turn!(0, 2),
                (true, false) => turn!(1, 3),
                (false, true) => turn!(2, 0),
                (false, false) => turn!(3, 1),
            }
            if self.near == 1 && self.pass.is_multiple_of(PANELS) {
                for line in 0..size_of::<Band>() / LINE {
                    prefetch_near(band.wrapping_add(2).cast::<u8>().wrapping_add(line * LINE));
                }
            }
            if self.near == 2 {
                // Each panel's pass asks for half of the next tokens.
                let next = band.wrapping_add(self.x.stride).cast::<u8>();
                let next = next.wrapping_add(self.pass % PANELS * 5 * LINE);
                for line in 0..6 {
                    prefetch_near(next.wrapping_add(line * LINE));
                }
            }
        }
        (self.started, self.step) = (self.started + 1, self.step + 1);
        if self.step == self.weights.len() * groups {
            (self.pass, self.step) = (self.last_pass.min(self.pass + 1), 0);
        }
    }
}

#[allow(clippy::needless_range_loop)]
fn multiply<S: Simd, T: Tiles, K: Shaped>(
    simd: S,
    (weights, zero): (&mut [[Chunk<S>; PANELS]], i32),
    x: Bands,
    out: &mut [f32],
    stride: usize,
) {
    let (bands, chunks) = (x.count.div_ceil(BAND), weights.len());
    assert!(chunks > 0 && bands > 0 && (bands - 1) * x.stride + chunks <= x.all.len());
    assert!((x.count - 1) * stride + PANELS * S::LANES <= out.len());
    let (out, far) = (out.as_mut_ptr(), knob(2) == 1);
    vectorized!(simd, {
        if zero != 0 {
            // Each byte becomes `code - zero`. No sum carries into the next.
            let (plus, top) = (simd.ints((128 - zero) as u32 * ONES), simd.ints(0x80 * ONES));
            for chunk in weights.as_flattened_mut() {
                for quad in &mut chunk.quads {
                    *quad = (*quad + plus) ^ top;
                }
            }
        }
        let (weights, last_pass) = (&*weights, bands * PANELS - 1);
        let tiles = T::start(K::SHAPE.group, S::LANES);
        let near = knob(1);
        let mut ahead = Ahead { tiles, weights, x, last_pass, pass: 0, step: 0, started: 0, near };
        let (mut ring, mut scaled) = ([Totals([[0; WIDEST]; BAND]); RING], 0);
        for _ in 0..knob(0) {
            ahead.advance::<K>(&mut ring);
        }
        for pass in 0..=last_pass {
            let (band, panel) = (pass / PANELS, pass % PANELS);
            let tokens = x.count - band * BAND;
            let place = out.wrapping_add(band * BAND * stride + panel * S::LANES);
            let mut sums = [simd.floats(0.0); BAND];
            for t in 0..BAND {
                if t < tokens {
                    // SAFETY: the assertion bounds `out`.
                    sums[t] = unsafe { simd.load(place.add(t * stride)) };
                }
            }
            // Each pass over these chunks asks for its share of the lines of the next ones.
            let later = 2 * LINE * (x.round * PANELS + panel);
            for (weights, band) in weights.iter().zip(&x.all[band * x.stride..]) {
                if far && later < size_of::<Band>() {
                    let line =
                        (&raw const *band).wrapping_add(chunks).cast::<u8>().wrapping_add(later);
                    prefetch(line);
                    prefetch(line.wrapping_add(LINE));
                }
                for group in 0..CHUNK / K::SHAPE.group {
                    ahead.advance::<K>(&mut ring);
                    let (weights, totals) = (&weights[panel], &ring[scaled % RING].0);
                    scaled += 1;
                    for t in 0..BAND {
                        // SAFETY: a row has the lanes of any vector, and is aligned for it.
                        let total = unsafe { totals[t].as_ptr().cast::<S::Ints>().read() };
                        let scale = weights.scales[group] * simd.floats(band.scales[t]);
                        sums[t] = simd.mul_add(simd.convert(total), scale, sums[t]);
                        if K::SHAPE.offset {
                            let total = simd.floats(band.totals[group][t]);
                            sums[t] = simd.mul_add(weights.offsets[group], total, sums[t]);
                        }
                    }
                }
            }
            for t in 0..BAND {
                if t < tokens {
                    // SAFETY: as above.
                    unsafe { simd.store(place.add(t * stride), sums[t]) };
                }
            }
        }
    });
}

#[cfg(test)]
mod tests;
