//! Every weight format, one row each.

use super::{Bits, Codes, Encoding, Field, Float, Format, Integer, Quantized, Scale, Signs};

/// Items that fill bytes from `byte` on, in runs: the first `run` items take the lowest `width`
/// bits of `run` bytes, the next `run` the bits above, and so on until those bytes are full.
#[inline]
const fn runs(byte: usize, width: usize, run: usize, item: usize) -> usize {
    let layers = 8 / width;
    8 * (byte + item / (run * layers) * run + item % run) + item / run % layers * width
}

/// `field!(count; width @ place, ...)`, where a place is `runs(byte, run)` or `|item| bit`.
macro_rules! field {
    ($count:expr; $($width:literal @ $kind:ident($($place:tt)*)),+) => {
        Field { count: $count, pieces: &[$(field!(@$kind $width, $($place)*)),+] }
    };
    (@runs $width:literal, $byte:expr, $run:expr) => {
        Bits { width: $width, at: |item| runs($byte, $width, $run, item) }
    };
    (@bit $width:literal, $at:expr) => { Bits { width: $width, at: $at } };
}

macro_rules! half_at {
    ($byte:expr) => { field!(1; 16 @ bit(|_| 8 * $byte)) };
}

const fn less(zero: i32) -> Integer {
    Integer::Affine { times: 1, plus: -zero }
}

