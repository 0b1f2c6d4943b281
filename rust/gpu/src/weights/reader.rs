//! The one reader of the format table. See [`Layout`] for where the bits lie.
//!
//! Loading and decoding are apart, so that a kernel can have many loads in flight.

use cubecl::prelude::*;
use cuca_graph::format::{Float, Integer};
use half::f16;

use super::half_scales::step_and_shift;
use super::layout::{CodeItems, Items, Layout, ScaleItems, TILE};
use crate::ops::common::ptx::{in_register, permute};
use crate::ops::common::{Floats, Pair, Quad};

/// One buffer, seen as quads and as words: the lookup table, the tiles, then any biases.
#[derive(CubeLaunch, CubeType)]
pub struct Matrix {
    pub quads: Box<[Quad]>,
    pub words: Box<[u32]>,
    /// The word at which a bias for each row starts, or 0.
    pub bias_at: usize,
    #[cube(comptime)]
    pub layout: Layout,
    /// Each bias is followed by its row's factor: see `Weight::scales`.
    #[cube(comptime)]
    pub scaled: bool,
}

/// The word at which a tile starts, by the sums of [`Layout::tile_words`].
#[cube]
pub fn tile_start(tile: usize, chunks: usize, #[comptime] layout: Layout) -> usize {
    let blocks = chunks / comptime![layout.chunks_per_block()];
    let words =
        (chunks * comptime![layout.bits()] + 3) / 4 + blocks * comptime![layout.block_bits() / 4];
    comptime![layout.table_words()] + tile * ((words + 7) / 8 * 8)
}

#[cube]
pub fn bias(matrix: &Matrix, row: usize) -> f32 {
    let mut bias = 0.0f32;
    if comptime![matrix.scaled] {
        bias = f32::reinterpret(matrix.words[matrix.bias_at + 2 * row]);
    } else if matrix.bias_at != 0 {
        bias = f32::reinterpret(matrix.words[matrix.bias_at + row]);
    }
    bias
}

/// What a row's sum is multiplied by, before its bias.
#[cube]
pub fn row_factor(matrix: &Matrix, row: usize) -> f32 {
    if comptime![matrix.scaled] {
        f32::reinterpret(matrix.words[matrix.bias_at + 2 * row + 1])
    } else {
        1.0f32.runtime()
    }
}

/// The quad of a wide plane that holds an item: `chunk * TILE + row`, of the tile at `start`.
#[cube]
pub fn quad_place(start: usize, item: usize, chunks: usize, #[comptime] plane: usize) -> usize {
    start / 4 + chunks * comptime![plane * TILE] + item
}

/// Likewise the word that holds a chunk's loaded word number `word`, which lies past the wide planes.
#[cube]
pub fn word_place(
    start: usize,
    chunk: usize,
    row: usize,
    chunks: usize,
    #[comptime] word: usize,
    #[comptime] layout: Layout,
) -> usize {
    let plane = comptime![layout.narrow_planes().get(word - layout.bits() / 128 * 4).copied()];
    if comptime![plane.is_some()] {
        let plane = comptime![plane.unwrap()];
        start
            + chunks * comptime![plane.at / 4]
            + (chunk * TILE + row) / comptime![32 / plane.width]
    } else {
        let own = chunk / comptime![layout.chunks_per_block()] * TILE + row;
        let planes = (chunks * comptime![layout.bits()] + 3) / 4;
        start + planes + own / comptime![32 / layout.block_bits()]
    }
}

/// Loads a chunk of one of a tile's rows into slot `slot` of `raw`.
#[cube]
pub fn load(
    matrix: &Matrix,
    start: usize,
    row: usize,
    chunk: usize,
    chunks: usize,
    raw: &mut Array<u32>,
    #[comptime] slot: usize,
) {
    let layout = comptime![matrix.layout];
    let (first, quads) = comptime![(slot * layout.loaded_words(), layout.bits() / 128)];
    let item = chunk * TILE + row;
    #[unroll]
    for plane in 0..quads {
        let quad = matrix.quads[quad_place(start, item, chunks, plane)];
        #[unroll]
        for i in 0..4usize {
            raw[comptime![first + 4 * plane + i]] = quad.extract(i);
        }
    }
    #[unroll]
    for word in comptime![4 * quads]..comptime![layout.loaded_words()] {
        raw[comptime![first + word]] =
            matrix.words[word_place(start, chunk, row, chunks, word, layout)];
    }
}

