//! A weight with the reader and the kernel that its format takes.

use std::ops::Range;

use cuca_graph::format::{CHUNK, Encoding, Float};
use cuca_graph::{Error, Result, Weight};

use super::few::Few;
use super::float::{self, Right};
use super::integer::Chunk;
use super::panel::Panel;
use super::reader::Routines;
use super::rounding::{Rounding, WORDS};
use super::tiled::{self, Band, Bands, TURNS, whole};
use super::{Inputs, PANELS, generic, tuned};
use crate::memory::{Buffer, PanelScratch, pieces};
use crate::simd::Simd;

/// Bytes of unpacked weights at a time: they stay in the first-level cache while tokens pass by.
const UNPACKED: usize = 16 << 10;

enum Method<S: Simd> {
    Float(Float),
    Quantized { routines: Routines<S>, codebook: Vec<u32> },
}

pub struct Matrix<S: Simd> {
    simd: S,
    pub weight: Weight,
    method: Method<S>,
    pub(super) tiled: Option<tiled::Kernel<S>>,
    /// It takes the place of the other two.
    pub(super) whole: Option<whole::Routines<S>>,
}

impl<S: Simd> Matrix<S> {
    pub fn new(simd: S, weight: Weight) -> Result<Self> {
        let method = match &weight.format.encoding {
            Encoding::Float(kind) => Method::Float(*kind),
            _ => {
                let (routines, codebook) = generic::find(&weight).ok_or_else(|| {
                    Error::ModelFile(format!(
                        "the CPU cannot read the layout or the codebook of {}, the format of {}",
                        weight.format.name, weight.name
                    ))
                })?;
                let routines = tuned::find(weight.format).unwrap_or(routines);
                #[cfg(target_arch = "x86_64")]
                let routines = super::vnni::sped_up(simd, routines);
                #[cfg(target_arch = "aarch64")]
                let routines = super::i8mm::sped_up(simd, routines);
                Method::Quantized { routines, codebook }
            }
        };
        let whole = simd.whole(weight.format);
        let matrix = Self { simd, whole, weight, method, tiled: None };
        Ok(Self { tiled: matrix.rounding().and_then(|rounding| simd.tiled(rounding)), ..matrix })
    }

    /// How it wants its activations; `None` is as f32.
    pub fn rounding(&self) -> Option<Rounding> {
        match (&self.whole, &self.method) {
            (Some(whole), _) => Some(whole.rounding),
            (_, Method::Float(_)) => None,
            (_, Method::Quantized { routines, .. }) => Some(routines.rounding),
        }
    }

    /// Whether tiles multiply it by so many tokens.
    pub fn is_tiled(&self, tokens: usize) -> bool {
        (self.whole.is_some() || self.tiled.is_some()) && tokens > S::FEW
    }