const PLAIN: Integer = less(0);
const ODD: Integer = Integer::Affine { times: 2, plus: 1 };
const NON_LINEAR: Integer =
    Integer::Lookup(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of a 4-bit float.
const E2M1: Integer = Integer::Lookup(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

// Q4_K and Q5_K pack 8 scales and 8 minimums of 6 bits into bytes 4 to 15.
#[rustfmt::skip]
const K_SCALES: Field = field!(8;
    4 @ bit(|i| if i < 4 { 8 * (4 + i) } else { 8 * (8 + i) }),
    2 @ bit(|i| if i < 4 { 8 * (4 + i) + 4 } else { 8 * i + 6 }));
#[rustfmt::skip]
const K_MINIMUMS: Field = field!(8;
    4 @ bit(|i| if i < 4 { 8 * (8 + i) } else { 8 * (8 + i) + 4 }),
    2 @ bit(|i| if i < 4 { 8 * (8 + i) + 4 } else { 8 * (4 + i) + 6 }));

/// A block with no scale but its groups'.
const NO_BITS: Field = Field { count: 1, pieces: &[] };

/// The byte of a TQ1_0 weight, and its digit there. Runs of 32 and 16 bytes hold five digits each,
/// and the last 4 bytes four.
#[inline]
const fn ternary_place(weight: usize) -> (usize, usize) {
    match weight {
        0..160 => (weight % 32, weight / 32),
        160..240 => (32 + weight % 16, (weight - 160) / 16),
        _ => (48 + weight % 4, (weight - 240) / 4),
    }
}

const fn whole(block: Field, factor: f32) -> Scale {
    Scale { block, group: None, factor }
}

const fn grouped(block: Field, group: Field, integer: Integer, factor: f32) -> Scale {
    Scale { block, group: Some((group, integer)), factor }
}

const fn float(name: &'static str, id: u32, bytes: usize, kind: Float) -> Format {
    Format { name, id, block: 1, bytes, encoding: Encoding::Float(kind) }
}

const fn quantized(
    name: &'static str,
    id: u32,
    (block, bytes): (usize, usize),
    codes: Codes,
    scale: Scale,
    offset: Option<Scale>,
) -> Format {
    let encoding = Encoding::Quantized(Quantized { codes, scale, offset });
    Format { name, id, block, bytes, encoding }
}

#[rustfmt::skip]
pub static FORMATS: &[Format] = &[
    float("F32", 0, 4, Float::F32),
    float("F16", 1, 2, Float::F16),
    float("BF16", 30, 2, Float::Bf16),
    quantized("Q4_0", 2, (32, 18),
        Codes::Direct(field!(32; 4 @ runs(2, 16)), less(8)),
        whole(half_at!(0), 1.0), None),
    quantized("Q4_1", 3, (32, 20),
        Codes::Direct(field!(32; 4 @ runs(4, 16)), PLAIN),
        whole(half_at!(0), 1.0), Some(whole(half_at!(2), 1.0))),
    quantized("Q5_0", 6, (32, 22),
        Codes::Direct(field!(32; 4 @ runs(6, 16), 1 @ runs(2, 1)), less(16)),
        whole(half_at!(0), 1.0), None),
    quantized("Q5_1", 7, (32, 24),
        Codes::Direct(field!(32; 4 @ runs(8, 16), 1 @ runs(4, 1)), PLAIN),
        whole(half_at!(0), 1.0), Some(whole(half_at!(2), 1.0))),
    quantized("Q8_0", 8, (32, 34),
        Codes::Direct(field!(32; 8 @ runs(2, 32)), Integer::Signed),
        whole(half_at!(0), 1.0), None),
    quantized("Q2_K", 10, (256, 84),
        Codes::Direct(field!(256; 2 @ runs(16, 32)), PLAIN),
        grouped(half_at!(80), field!(16; 4 @ bit(|i| 8 * i)), PLAIN, 1.0),
        Some(grouped(half_at!(82), field!(16; 4 @ bit(|i| 8 * i + 4)), PLAIN, -1.0))),
    quantized("Q3_K", 11, (256, 110),
        Codes::Direct(field!(256; 2 @ runs(32, 32), 1 @ runs(0, 32)), less(4)),
        grouped(half_at!(108), field!(16; 4 @ runs(96, 8), 2 @ runs(104, 4)), less(32), 1.0), None),
    quantized("Q4_K", 12, (256, 144),
        Codes::Direct(field!(256; 4 @ runs(16, 32)), PLAIN),
        grouped(half_at!(0), K_SCALES, PLAIN, 1.0),
        Some(grouped(half_at!(2), K_MINIMUMS, PLAIN, -1.0))),
    quantized("Q5_K", 13, (256, 176),
        Codes::Direct(field!(256; 4 @ runs(48, 32), 1 @ runs(16, 32)), PLAIN),
        grouped(half_at!(0), K_SCALES, PLAIN, 1.0),
        Some(grouped(half_at!(2), K_MINIMUMS, PLAIN, -1.0))),
    quantized("Q6_K", 14, (256, 210),
        Codes::Direct(field!(256; 4 @ runs(0, 64), 2 @ runs(128, 32)), less(32)),
        grouped(half_at!(208), field!(16; 8 @ runs(192, 16)), Integer::Signed, 1.0), None),
    quantized("IQ4_NL", 20, (32, 18),
        Codes::Direct(field!(32; 4 @ runs(2, 16)), NON_LINEAR),
        whole(half_at!(0), 1.0), None),
    quantized("IQ4_XS", 23, (256, 136),
        Codes::Direct(field!(256; 4 @ runs(8, 16)), NON_LINEAR),
        grouped(half_at!(0), field!(8; 4 @ runs(4, 1), 2 @ runs(2, 1)), less(32), 1.0), None),
    quantized("MXFP4", 39, (32, 17),
        Codes::Direct(field!(32; 4 @ runs(1, 16)), E2M1),
        whole(field!(1; 8 @ runs(0, 1)), 0.5), None),
    quantized("NVFP4", 40, (64, 36),
        Codes::Direct(field!(64; 4 @ runs(4, 8)), E2M1),
        grouped(NO_BITS, field!(4; 8 @ runs(0, 4)), Integer::E4m3, 1.0 / 1024.0), None),
    // A weight is plus or minus the scale.
    quantized("Q1_0", 41, (128, 18),
        Codes::Direct(field!(128; 1 @ runs(2, 1)), PLAIN),
        whole(half_at!(0), 2.0), Some(whole(half_at!(0), -1.0))),
    quantized("Q2_0", 42, (64, 18),
        Codes::Direct(field!(64; 2 @ runs(2, 1)), less(1)),
        whole(half_at!(0), 1.0), None),
    quantized("TQ1_0", 34, (256, 54),
        Codes::Ternary {
            bytes: field!(256; 8 @ bit(|i| 8 * ternary_place(i).0)),
            power: |i| [1, 3, 9, 27, 81][ternary_place(i).1],
        },
        whole(half_at!(52), 1.0), None),
    quantized("TQ2_0", 35, (256, 66),
        Codes::Direct(field!(256; 2 @ runs(0, 32)), less(1)),
        whole(half_at!(64), 1.0), None),
    quantized("IQ2_XXS", 16, (256, 66),
        Codes::Grid {
            index: field!(32; 8 @ bit(|i| 16 + 64 * (i / 4) + 8 * (i % 4))),
            signs: Signs::Flip(field!(32; 7 @ bit(|i| 48 + 64 * (i / 4) + 7 * (i % 4)))),
        },
        grouped(half_at!(0), field!(8; 4 @ bit(|i| 76 + 64 * i)), ODD, 0.125), None),
    quantized("IQ2_XS", 17, (256, 74),
        Codes::Grid {
            index: field!(32; 9 @ bit(|i| 16 + 16 * i)),
            signs: Signs::Flip(field!(32; 7 @ bit(|i| 25 + 16 * i))),
        },
        grouped(half_at!(0), field!(16; 4 @ runs(66, 1)), ODD, 0.125), None),
    quantized("IQ2_S", 22, (256, 82),
        Codes::Grid {
            index: field!(32; 8 @ runs(2, 1), 2 @ runs(66, 1)),
            signs: Signs::Flip(field!(32; 8 @ runs(34, 1))),
        },
        grouped(half_at!(0), field!(16; 4 @ runs(74, 1)), ODD, 0.125), None),
    quantized("IQ3_XXS", 18, (256, 98),
        Codes::Grid {
            index: field!(64; 8 @ runs(2, 1)),
            signs: Signs::Flip(field!(32; 7 @ bit(|i| 8 * 66 + 32 * (i / 4) + 7 * (i % 4)))),
        },
        grouped(half_at!(0), field!(8; 4 @ bit(|i| 8 * 66 + 32 * i + 28)), ODD, 0.25), None),
    quantized("IQ3_S", 21, (256, 110),
        Codes::Grid {
            index: field!(64; 8 @ runs(2, 1), 1 @ runs(66, 1)),
            signs: Signs::Flip(field!(32; 8 @ runs(74, 1))),
        },
        grouped(half_at!(0), field!(8; 4 @ runs(106, 1)), ODD, 1.0), None),
    quantized("IQ1_S", 19, (256, 50),
        Codes::Grid {
            index: field!(32; 8 @ runs(2, 1), 3 @ bit(|i| 8 * 34 + 16 * (i / 4) + 3 * (i % 4))),
            signs: Signs::Nudge(field!(8; 1 @ bit(|i| 8 * 34 + 16 * i + 15))),
        },
        grouped(half_at!(0), field!(8; 3 @ bit(|i| 8 * 34 + 16 * i + 12)), ODD, 0.125), None),
    quantized("IQ1_M", 29, (256, 56),
        Codes::Grid {
            index: field!(32; 8 @ runs(0, 1), 3 @ bit(|i| 8 * 32 + 4 * i)),
            signs: Signs::Nudge(field!(32; 1 @ bit(|i| 8 * 32 + 4 * i + 3))),
        },
        grouped(
            field!(1; 4 @ bit(|_| 396), 4 @ bit(|_| 412), 4 @ bit(|_| 428), 4 @ bit(|_| 444)),
            field!(16; 3 @ bit(|i| 8 * 48 + 16 * (i / 4) + 3 * (i % 4))), ODD, 0.125), None),
];