/// Item `item` of the word that holds it, of a plane whose items have `width` bits.
#[cube]
fn item_of(word: u32, item: usize, #[comptime] width: usize) -> u32 {
    if comptime![width == 32] {
        word
    } else {
        (word >> (item % comptime![32 / width] * width) as u32) & comptime![(1u32 << width) - 1]
    }
}

/// Joins what [`load`] loaded into the record, with the block's shared bits in a last word.
#[cube]
pub fn record(
    raw: &Array<u32>,
    row: usize,
    chunk: usize,
    #[comptime] slot: usize,
    #[comptime] layout: Layout,
) -> Array<u32> {
    let (first, whole) = comptime![(slot * layout.loaded_words(), layout.bits() / 128 * 4)];
    let words = comptime![layout.bits().div_ceil(32)];
    let mut record = Array::<u32>::new(comptime![words + 1]);
    #[unroll]
    for i in 0..comptime![words + 1] {
        if comptime![i < whole] {
            record[i] = raw[comptime![first + i]];
        } else {
            record[i] = 0u32;
        }
    }
    #[unroll]
    for i in 0..comptime![layout.narrow_planes().len()] {
        let plane = comptime![layout.narrow_planes()[i]];
        let item = if comptime![plane.width < 4] { chunk * TILE + row } else { row };
        let piece = item_of(raw[comptime![first + whole + i]], item, plane.width);
        record[comptime![plane.at / 32]] |= piece << comptime![plane.at as u32 % 32];
    }
    if comptime![layout.block_bits() > 0] {
        let word = raw[comptime![first + layout.loaded_words() - 1]];
        record[words] = item_of(word, row, comptime![layout.block_bits()]);
    }
    record
}

#[cube]
pub fn field(record: &Array<u32>, #[comptime] items: Items, #[comptime] item: usize) -> u32 {
    let at = comptime![items.at + item * items.width];
    let mut bits = record[comptime![at / 32]] >> comptime![at as u32 % 32];
    if comptime![at % 32 + items.width > 32] {
        bits |= record[comptime![at / 32 + 1]] << comptime![32 - at as u32 % 32];
    }
    bits & comptime![(1u32 << items.width) - 1]
}

/// The `width` bits that weights `4 * four..` have in the plane at word `at`, moved up by `up`.
#[cube]
fn code_bits(
    record: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] width: usize,
    #[comptime] four: usize,
    #[comptime] up: usize,
) -> u32 {
    let word = record[comptime![at + four / (8 / width)]];
    let from = comptime![four % (8 / width) * width];
    let moved = if comptime![from >= up] {
        word >> comptime![(from - up) as u32]
    } else {
        word << comptime![(up - from) as u32]
    };
    moved & comptime![(((1u32 << width) - 1) << up) * 0x0101_0101]
}

/// Whether a format's table of 16 codes is read from registers, which takes NVIDIA's `prmt`. Lookups in
/// memory hold a card like the H100 to half its bandwidth.
#[cube]
pub fn looks_up_in_registers(#[comptime] layout: Layout) -> comptime_type!(bool) {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    comptime![layout.lookup().is_some() && device.identity.fingerprint.starts_with("ptx")]
}

/// The magnitudes of the `negative` or the other codes among four weights, and 0 for the rest: to
/// `prmt` a selector's top bit means a byte's sign, and these bytes have none.
///
/// Each eight weights come in the order 0 4 1 5, 2 6 3 7, as their nibbles lie.
#[cube]
pub fn magnitudes(
    record: &Array<u32>,
    #[comptime] four: usize,
    #[comptime] negative: bool,
    #[comptime] layout: Layout,
) -> u32 {
    let (table, top) = comptime![layout.magnitudes(negative)];
    let nibbles = record[comptime![four / 2]] ^ comptime![top * 0x1111_1111];
    let (low, high) = comptime![(table[0], table[1])];
    permute(in_register(low, 1u32), high.runtime(), nibbles >> comptime![four as u32 % 2 * 16])
}