    /// Sets `sums[token * stride + row - rows.start]`. `stride` is a whole number of tiles, and
    /// what lies between the rows' end and it holds anything. With `more`, the rows that follow
    /// are prefetched. `bands` are the same tokens as `x`, if tiles are to multiply them.
    pub fn multiply(
        &self,
        (rows, more): (Range<usize>, bool),
        (x, bands): (Inputs, Option<&[Band]>),
        sums: &mut [f32],
        stride: usize,
        scratch: &mut PanelScratch,
    ) {
        if let Some((whole, bands)) = self.whole.as_ref().zip(bands) {
            let (own, x) = ((self.simd, &self.weight), (bands, x.count()));
            return (whole.many)(own, (rows, more), x, (sums, stride), scratch);
        }
        if self.directly((rows.clone(), more), &x, (sums, stride), &mut scratch.copied) {
            return;
        }
        let (simd, weight, tile) = (self.simd, &self.weight, PANELS * S::LANES);
        let depth = match self.method {
            Method::Float(_) => UNPACKED / (4 * tile),
            Method::Quantized { .. } => (UNPACKED / tile).next_multiple_of(weight.format.block),
        };
        let lead = if more { rows.len() } else { 0 };
        sums.fill(0.0);
        for columns in pieces(0..weight.cols, depth) {
            let bytes =
                weight.format.row_bytes(columns.start)..weight.format.row_bytes(columns.end);
            for (round, tile_rows) in pieces(rows.clone(), tile).enumerate() {
                let sums = &mut sums[tile_rows.start - rows.start..];
                let PanelScratch { copied, unpacked } = scratch;
                let mut panels = |unpack: &mut dyn FnMut(Panel<S>, usize)| {
                    for (lane, row) in tile_rows.clone().step_by(S::LANES).enumerate() {
                        unpack(Panel::new(simd, weight, row, bytes.clone(), lead, copied), lane);
                    }
                };
                match &self.method {
                    Method::Float(kind) => {
                        let data =
                            unpacked.room(columns.len().next_multiple_of(float::COLUMNS) * tile);
                        panels(&mut |panel, lane| float::unpack(*kind, panel, data, lane));
                        let width = tile_rows.len().next_multiple_of(S::LANES);
                        let right =
                            Right { data, stride: tile, columns: width, ahead: 0, first: false };
                        float::product(
                            simd,
                            x.columns(columns.start, columns.len()),
                            right,
                            sums,
                            stride,
                        );
                    }
                    Method::Quantized { routines, codebook } => {
                        let chunks = chunks(simd, unpacked, columns.len() / CHUNK);
                        panels(&mut |panel, lane| (routines.unpack)(panel, codebook, chunks, lane));
                        let (first, mut tiled) = (columns.start / CHUNK, 0);
                        if let Some((kernel, bands)) = self.tiled.zip(bands)
                            && chunks.len() >= TURNS
                        {
                            tiled = chunks.len() / TURNS * TURNS;
                            let (all, count) = (&bands[first..], x.count());
                            let x = Bands { all, stride: weight.cols / CHUNK, count, round };
                            kernel(
                                simd,
                                (&mut chunks[..tiled], routines.rounding.zero),
                                x,
                                sums,
                                stride,
                            );
                        }
                        if let rest @ [_, ..] = &chunks[tiled..] {
                            let x = x.columns((first + tiled) * WORDS, rest.len() * WORDS);
                            (routines.kernel)(simd, rest, x, sums, stride);
                        }
                    }
                }
            }
        }
    }

    /// With nothing unpacked to memory. False where the format has no such path for so many tokens.
    fn directly(
        &self,
        (rows, more): (Range<usize>, bool),
        x: &Inputs,
        (sums, stride): (&mut [f32], usize),
        copied: &mut Buffer<u8>,
    ) -> bool {
        let (simd, weight) = (self.simd, &self.weight);
        let mut panels = |multiply: &dyn Fn(Panel<S>, &mut [f32])| {
            for row in rows.clone().step_by(S::LANES) {
                let lead = if more || row + S::LANES < rows.end { S::LANES } else { 0 };
                let panel = Panel::new(simd, weight, row, 0..weight.row_bytes(), lead, copied);
                multiply(panel, &mut sums[row - rows.start..]);
            }
        };
        match &self.method {
            Method::Float(kind) if x.count() == 1 && weight.cols.is_multiple_of(float::COLUMNS) => {
                panels(&|panel, sums| simd.set(sums, 0, float::single(*kind, panel, x.row(0))));
            }
            Method::Quantized { routines, codebook } => {
                let (single, several) = match &self.whole {
                    Some(whole) => (Some(whole.single), Some(whole.several)),
                    None => (routines.single, routines.several),
                };
                if let Some(single) = single.filter(|_| x.count() == 1) {
                    let x = bytemuck::cast_slice(x.row(0));
                    panels(&|panel, sums| simd.set(sums, 0, single(panel, codebook, x)));
                } else if let Some(several) = several.filter(|_| x.count() <= S::FEW) {
                    let x = Few::new(x);
                    panels(&|panel, sums| several(panel, codebook, &x, (sums, stride)));
                } else {
                    return false;
                }
            }
            Method::Float(_) => return false,
        }
        true
    }
}

fn chunks<S: Simd>(_: S, buffer: &mut Buffer, count: usize) -> &mut [[Chunk<S>; PANELS]] {
    let room = buffer.room(count * PANELS * size_of::<Chunk<S>>() / 4);
    // SAFETY: a buffer is aligned for any vector, and any bits are valid vectors of a level at hand.
    unsafe { std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), count) }
}
