//! Activations as 8-bit integers, with a scale for every 32.

use bytemuck::{Pod, Zeroable};
use cuca_graph::format::CHUNK;

use crate::math::ROUNDER;

/// What a format's kernel needs to know of the activations, beyond their codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// Weights that share a scale: 16 or 32.
    pub group: usize,
    /// Whether weights have an offset.
    pub offset: bool,
    /// What was added to the weights' codes to make them unsigned; 0 with an offset.
    pub zero: i32,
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
    pub fn round(self, x: &[f32], out: &mut [Rounded]) {
        for (x, out) in x.as_chunks::<CHUNK>().0.iter().zip(out) {
            // Compared as bits, a NaN is the largest. So it becomes the scale, and is not lost.
            let largest = f32::from_bits(x.iter().fold(0, |top, x| top.max(x.abs().to_bits())));
            let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
            let mut codes = [0i8; CHUNK];
            for (code, x) in codes.iter_mut().zip(x) {
                *code = (x * inverse + ROUNDER).to_bits() as i8;
            }
            let (mut low, mut high) = (0, 0);
            for i in 0..CHUNK / 2 {
                low += i32::from(codes[i]);
                high += i32::from(codes[CHUNK / 2 + i]);
            }
            let scale = largest / 127.0;
            let term = |sum: i32| match self.offset {
                true => (sum as f32 * scale).to_bits(),
                false => (-self.zero * sum) as u32,
            };
            let terms = [term(if self.group == CHUNK { low + high } else { low }), term(high)];
            *out = Rounded { quads: bytemuck::cast(codes), scale, terms };
        }
    }
}