/// As [`magnitudes`], the codes plus 128. No byte borrows.
#[cube]
fn raised_codes(record: &Array<u32>, #[comptime] four: usize, #[comptime] layout: Layout) -> u32 {
    magnitudes(record, four, false, layout) + 0x8080_8080u32
        - magnitudes(record, four, true, layout)
}

/// The codes of weights `4 * four..4 * four + 4`, a byte each. Add `Record::unsigned_plus`.
#[cube]
pub fn codes(matrix: &Matrix, record: &Array<u32>, #[comptime] four: usize) -> u32 {
    codes_by(&matrix.words, record, four, comptime![matrix.layout])
}

/// Likewise, by any copy of the words in front of the first tile.
#[cube]
pub fn codes_by(
    table: &[u32],
    record: &Array<u32>,
    #[comptime] four: usize,
    #[comptime] layout: Layout,
) -> u32 {
    let kind = comptime![layout.record().codes];
    let in_registers = looks_up_in_registers(layout);
    match kind {
        CodeItems::Direct { low, high, integer } => {
            if comptime![in_registers] {
                let first = raised_codes(record, comptime![four / 2 * 2], layout);
                let second = raised_codes(record, comptime![four / 2 * 2 + 1], layout);
                let bytes = comptime![if four % 2 == 0 { 0x6420u32 } else { 0x7531u32 }];
                permute(first, second, bytes.runtime()) ^ 0x8080_8080u32
            } else if comptime![matches!(integer, Integer::Lookup(_))] {
                // Two looks give two codes of this word and two of the next; the compiler shares them.
                let mut pairs = Array::<u32>::new(2usize);
                #[unroll]
                for half in 0..2usize {
                    let bytes = record[comptime![four / 2]] >> comptime![16 * half as u32];
                    pairs[half] = table[(bytes & 255u32) as usize]
                        | (table[((bytes >> 8u32) & 255u32) as usize] << 8u32);
                }
                if comptime![four % 2 == 0] {
                    (pairs[0usize] & 0xffffu32) | (pairs[1usize] << 16u32)
                } else {
                    (pairs[0usize] >> 16u32) | (pairs[1usize] & 0xffff_0000u32)
                }
            } else if comptime![high > 0] {
                code_bits(record, 0usize, low, four, 0usize)
                    | code_bits(record, low, high, four, low)
            } else {
                code_bits(record, 0usize, low, four, 0usize)
            }
        }
        CodeItems::Grid { index, signs, nudge } => {
            let words = comptime![8 / index.count];
            let entry = field(record, index, comptime![four / words]) as usize;
            let word = table[entry * words + comptime![four % words]];
            let mut bits = field(record, signs, comptime![four * signs.count / 8]);
            if nudge {
                // Bytewise 8 * entry ± 1. With the top bits flipped, no byte borrows.
                let eights = ((word << 3u32) & 0xf8f8_f8f8u32) ^ 0x8080_8080u32;
                (eights + 0x0101_0101u32 - bits * 0x0202_0202u32) ^ 0x8080_8080u32
            } else {
                if comptime![signs.width == 7] {
                    bits |= (bits.count_ones() & 1u32) << 7u32;
                }
                // Bit i spreads to byte i. Entries are never 0, so negating does not carry.
                let four_bits = (bits >> comptime![four as u32 % 2 * 4]) & 15u32;
                let ones = (four_bits * 0x0020_4081u32) & 0x0101_0101u32;
                (word ^ (ones * 255u32)) + ones
            }
        }
    }
}

