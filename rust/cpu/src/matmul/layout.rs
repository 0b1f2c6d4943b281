//! A row of the format table as plain constants, so that the compiler writes a reader for each row.

use cuca_graph::format::{Bits, CHUNK, Codes, Encoding, FORMATS, Field, Integer, Scale, Signs};

use super::integer::Shape;

/// Indexes into [`Layout::fields`]. A scale's block field comes first, and then its group field.
pub const CODES: usize = 0;
pub const SIGNS: usize = 1;
pub const SCALE: usize = 2;
pub const SCALE_GROUP: usize = 3;
pub const OFFSET: usize = 4;
pub const OFFSET_GROUP: usize = 5;

/// Codes that are read together.
pub const RUN: usize = 16;

/// How a piece of the codes lies in a [`RUN`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spacing {
    /// Each 1 or 2 bits follow the last.
    Packed,
    /// A byte apart.
    Bytes,
    /// A byte apart within each four.
    Quads,
}

impl Spacing {
    /// As the last run of `count` codes has it. For a constant piece this folds into a constant.
    #[inline(always)]
    pub fn of(at: fn(usize) -> usize, width: usize, count: usize) -> Self {
        if width <= 2 && at(1) == at(0) + width {
            Self::Packed
        } else if at(count - 1) == at(count - RUN) + 8 * (RUN - 1) {
            Self::Bytes
        } else {
            Self::Quads
        }
    }
}

/// A [`Field`] by value. Pieces that it lacks have no width; a field that is absent has no items.
#[derive(Clone, Copy)]
pub struct Flat {
    pub count: usize,
    pub pieces: [Bits; 4],
    pub width: usize,
    /// An item stands for `(item ^ flip) * times + plus`, multiplied by `factor`.
    pub flip: u32,
    pub times: i32,
    pub plus: i32,
    pub factor: f32,
    /// Or else an item is an [`Integer::E4m3`].
    pub e4m3: bool,
}

/// How items become `code + zero`.
#[derive(Clone, Copy)]
pub enum Coding {
    /// Some bits of each are flipped, or none.
    Direct(u32),
    Lookup([u8; 16]),
    Ternary(fn(usize) -> u32),
    Flip,
    Nudge,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub weights: usize,
    pub bytes: usize,
    pub fields: [Flat; 6],
    pub coding: Coding,
    pub shape: Shape,
}

const ABSENT: Flat = Flat {
    count: 0,
    pieces: [Bits { width: 0, at: |_| 0 }; 4],
    width: 0,
    flip: 0,
    times: 1,
    plus: 0,
    factor: 1.0,
    e4m3: false,
};

const fn flat(field: &Field) -> Flat {
    let (mut flat, mut piece) = (Flat { count: field.count, ..ABSENT }, 0);
    while piece < field.pieces.len() {
        flat.pieces[piece] = field.pieces[piece];
        flat.width += field.pieces[piece].width;
        piece += 1;
    }
    flat
}

const fn scale_fields(scale: &Scale) -> [Flat; 2] {
    let group = match &scale.group {
        None => ABSENT,
        Some((field, Integer::Affine { times, plus })) => {
            Flat { times: *times, plus: *plus, ..flat(field) }
        }
        Some((field, Integer::Signed)) => Flat { flip: 128, plus: -128, ..flat(field) },
        Some((field, Integer::E4m3)) => Flat { e4m3: true, ..flat(field) },
        Some((_, Integer::Lookup(_))) => panic!("the CPU reader has no lookup for scales"),
    };
    [Flat { factor: scale.factor, ..flat(&scale.block) }, group]
}

