//! Turns a row of the format table into the shifts and masks that the generic reader follows.

use cuca_graph::format::{Bits, CHUNK, Codes, Field, Integer, Quantized, Scale, Signs};

use super::panel::LOAD;
use super::rounding::Rounding;

/// The most loads that a block may take.
pub const LOADS: usize = 20;
/// Weights in the run that one [`Plane`] covers.
pub const HALF: usize = CHUNK / 2;

/// `(words[word] >> right & mask) << left`, where `words` are those of all the block's loads.
#[derive(Clone, Copy)]
pub struct Term {
    pub word: usize,
    pub right: u32,
    pub mask: u32,
    pub left: u32,
}

/// A field's items, each the union of as many terms.
pub struct Items {
    pub terms: Vec<Term>,
    pub each: usize,
}

/// Some bits of 16 codes.
#[derive(Clone, Copy)]
pub enum Plane {
    /// A code in each byte of a load's four words.
    Bytes(Term),
    /// A code in each of 16 adjacent bits.
    Bits(Term),
}

pub enum CodePlan {
    Direct {
        planes: Vec<Plane>,
        each: usize,
        table: Option<[u8; 16]>,
    },
    /// `table` has `quads` words for each index.
    Grid {
        index: Items,
        table: Vec<u32>,
        quads: usize,
        signs: Items,
        rule: SignRule,
    },
}

#[derive(Clone, Copy)]
pub enum SignRule {
    /// The table has magnitudes, and this is to be added to their signed values.
    Flip { parity: bool, zero: u32 },
    /// The table has the codes as nudged up. An item covers `1 << shift` weights.
    Nudge { shift: u32 },
}

pub struct ScalePlan {
    pub block: Items,
    pub power_of_two: bool,
    pub factor: f32,
    /// An item for each group of the kernel, and `[flip, times, plus]`: `(item ^ flip) * times + plus`.
    pub groups: Option<(Items, [i32; 3])>,
}

pub struct Plan {
    pub bytes: usize,
    pub chunks: usize,
    /// Where each load starts in the block.
    pub loads: Vec<usize>,
    pub codes: CodePlan,
    /// Flips the top bit of every code, or is 0.
    pub flip: u8,
    pub scale: ScalePlan,
    pub offset: Option<ScalePlan>,
    /// How many bits the codes take.
    pub bits: u32,
    pub rounding: Rounding,
}

#[derive(Default)]
struct Loads(Vec<usize>);

impl Loads {
    /// The first of the four words of a load at `byte`.
    fn at(&mut self, byte: usize) -> usize {
        4 * self.0.iter().position(|&start| start == byte).unwrap_or_else(|| {
            self.0.push(byte);
            self.0.len() - 1
        })
    }

    /// Finds `width` bits within one word, with a new load if none has them so.
    fn term(&mut self, bit: usize, width: usize, left: u32) -> Term {
        let found = self.0.iter().enumerate().find_map(|(load, start)| {
            let within = bit.checked_sub(8 * start)?;
            (within < 8 * LOAD && within % 32 + width <= 32)
                .then_some((4 * load + within / 32, within % 32))
        });
        let (word, right) = found.unwrap_or_else(|| (self.at(bit / 8), bit % 8));
        Term { word, right: right as u32, mask: (1 << width) - 1, left }
    }

    /// With `count` items, of which several may repeat one of the field's.
    fn items(&mut self, field: &Field, count: usize) -> Items {
        let mut terms = vec![];
        for item in 0..count {
            for (piece, left) in placed(field) {
                terms.push(self.term((piece.at)(item * field.count / count), piece.width, left));
            }
        }
        Items { terms, each: field.pieces.len() }
    }

    fn plane(&mut self, piece: &Bits, first: usize, left: u32) -> Option<Plane> {
        let bit = (piece.at)(first);
        let spaced = |step: usize| (0..HALF).all(|i| (piece.at)(first + i) == bit + i * step);
        if spaced(8) && bit % 8 + piece.width <= 8 {
            let mask = ((1 << piece.width) - 1) * 0x0101_0101;
            Some(Plane::Bytes(Term { word: self.at(bit / 8), right: bit as u32 % 8, mask, left }))
        } else {
            (piece.width == 1 && spaced(1)).then(|| Plane::Bits(self.term(bit, HALF, left)))
        }
    }

    fn scale(&mut self, scale: &Scale, groups: usize) -> Option<ScalePlan> {
        let groups = match &scale.group {
            None => None,
            Some((field, Integer::Affine { times, plus })) => {
                Some((self.items(field, groups), [0, *times, *plus]))
            }
            Some((field, Integer::Signed)) => Some((self.items(field, groups), [128, 1, -128])),
            Some((_, Integer::Lookup(_))) => return None,
        };
        let (block, power_of_two) = (self.items(&scale.block, 1), scale.block.width() == 8);
        Some(ScalePlan { block, power_of_two, factor: scale.factor, groups })
    }
}