#[cube]
fn read_scale(
    record: &Array<u32>,
    #[comptime] items: ScaleItems,
    #[comptime] half: usize,
    #[comptime] layout: Layout,
) -> f32 {
    let shared =
        comptime![if layout.block_bits() > 0 { layout.bits().next_multiple_of(32) } else { 0 }];
    let at = comptime![items.block.at + shared];
    let mut scale = if comptime![items.block.width == 8] {
        f32::reinterpret(field(record, items.block, 0usize) << 23u32)
    } else {
        f32::cast_from(
            Pair::reinterpret(record[comptime![at / 32]]).extract(comptime![at / 16 % 2]),
        )
    };
    if comptime![items.group.count > 0] {
        let item = field(record, items.group, comptime![half % items.group.count]);
        let integer = comptime![items.integer];
        let group = match integer {
            Integer::Affine { times, plus } => i32::reinterpret(item) * times + plus,
            _ => i32::reinterpret(item << 24u32) >> 24i32,
        };
        scale *= f32::cast_from(group);
    }
    scale * comptime![items.factor]
}

/// The scale of weights `16 * half..16 * half + 16`.
#[cube]
pub fn scale(record: &Array<u32>, #[comptime] half: usize, #[comptime] layout: Layout) -> f32 {
    let items = comptime![layout.record().scale];
    if comptime![items.integer == Integer::E4m3] {
        // With its bits in an f16's places, the item is 2^17 times smaller.
        let item = field(record, items.group, half);
        let bits = select(item == 0x7fu32, 0u32, (item & 0x7fu32) << 7u32);
        f32::cast_from(Pair::reinterpret(bits).extract(0usize))
            * comptime![131_072.0 * items.factor]
    } else {
        read_scale(record, items, half, layout)
    }
}

/// Their offset, in a format that has one.
#[cube]
pub fn offset(record: &Array<u32>, #[comptime] half: usize, #[comptime] layout: Layout) -> f32 {
    read_scale(record, comptime![layout.record().offset.unwrap()], half, layout)
}

/// Weights `4 * four..4 * four + 4`, in order.
#[cube]
pub fn floats(matrix: &Matrix, record: &Array<u32>, #[comptime] four: usize) -> Floats {
    let layout = comptime![matrix.layout];
    let mut values = Floats::empty();
    #[unroll]
    for i in 0..4usize {
        let at = comptime![4 * four + [0, 2, 1, 3][i]];
        let value = if comptime![layout.float() == Some(Float::F32)] {
            f32::reinterpret(record[at])
        } else if comptime![layout.float() == Some(Float::F16)] {
            f32::cast_from(Pair::reinterpret(record[comptime![at / 2]]).extract(comptime![at % 2]))
        } else if comptime![layout.float() == Some(Float::Bf16)] {
            f32::reinterpret(record[comptime![at / 2]] >> comptime![at as u32 % 2 * 16] << 16u32)
        } else {
            let byte = codes(matrix, record, four) << comptime![24 - 8 * i as u32];
            let code = (i32::reinterpret(byte) >> 24i32)
                + comptime![layout.record().unsigned_plus().unwrap_or(0)];
            let mut value = f32::cast_from(code) * scale(record, comptime![four / 4], layout);
            if comptime![layout.record().offset.is_some()] {
                value += offset(record, comptime![four / 4], layout);
            }
            value
        };
        values.insert(i, value);
    }
    values
}

/// The values rounded to a half's 11 bits, or what that leaves of them. A compiler may drop a
/// conversion there and back, but not a mask.
#[cube]
pub fn high_or_low(values: Floats, low: bool) -> Floats {
    let mut part = Floats::empty();
    #[unroll]
    for i in 0..4usize {
        let high =
            f32::reinterpret((u32::reinterpret(values.extract(i)) + 0x1000u32) & 0xffff_e000u32);
        part.insert(i, select(low, values.extract(i) - high, high));
    }
    part
}

#[cube]
pub fn pack(low: f32, high: f32) -> u32 {
    let mut both = Vector::<f32, Const<2>>::empty();
    both.insert(0usize, low);
    both.insert(1usize, high);
    u32::reinterpret(Pair::cast_from(both))
}

/// `(bits & mask) ^ flips`. With two constants, NVIDIA's compilers would make that two instructions.
#[cube]
fn masked(bits: u32, zero: u32, #[comptime] mask: u32, #[comptime] flips: u32) -> u32 {
    let device = cubecl::frontend::comptime::device_properties();
    if comptime![device.identity.fingerprint.starts_with("ptx")] {
        let both: u32;
        gpu_asm!(
            "lop3.b32 {}, {}, {mask}, {flips}, 0x6a;",
            out(_) both, in(_) bits, options(nomem, pure),
        );
        both
    } else {
        (bits & mask) ^ (flips + zero)
    }
}

