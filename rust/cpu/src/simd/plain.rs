//! Arrays for vectors: what runs on any processor.

use bytemuck::cast;
use half::f16;

use super::{SPREAD, Simd};

#[derive(Clone, Copy)]
pub struct Plain;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints([u32; 4]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats([f32; 4]);

#[inline(always)]
fn lanes<T>(lane: impl Fn(usize) -> T) -> [T; 4] {
    [lane(0), lane(1), lane(2), lane(3)]
}

operators! { Ints:
    Add add(Self) = |a, b| lanes(|i| a[i].wrapping_add(b.0[i]));
    Sub sub(Self) = |a, b| lanes(|i| a[i].wrapping_sub(b.0[i]));
    Mul mul(Self) = |a, b| lanes(|i| a[i].wrapping_mul(b.0[i]));
    BitAnd bitand(Self) = |a, b| lanes(|i| a[i] & b.0[i]);
    BitOr bitor(Self) = |a, b| lanes(|i| a[i] | b.0[i]);
    BitXor bitxor(Self) = |a, b| lanes(|i| a[i] ^ b.0[i]);
    Shl shl(u32) = |a, b| lanes(|i| a[i] << b);
    Shr shr(u32) = |a, b| lanes(|i| a[i] >> b);
}
operators! { Floats:
    Add add(Self) = |a, b| lanes(|i| a[i] + b.0[i]);
    Mul mul(Self) = |a, b| lanes(|i| a[i] * b.0[i]);
}

/// The f16 in the low bits, without branches so that it vectorises.
#[inline(always)]
fn from_half(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16)
}

impl Simd for Plain {
    const LANES: usize = 4;
    const TOKENS: usize = 1;
    const VECTORS: usize = 2;

    type Ints = Ints;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn ints(self, value: u32) -> Ints {
        Ints([value; 4])
    }

    #[inline(always)]
    fn floats(self, value: f32) -> Floats {
        Floats([value; 4])
    }

    #[inline(always)]
    fn convert(self, ints: Ints) -> Floats {
        Floats(lanes(|i| ints.0[i] as i32 as f32))
    }

    #[inline(always)]
    fn halves(self, ints: Ints) -> [Floats; 2] {
        [Floats(lanes(|i| from_half(ints.0[i]))), Floats(lanes(|i| from_half(ints.0[i] >> 16)))]
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(lanes(|i| a.0[i] * b.0[i] + c.0[i]))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(lanes(|i| if a.0[i] > b.0[i] { a.0[i] } else { b.0[i] }))
    }

    #[inline(always)]
    fn reduce(self, x: Floats, join: impl Fn(Floats, Floats) -> Floats) -> f32 {
        let x = join(x, Floats(lanes(|i| x.0[i ^ 2])));
        join(x, Floats(lanes(|i| x.0[i ^ 1]))).0[0]
    }

    #[inline(always)]
    fn spread(self, bits: Ints) -> Ints {
        Ints(lanes(|i| SPREAD[bits.0[i] as usize % 16]))
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Ints) -> Ints {
        Ints(cast(cast::<_, [u8; 16]>(bytes.0).map(|byte| table[usize::from(byte & 15)])))
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: Ints, codes: Ints, x: Ints) -> Ints {
        let (codes, x): ([i16; 8], [i16; 8]) = (cast(codes.0), cast(x.0));
        let mut pairs = [0; 8];
        for i in 0..8 {
            pairs[i] = (codes[i] >> 8) * (x[i] >> 8) + (codes[i] << 8 >> 8) * (x[i] << 8 >> 8);
        }
        let pairs: [i32; 4] = cast(pairs);
        sums + Ints(lanes(|i| ((pairs[i] >> 16) + (pairs[i] << 16 >> 16)) as u32))
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Ints; 4] {
        // SAFETY: the caller's promise.
        let rows =
            lanes(|row| unsafe { first.add(row * stride).cast::<[u32; 4]>().read_unaligned() });
        lanes(|word| Ints(lanes(|row| rows[row][word])))
    }

    #[inline(always)]
    unsafe fn pairs(self, table: &[u32], indexes: Ints) -> [Ints; 2] {
        [0, 1].map(|next| Ints(lanes(|i| table[indexes.0[i] as usize + next])))
    }

    #[inline(always)]
    unsafe fn load_halves(self, from: *const f16) -> Floats {
        // SAFETY: the caller's promise.
        let halves = unsafe { from.cast::<[u16; 4]>().read() };
        Floats(lanes(|i| from_half(halves[i].into())))
    }
}