/// The coding, the zero that makes the codes unsigned, and the bits that they then take.
const fn direct(width: usize, integer: Integer) -> (Coding, i32, u32) {
    match integer {
        Integer::Affine { times: 1, plus } if width < 8 && plus <= 0 => {
            (Coding::Direct(0), -plus, width as u32)
        }
        Integer::Affine { .. } | Integer::E4m3 => {
            panic!("the CPU reader wants codes of `item - zero`, under 8 bits")
        }
        Integer::Signed => (Coding::Direct(0x80), 128, 8),
        Integer::Lookup(entries) => {
            let (mut largest, mut item) = (1, 0);
            while item < 16 {
                largest |= entries[item].unsigned_abs();
                item += 1;
            }
            let bits = if largest < 64 { largest.ilog2() + 2 } else { 8 };
            let (mut table, zero) = ([0; 16], 1 << (bits - 1));
            while item > 0 {
                item -= 1;
                table[item] = (entries[item] as i32 + zero) as u8;
            }
            (Coding::Lookup(table), zero, bits)
        }
    }
}

impl Layout {
    /// Of row `row`, if that is a quantized format. What the reader cannot follow fails the build.
    pub const fn of(row: usize) -> Option<Self> {
        if row >= FORMATS.len() {
            return None;
        }
        let (weights, bytes) = (FORMATS[row].block, FORMATS[row].bytes);
        let Encoding::Quantized(parts) = &FORMATS[row].encoding else { return None };
        let (codes, signs, (coding, zero, bits)) = match &parts.codes {
            Codes::Direct(field, integer) => {
                (flat(field), ABSENT, direct(flat(field).width, *integer))
            }
            Codes::Ternary { bytes, power } => {
                (flat(bytes), ABSENT, (Coding::Ternary(*power), 1, 2))
            }
            Codes::Grid { index, signs: Signs::Flip(field) } => {
                (flat(index), flat(field), (Coding::Flip, 64, 7))
            }
            Codes::Grid { index, signs: Signs::Nudge(field) } => {
                (flat(index), flat(field), (Coding::Nudge, 16, 5))
            }
        };
        let [scale, scale_group] = scale_fields(&parts.scale);
        let [offset, offset_group] = match &parts.offset {
            Some(offset) => scale_fields(offset),
            None => [ABSENT; 2],
        };
        let halves = scale_group.count * CHUNK > weights || offset_group.count * CHUNK > weights;
        let shape = Shape {
            bits,
            zero,
            group: if halves { 16 } else { 32 },
            offset: parts.offset.is_some(),
        };
        assert!(!shape.offset || zero == 0, "the CPU reader wants unsigned codes with an offset");
        assert!(
            matches!(weights / codes.count, 1 | 4 | 8)
                && signs.count * 8 <= weights
                && bytes <= 256
        );
        let fields = [codes, signs, scale, scale_group, offset, offset_group];
        Some(Self { weights, bytes, fields, coding, shape })
    }

    /// Whether direct codes lie in runs as the reader expects, which only running `at` can tell.
    pub fn has_runs(&self) -> bool {
        let Flat { pieces, count, .. } = self.fields[CODES];
        let skew = (pieces[0].at)(0) / 8 % 4;
        let in_runs = |&Bits { width, at }: &Bits| {
            let (run, step) = match Spacing::of(at, width, count) {
                Spacing::Packed => (RUN, width),
                Spacing::Bytes => (RUN, 8),
                Spacing::Quads => (4, 8),
            };
            (0..count).step_by(run).all(|first| {
                let in_words = at(first) / 8 % 4 == skew && at(first) % 8 + width <= 8;
                (0..run).all(|item| at(first + item) == at(first) + item * step)
                    && (step < 8 || in_words)
            })
        };
        count != self.weights || pieces.iter().filter(|piece| piece.width > 0).all(in_runs)
    }

    /// The codebook as the reader wants it, four codes a word and a spare word at the end. `None` if
    /// an entry is out of range.
    pub fn pack(&self, codebook: &[i8]) -> Option<Vec<u32>> {
        let code = |&entry: &i8| match (self.coding, entry) {
            (Coding::Flip, 0..64) => Some(entry as u8 + 64),
            (Coding::Nudge, -1..=1) => Some((8 * entry + 1 + 16) as u8),
            _ => None,
        };
        let codes: Vec<u8> = codebook.iter().map(code).collect::<Option<_>>()?;
        Some(codes.as_chunks().0.iter().map(|&quad| u32::from_le_bytes(quad)).chain([0]).collect())
    }
}