/// The two codes of word `i` of [`halves`], exactly. Each is put into the mantissa of a power of two,
/// where its last bit weighs 1, and that power is then taken away.
#[cube]
fn code_pair(matrix: &Matrix, record: &Array<u32>, zero: u32, #[comptime] i: usize) -> Pair {
    let parts = comptime![matrix.layout.record()];
    let (plus, odd) = comptime![(parts.unsigned_plus(), i as u32 % 2 * 8)];
    let nibbles = comptime![
        plus.is_some() && matches!(parts.codes, CodeItems::Direct { low: 4, high: 0, .. })
    ];
    let bits =
        if nibbles { record[comptime![i / 4]] } else { codes(matrix, record, comptime![i / 2]) };
    let (mask, flips, power) = comptime![match (nibbles, i / 2 % 2) {
        // A high nibble stays where it is.
        (true, 1) => (0x00f0_00f0u32, 0x5400_5400u32, 64.0f32),
        (true, _) => (0x000f_000f, 0x6400_6400, 1024.0),
        // A signed code has its top bit flipped.
        _ => (0x00ff_00ff, if plus.is_some() { 0x6400_6400 } else { 0x6480_6480 }, 1024.0),
    }];
    let origin = comptime![f16::from_f32(power - plus.unwrap_or(-128) as f32).to_bits() as u32];
    let device = cubecl::frontend::comptime::device_properties().comptime();
    let raised = if comptime![
        !nibbles && plus.is_some() && device.identity.fingerprint.starts_with("ptx")
    ] {
        // Whole bytes need no shift.
        permute(bits, in_register(flips, 1u32), comptime![0x5250 + i as u32 % 2 * 0x0101].runtime())
    } else {
        masked(bits >> odd, zero, mask, flips)
    };
    Pair::reinterpret(raised) - Pair::reinterpret(comptime![origin * 0x1_0001].runtime())
}

/// The chunk as 16 words of two halves. Each four weights come in the order 0 2 1 3.
/// `low` says which half of F32 weights: see `Layout::passes`. `zero` is 0; if the compiler cannot
/// know that, it keeps a constant in a register, which saves NVIDIA's Vulkan driver an instruction a word.
#[cube]
pub fn halves(matrix: &Matrix, record: &Array<u32>, low: bool, zero: u32) -> Array<u32> {
    some_halves(matrix, record, low, zero, 0usize, 16usize)
}

/// `count` of those words from `first` on, both even.
#[cube]
pub fn some_halves(
    matrix: &Matrix,
    record: &Array<u32>,
    low: bool,
    zero: u32,
    #[comptime] first: usize,
    #[comptime] count: usize,
) -> Array<u32> {
    let layout = comptime![matrix.layout];
    let mut words = Array::<u32>::new(count);
    if comptime![layout.float() == Some(Float::F16)] {
        #[unroll]
        for i in 0..count {
            words[i] = record[comptime![first + i]];
        }
    } else if comptime![layout.float().is_some()] {
        #[unroll]
        for four in 0..comptime![count / 2] {
            let mut values = floats(matrix, record, comptime![first / 2 + four]);
            if comptime![layout.passes() > 1] {
                values = high_or_low(values, low);
            }
            words[comptime![2 * four]] = pack(values.extract(0usize), values.extract(2usize));
            words[comptime![2 * four + 1]] = pack(values.extract(1usize), values.extract(3usize));
        }
    } else {
        #[unroll]
        for half in comptime![first / 8]..comptime![(first + count).div_ceil(8)] {
            let (step, shift) = step_and_shift(record, half, layout);
            #[unroll]
            for i in comptime![first.max(8 * half)]..comptime![(first + count).min(8 * half + 8)] {
                words[comptime![i - first]] =
                    u32::reinterpret(fma(code_pair(matrix, record, zero, i), step, shift));
            }
        }
    }
    words
}
