//! Weight formats as data. A row of [`FORMATS`] says where a block keeps its bits, and each backend
//! has one reader that turns any row into `weight = scale * code + offset`, with 8-bit codes.

mod reference;
mod table;

pub use reference::Chunk;
pub use table::FORMATS;

/// Weights in a chunk, the unit that every quantized block divides into.
pub const CHUNK: usize = 32;

#[derive(Debug)]
pub struct Format {
    pub name: &'static str,
    /// The type number in a GGUF tensor table.
    pub id: u32,
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a block.
    pub bytes: usize,
    pub encoding: Encoding,
}

#[derive(Debug)]
pub enum Encoding {
    Float(Float),
    Quantized(Quantized),
    /// See [`Format::IDS`].
    Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

#[derive(Debug)]
pub struct Quantized {
    pub codes: Codes,
    pub scale: Scale,
    pub offset: Option<Scale>,
}

/// `width` bits of every item of a field. `at(i)` is where item `i` has them, in bits from the
/// block's start, little-endian.
#[derive(Clone, Copy, Debug)]
pub struct Bits {
    pub width: usize,
    pub at: fn(usize) -> usize,
}

/// `count` unsigned integers a block, each joined from `pieces`, lowest bits first.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub count: usize,
    pub pieces: &'static [Bits],
}

/// How an unsigned field becomes a small signed integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Integer {
    /// `times * item + plus`.
    Affine {
        times: i32,
        plus: i32,
    },
    /// The item is a two's complement byte.
    Signed,
    Lookup(&'static [i8; 16]),
    /// The item is an 8-bit float (E4M3), counted in its smallest step, 2^-9. As in ggml, the sign
    /// is ignored and 0x7f, a NaN, is 0.
    E4m3,
}

#[derive(Debug)]
pub enum Codes {
    /// One item a weight.
    Direct(Field, Integer),
    /// Each item picks a codebook entry of `block / index.count` weights.
    Grid { index: Field, signs: Signs },
    /// Each weight's item is a byte that it shares with others: a fraction of 256, in base 3.
    /// Multiplying by `power(weight)` brings its own digit to the front, and `code = digit - 1`.
    Ternary { bytes: Field, power: fn(usize) -> u32 },
}

#[derive(Debug)]
pub enum Signs {
    /// An item for every 8 weights, whose bit `i` negates weight `i`. Where items have only 7
    /// bits, the eighth makes the number of set bits even.
    Flip(Field),
    /// An item for every `block / count` weights: `code = 8 * entry + 1`, or `- 1` where it is set.
    Nudge(Field),
}

/// `factor * block * group`.
#[derive(Debug)]
pub struct Scale {
    /// One item: an f16; with 8 bits, the power of two `2^(item - 127)`; with none, 1.
    pub block: Field,
    /// An item for every 16 or 32 weights.
    pub group: Option<(Field, Integer)>,
    pub factor: f32,
}

impl Format {
    /// A list of token ids. It is no row of [`FORMATS`], so no backend is given it as a weight.
    pub const IDS: Self = Self { name: "I64", id: 27, block: 1, bytes: 8, encoding: Encoding::Ids };

    pub fn by_id(id: u32) -> Option<&'static Format> {
        FORMATS.iter().find(|format| format.id == id)
    }

    pub fn by_name(name: &str) -> Option<&'static Format> {
        FORMATS.iter().find(|format| format.name == name)
    }

    /// Bytes in a row of `cols` weights, a multiple of the block size.
    pub fn row_bytes(&self, cols: usize) -> usize {
        cols / self.block * self.bytes
    }

    /// As [`Format::row_bytes`], on a GPU. There a ternary digit takes 2 bits.
    pub fn repacked_row_bytes(&self, cols: usize) -> usize {
        match &self.encoding {
            Encoding::Quantized(Quantized { codes: Codes::Ternary { .. }, scale, .. }) => {
                cols / 4 + cols / self.block * scale.block.width() / 8
            }
            _ => self.row_bytes(cols),
        }
    }

    /// Values in the codebook that this format needs, entry after entry; 0 where it needs none.
    pub fn codebook_len(&self) -> usize {
        match &self.encoding {
            Encoding::Quantized(Quantized { codes: Codes::Grid { index, .. }, .. }) => {
                (self.block / index.count) << index.width()
            }
            _ => 0,
        }
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Format {}

impl std::hash::Hash for Format {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Bits {
    #[inline]
    pub fn read(&self, block: &[u8], item: usize) -> u32 {
        let at = (self.at)(item);
        let bytes = block[at / 8..(at + self.width).div_ceil(8)].iter().rev();
        let word = bytes.fold(0, |word, &byte| word << 8 | u32::from(byte));
        word >> (at % 8) & ((1 << self.width) - 1)
    }
}

impl Field {
    /// Bits in an item.
    pub fn width(&self) -> usize {
        self.pieces.iter().map(|piece| piece.width).sum()
    }

    #[inline]
    pub fn read(&self, block: &[u8], item: usize) -> u32 {
        let pieces = self.pieces.iter().rev();
        pieces.fold(0, |high, piece| high << piece.width | piece.read(block, item))
    }
}

impl Integer {
    #[inline]
    pub fn of(self, item: u32) -> i32 {
        match self {
            Self::Affine { times, plus } => times * item as i32 + plus,
            Self::Signed => i32::from(item as i8),
            Self::Lookup(table) => i32::from(table[item as usize]),
            Self::E4m3 => match (item >> 3 & 15, item as i32 & 7) {
                _ if item == 0x7f => 0,
                (0, mantissa) => mantissa,
                (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
            },
        }
    }
}

/// For [`Codes::Ternary`]: the digits that `power` brings to the front of four bytes, a byte each.
#[inline]
pub fn ternary_digits(bytes: u32, power: u32) -> u32 {
    // Every other byte at a time, so that products have room.
    let tripled = |bytes: u32| (((bytes & 0x00ff_00ff) * power) & 0x00ff_00ff) * 3;
    (tripled(bytes) >> 8 & 0x0003_0003) | (tripled(bytes >> 8) & 0x0300_0300)
}
