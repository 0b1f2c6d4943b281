//! The plain reader of the format table, which defines what the fast ones must give.

use half::{bf16, f16};

use super::{CHUNK, Codes, Encoding, Float, Format, Scale, Signs, ternary_digits};

/// 32 weights: `scales[i / 16] * codes[i] + offsets[i / 16]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Chunk {
    pub codes: [i8; CHUNK],
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

impl Scale {
    /// The value for weight `weight` of a block of `weights`.
    fn read(&self, block: &[u8], weight: usize, weights: usize) -> f32 {
        let item = self.block.read(block, 0);
        let whole = match self.block.width() {
            0 => 1.0,
            8 => 2f64.powi(item as i32 - 127),
            _ => f16::from_bits(item as u16).to_f64(),
        };
        let group = self.group.map_or(1, |(field, integer)| {
            integer.of(field.read(block, weight * field.count / weights))
        });
        (whole * f64::from(self.factor) * f64::from(group)) as f32
    }
}

impl Codes {
    fn read(&self, block: &[u8], weight: usize, weights: usize, codebook: &[i8]) -> i8 {
        let (index, signs) = match self {
            Self::Direct(field, integer) => return integer.of(field.read(block, weight)) as i8,
            Self::Ternary { bytes, power } => {
                return ternary_digits(bytes.read(block, weight), power(weight)) as i8 - 1;
            }
            Self::Grid { index, signs } => (index, signs),
        };
        let entry = weights / index.count;
        let code = codebook[index.read(block, weight / entry) as usize * entry + weight % entry];
        match signs {
            Signs::Flip(field) => {
                let mut bits = field.read(block, weight / 8);
                if field.width() == 7 {
                    bits |= (bits.count_ones() & 1) << 7;
                }
                if bits >> (weight % 8) & 1 == 1 { -code } else { code }
            }
            Signs::Nudge(field) => {
                8 * code + 1 - 2 * field.read(block, weight * field.count / weights) as i8
            }
        }
    }
}

impl Format {
    /// Chunk `chunk` of one quantized block. Float formats have no chunks.
    pub fn chunk(&self, block: &[u8], chunk: usize, codebook: &[i8]) -> Option<Chunk> {
        let Encoding::Quantized(parts) = &self.encoding else {
            return None;
        };
        let first = chunk * CHUNK;
        let halves = |scale: &Scale| [0, 16].map(|at| scale.read(block, first + at, self.block));
        Some(Chunk {
            codes: std::array::from_fn(|i| {
                parts.codes.read(block, first + i, self.block, codebook)
            }),
            scales: halves(&parts.scale),
            offsets: parts.offset.as_ref().map_or([0.0; 2], halves),
        })
    }

    /// Fills `out` from whole blocks.
    pub fn dequantize(&self, bytes: &[u8], codebook: &[i8], out: &mut [f32]) {
        let blocks = bytes.chunks_exact(self.bytes).zip(out.chunks_exact_mut(self.block));
        for (block, out) in blocks {
            let half = || u16::from_le_bytes([block[0], block[1]]);
            match self.encoding {
                Encoding::Float(Float::F32) => {
                    out[0] = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
                }
                Encoding::Float(Float::F16) => out[0] = f16::from_bits(half()).to_f32(),
                Encoding::Float(Float::Bf16) => out[0] = bf16::from_bits(half()).to_f32(),
                Encoding::Ids => {
                    out[0] = i64::from_le_bytes(std::array::from_fn(|byte| block[byte])) as f32;
                }
                Encoding::Quantized(_) => {
                    for (number, out) in out.chunks_exact_mut(CHUNK).enumerate() {
                        let chunk = self.chunk(block, number, codebook).unwrap_or_default();
                        for (i, out) in out.iter_mut().enumerate() {
                            *out = chunk.scales[i / 16] * f32::from(chunk.codes[i])
                                + chunk.offsets[i / 16];
                        }
                    }
                }
            }
        }
    }
}