/// Each piece, with its place in an item.
fn placed(field: &Field) -> impl Iterator<Item = (&Bits, u32)> {
    field.pieces.iter().scan(0, |left, piece| {
        *left += piece.width as u32;
        Some((piece, *left - piece.width as u32))
    })
}

/// `(zero, bits)`: what to add to these codes to make them unsigned, and the bits they then take.
fn span(codes: impl Iterator<Item = i32>) -> (i32, u32) {
    let (low, high) = codes.fold((0, 1), |(low, high), code| (code.min(low), code.max(high)));
    match (high - low).ilog2() + 1 {
        8.. => (128, 8),
        bits => (-low, bits),
    }
}

impl Plan {
    /// `None` for a layout that the reader cannot follow. `unsigned` is [`crate::simd::Simd::UNSIGNED`].
    pub fn new(
        (weights, bytes): (usize, usize),
        parts: &Quantized,
        codebook: &[i8],
        unsigned: bool,
    ) -> Option<Self> {
        let mut loads = Loads::default();
        let (codes, (zero, bits), mut flip) = match &parts.codes {
            Codes::Direct(field, integer) => direct(&mut loads, field, *integer)?,
            Codes::Grid { index, signs } => grid(&mut loads, weights, index, signs, codebook)?,
        };
        let signed = bits == 8 && !unsigned;
        flip ^= if signed { 0x80 } else { 0 };
        let scales = [Some(&parts.scale), parts.offset.as_ref()];
        let groups = scales.iter().flatten().filter_map(|scale| Some(scale.group?.0.count));
        let groups = groups.fold(weights / CHUNK, usize::max);
        let rounding = Rounding {
            group: weights / groups,
            offset: parts.offset.is_some(),
            zero: if signed { 0 } else { zero },
        };
        let scale = loads.scale(&parts.scale, groups)?;
        let offset = match &parts.offset {
            Some(offset) => Some(loads.scale(offset, groups)?),
            None => None,
        };
        let fits =
            loads.0.len() <= LOADS && rounding.group >= HALF && (offset.is_none() || zero == 0);
        let (chunks, loads) = (weights / CHUNK, loads.0);
        fits.then_some(Self { bytes, chunks, loads, codes, flip, scale, offset, bits, rounding })
    }
}

/// The plan, the codes' [`span`], and the bits to flip in what the plan gives to get `code + zero`.
type Planned = (CodePlan, (i32, u32), u8);

fn direct(loads: &mut Loads, field: &Field, integer: Integer) -> Option<Planned> {
    let mut planes = vec![];
    for first in (0..field.count).step_by(HALF) {
        for (piece, left) in placed(field) {
            planes.push(loads.plane(piece, first, left)?);
        }
    }
    let (zero, bits) = span((0..1 << field.width()).map(|item| integer.of(item)));
    let (table, flip) = match integer {
        Integer::Affine { times: 1, plus } if plus == -zero => (None, 0),
        Integer::Signed if field.width() == 8 => (None, 0x80),
        _ if field.width() <= 4 => {
            (Some(std::array::from_fn(|item| (integer.of(item as u32) + zero) as u8)), 0)
        }
        _ => return None,
    };
    Some((CodePlan::Direct { planes, each: field.pieces.len(), table }, (zero, bits), flip))
}

fn grid(
    loads: &mut Loads,
    weights: usize,
    index: &Field,
    signs: &Signs,
    codebook: &[i8],
) -> Option<Planned> {
    let (entry, values) = (weights / index.count, codebook.iter().map(|&value| i32::from(value)));
    if !matches!(entry, 4 | 8) || codebook.len() != entry << index.width() {
        return None;
    }
    let (field, (zero, bits), rule, codes): (_, _, _, Vec<i32>) = match signs {
        Signs::Flip(field) if values.clone().all(|value| value >= 0) => {
            let (zero, bits) = span(values.clone().flat_map(|value| [value, -value]));
            let rule = SignRule::Flip { parity: field.width() == 7, zero: zero as u32 };
            (field, (zero, bits), rule, values.collect())
        }
        Signs::Nudge(field) if weights / field.count >= 8 => {
            let (zero, bits) =
                span(values.clone().flat_map(|value| [8 * value - 1, 8 * value + 1]));
            let rule = SignRule::Nudge { shift: (weights / field.count).ilog2() };
            (field, (zero, bits), rule, values.map(|value| 8 * value + 1 + zero).collect())
        }
        _ => return None,
    };
    let pack = |quad: &[i32; 4]| u32::from_le_bytes(quad.map(|code| code as u8));
    let table = codes.as_chunks().0.iter().map(pack).collect();
    let (index, signs) = (loads.items(index, index.count), loads.items(field, field.count));
    Some((CodePlan::Grid { index, table, quads: entry / 4, signs, rule }, (zero, bits), 0))
}
