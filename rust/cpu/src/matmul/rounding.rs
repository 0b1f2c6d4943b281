//! Activations as 8-bit integers, with a scale for every 32, or for AMX's blocks every 256.

use bytemuck::{Pod, Zeroable};
use cuca_graph::format::CHUNK;

use crate::math::{ROUNDER, update};
use crate::simd::Simd;

/// What a format's kernel needs to know of the activations, beyond their codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// Weights that share a scale: 16 or 32.
    pub group: usize,
    /// Whether weights have an offset.
    pub offset: bool,
    /// What was added to the weights' codes to make them unsigned; 0 with an offset.
    pub zero: i32,
    /// Chunks of activations that share a scale.
    pub chunks: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rounded {
    /// Four codes a word.
    pub quads: [u32; CHUNK / 4],
    pub scale: f32,
    /// For each group: with an offset, the f32 sum of its values; else `-zero` times the sum of its
    /// codes, from which the integer sum starts.
    pub terms: [u32; 2],
}

/// The floats whose room a [`Rounded`] takes.
pub const WORDS: usize = size_of::<Rounded>() / 4;

impl Rounding {
    #[inline(always)]
    fn term<S: Simd>(self, simd: S, codes: S::Floats, scale: f32) -> u32 {
        let sum = simd.reduce(
            codes,
            #[inline(always)]
            |a, b| a + b,
        );
        if self.offset { (sum * scale).to_bits() } else { (sum * -self.zero as f32) as i32 as u32 }
    }

    #[inline(always)]
    pub fn round<S: Simd>(self, simd: S, x: &[f32], out: &mut [Rounded]) {
        let (chunks, mut largest, mut sharing) = (x.as_chunks::<CHUNK>().0, 0.0, 0);
        for (index, (x, out)) in chunks.iter().zip(out).enumerate() {
            if sharing == 0 {
                // Compared as bits, a NaN is the largest. So it becomes the scale, and is not lost.
                let mut top = 0;
                for x in &chunks[index..][..self.chunks] {
                    top = x.iter().fold(top, |top, x| top.max(x.abs().to_bits()));
                }
                (largest, sharing) = (f32::from_bits(top), self.chunks);
            }
            sharing -= 1;
            let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
            let (mut shifted, mut codes) = ([0.0; CHUNK], [0u8; CHUNK]);
            update!(_, x in shifted, x => x * inverse + ROUNDER);
            update!(_, shifted in codes, shifted => shifted.to_bits() as u8);
            let mut halves = [simd.floats(0.0); 2];
            for index in 0..CHUNK / S::LANES {
                let half = index * S::LANES / (CHUNK / 2);
                halves[half] = halves[half] + (simd.get(&shifted, index) + simd.floats(-ROUNDER));
            }
            let scale = largest / 127.0;
            let terms = match self.group {
                CHUNK => [self.term(simd, halves[0] + halves[1], scale), 0],
                _ => [self.term(simd, halves[0], scale), self.term(simd, halves[1], scale)],
            };
            *out = Rounded { quads: bytemuck::cast(codes), scale, terms };
        }
    }
}
