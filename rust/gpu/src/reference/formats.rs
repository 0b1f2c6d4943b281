//! Unpacks any row of the format table on the device: each field is cut out of the file's words
//! with a gather, a shift and a mask, and its values are looked up in a small table.

use burn_backend::DType;
use burn_backend::ops::IntTensorOps;
use burn_cubecl::CubeBackend as Burn;
use cubecl::Device;
use cuca_graph::Weight;
use cuca_graph::format::{
    Bits, Codes, Encoding, Field, Float, Format, Integer, Scale, Signs, ternary_digits,
};
use half::{bf16, f16};

use super::tensor::Tensor;

/// Blocks that are unpacked together. So many fill whole 32-bit words: `Format::bytes` of them.
pub const BLOCKS: usize = 4;

const HALF: Field = Field { count: 1, pieces: &[Bits { width: 16, at: |_| 0 }] };

/// How to make weights of a format's fields.
pub enum Reader {
    /// The words are the weights.
    F32,
    Lookup(Box<Lookup>),
    Product(Box<[Reader; 2]>),
    Sum(Box<[Reader; 2]>),
}

pub struct Lookup {
    pieces: Vec<Piece>,
    /// For ternary codes: what each item is first multiplied by, modulo 256.
    powers: Option<Tensor>,
    /// [1, items, values for an item].
    table: Tensor,
}

/// Some bits of every item in [`BLOCKS`] blocks.
struct Piece {
    width: usize,
    /// The word that has an item's lowest bit, and that bit's place in it.
    low: [Tensor; 2],
    /// Where some items run into the next word: that word, and how far up its bits belong.
    high: Option<[Tensor; 2]>,
}

impl Reader {
    pub fn new(device: &Device, weight: &Weight) -> Self {
        let builder = Builder { device, format: weight.format };
        let parts = match &weight.format.encoding {
            Encoding::Float(Float::F32) => return Self::F32,
            Encoding::Float(Float::F16) => return builder.lookup(HALF, |i| [half(i)]),
            Encoding::Float(Float::Bf16) => {
                return builder.lookup(HALF, |i| [bf16::from_bits(i as u16).to_f32()]);
            }
            Encoding::Quantized(parts) => parts,
            Encoding::Ids => unreachable!("no weight is a list of ids"),
        };
        let codes = builder.codes(&parts.codes, &weight.codebook);
        let scaled = Self::Product([codes, builder.scale(&parts.scale)].into());
        match &parts.offset {
            Some(offset) => Self::Sum([scaled, builder.scale(offset)].into()),
            None => scaled,
        }
    }

    /// From words [1, runs of [`BLOCKS`] blocks, words in one] to values in the file's order.
    pub fn unpack(&self, words: &Tensor) -> Tensor {
        // Each value of the second part applies to a run of values of the first.
        let both = |[fine, coarse]: &[Reader; 2]| {
            let (fine, coarse) = (fine.unpack(words), coarse.unpack(words));
            let runs = coarse.len();
            (fine.reshape([1, runs, fine.len() / runs]), coarse.reshape([1, runs, 1]))
        };
        match self {
            Self::F32 => words.clone().with_dtype(DType::F32),
            Self::Lookup(lookup) => {
                let Lookup { pieces, powers, table } = &**lookup;
                let mut pieces = pieces.iter().rev();
                let top = pieces.next().expect("a field has bits").read(words);
                let items = pieces.fold(top, |high, piece| {
                    let width = (piece.width as u32).into();
                    let high = high.map(|high| Burn::bitwise_left_shift_scalar(high, width));
                    high.zip(&piece.read(words), Burn::bitwise_or)
                });
                let raised = |items: Tensor, powers| items.zip(powers, Burn::int_mul).mask(255);
                table.select(1, &powers.iter().fold(items, raised))
            }
            Self::Product(parts) => {
                let (fine, coarse) = both(parts);
                fine * &coarse
            }
            Self::Sum(parts) => {
                let (fine, coarse) = both(parts);
                fine + &coarse
            }
        }
    }
}

impl Piece {
    fn read(&self, words: &Tensor) -> Tensor {
        let mut bits = words.select(2, &self.low[0]).zip(&self.low[1], Burn::bitwise_right_shift);
        if let Some([word, shift]) = &self.high {
            let rest = words.select(2, word).zip(shift, Burn::bitwise_left_shift);
            bits = bits.zip(&rest, Burn::bitwise_or);
        }
        bits.mask((1 << self.width) - 1)
    }
}

fn half(bits: u32) -> f32 {
    f16::from_bits(bits as u16).to_f32()
}

struct Builder<'a> {
    device: &'a Device,
    format: &'a Format,
}

impl Builder<'_> {
    fn codes(&self, codes: &Codes, codebook: &[i8]) -> Reader {
        let (index, signs) = match codes {
            Codes::Direct(field, integer) => return self.integers(*field, *integer),
            Codes::Ternary { bytes, power } => {
                let mut digits = self.table(*bytes, |item| [ternary_digits(item, 1) as f32 - 1.0]);
                let powers =
                    (0..BLOCKS * bytes.count).map(|item| power(item % bytes.count) as usize);
                digits.powers = Some(Tensor::indices(self.device, powers));
                return Reader::Lookup(Box::new(digits));
            }
            Codes::Grid { index, signs } => (index, signs),
        };
        let length = self.format.block / index.count;
        let entries = |times: f32| {
            self.lookup(*index, |item| {
                let entry = &codebook[item as usize * length..][..length];
                entry.iter().map(move |&code| times * f32::from(code))
            })
        };
        let sign = |bit: u32| 1.0 - 2.0 * (bit & 1) as f32;
        match signs {
            Signs::Flip(field) => {
                let flips = self.lookup(*field, |item| {
                    let eighth = if field.width() == 7 { item.count_ones() & 1 } else { 0 };
                    (0..8).map(move |bit| sign((item | eighth << 7) >> bit))
                });
                Reader::Product([entries(1.0), flips].into())
            }
            Signs::Nudge(field) => {
                Reader::Sum([entries(8.0), self.lookup(*field, |item| [sign(item)])].into())
            }
        }
    }

    fn scale(&self, scale: &Scale) -> Reader {
        if let (Some((field, integer)), 0) = (scale.group, scale.block.width()) {
            return self.lookup(field, |item| [integer.of(item) as f32 * scale.factor]);
        }
        let block = self.lookup(scale.block, |item| match scale.block.width() {
            8 => [(2f64.powi(item as i32 - 127) * f64::from(scale.factor)) as f32],
            _ => [half(item) * scale.factor],
        });
        match scale.group {
            Some((field, integer)) => {
                Reader::Product([self.integers(field, integer), block].into())
            }
            None => block,
        }
    }

    fn integers(&self, field: Field, integer: Integer) -> Reader {
        self.lookup(field, |item| [integer.of(item) as f32])
    }

    fn lookup<I>(&self, field: Field, values: impl Fn(u32) -> I) -> Reader
    where
        I: IntoIterator<Item = f32>,
    {
        Reader::Lookup(Box::new(self.table(field, values)))
    }

    fn table<I>(&self, field: Field, values: impl Fn(u32) -> I) -> Lookup
    where
        I: IntoIterator<Item = f32>,
    {
        let items = 1 << field.width();
        let values: Vec<f32> = (0..items as u32).flat_map(values).collect();
        Lookup {
            powers: None,
            pieces: field.pieces.iter().map(|bits| self.piece(bits, field.count)).collect(),
            table: Tensor::floats(self.device, [1, items, values.len() / items], values),
        }
    }

    fn piece(&self, bits: &Bits, count: usize) -> Piece {
        let words = self.format.bytes;
        let place = |item: usize| item / count * self.format.bytes * 8 + (bits.at)(item % count);
        let places: Vec<usize> = (0..BLOCKS * count).map(place).collect();
        let each = |of: &dyn Fn(usize) -> usize| {
            Tensor::indices(self.device, places.iter().map(|&place| of(place)))
        };
        // For an item that ends within its word, the next word's bits land above the mask.
        let high = places.iter().any(|place| place % 32 + bits.width > 32).then(|| {
            [each(&|at| (at / 32 + 1).min(words - 1)), each(&|at| (32 - at % 32).min(31))]
        });
        Piece { width: bits.width, low: [each(&|at| at / 32), each(&|at| at % 32)], high }
    }
}
