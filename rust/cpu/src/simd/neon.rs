//! NEON with dot products. The folder's note says why each `unsafe` intrinsic is sound.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::f16;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Neon {
    has_i8mm: bool,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints(uint32x4_t);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(float32x4_t);

operators! { Ints:
    Add add(Self) = |a, b| vaddq_u32(a, b.0);
    Sub sub(Self) = |a, b| vsubq_u32(a, b.0);
    Mul mul(Self) = |a, b| vmulq_u32(a, b.0);
    BitAnd bitand(Self) = |a, b| vandq_u32(a, b.0);
    BitOr bitor(Self) = |a, b| vorrq_u32(a, b.0);
    BitXor bitxor(Self) = |a, b| veorq_u32(a, b.0);
    Shl shl(u32) = |a, b| vshlq_u32(a, vdupq_n_s32(b as i32));
    Shr shr(u32) = |a, b| vshlq_u32(a, vdupq_n_s32(-(b as i32)));
}
operators! { Floats:
    Add add(Self) = |a, b| vaddq_f32(a, b.0);
    Mul mul(Self) = |a, b| vmulq_f32(a, b.0);
}

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self { has_i8mm: false })
    }

    pub fn detect_i8mm() -> Option<Self> {
        Self::detect()
            .filter(|_| is_aarch64_feature_detected!("i8mm"))
            .map(|_| Self { has_i8mm: true })
    }

    pub fn has_i8mm(self) -> bool {
        self.has_i8mm
    }
}

/// In assembly, since stable Rust lacks the intrinsic.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only the registers named.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> Floats {
    let floats;
    // SAFETY: it touches only the registers named, and is part of the base instruction set.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags));
    }
    Floats(floats)
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TOKENS: usize = 6;
    const VECTORS: usize = 4;

    type Ints = Ints;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn ints(self, value: u32) -> Ints {
        Ints(unsafe { vdupq_n_u32(value) })
    }

    #[inline(always)]
    fn floats(self, value: f32) -> Floats {
        Floats(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    fn convert(self, ints: Ints) -> Floats {
        Floats(unsafe { vcvtq_f32_s32(vreinterpretq_s32_u32(ints.0)) })
    }

    #[inline(always)]
    fn halves(self, ints: Ints) -> [Floats; 2] {
        unsafe { [from_halves(vmovn_u32(ints.0)), from_halves(vshrn_n_u32::<16>(ints.0))] }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(unsafe { vfmaq_f32(c.0, a.0, b.0) })
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(unsafe { vmaxq_f32(a.0, b.0) })
    }

    #[inline(always)]
    fn reduce(self, x: Floats, join: impl Fn(Floats, Floats) -> Floats) -> f32 {
        unsafe {
            let x = join(x, Floats(vextq_f32::<2>(x.0, x.0)));
            vgetq_lane_f32::<0>(join(x, Floats(vrev64q_f32(x.0))).0)
        }
    }

    #[inline(always)]
    fn spread(self, bits: Ints) -> Ints {
        let (copies, own) =
            ((bits & self.ints(15)) * self.ints(0x0101_0101), self.ints(0x0804_0201));
        Ints(unsafe {
            vreinterpretq_u32_u8(vtstq_u8(
                vreinterpretq_u8_u32(copies.0),
                vreinterpretq_u8_u32(own.0),
            ))
        })
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Ints) -> Ints {
        unsafe {
            let entries = vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(bytes.0));
            Ints(vreinterpretq_u32_u8(entries))
        }
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: Ints, codes: Ints, x: Ints) -> Ints {
        Ints(unsafe { signed_dot(sums.0, codes.0, x.0) })
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Ints; 4] {
        unsafe {
            let row = |row: usize| vreinterpretq_u32_u8(vld1q_u8(first.add(row * stride)));
            let (ac, bd) = (vzipq_u32(row(0), row(2)), vzipq_u32(row(1), row(3)));
            let (low, high) = (vzipq_u32(ac.0, bd.0), vzipq_u32(ac.1, bd.1));
            [Ints(low.0), Ints(low.1), Ints(high.0), Ints(high.1)]
        }
    }

    #[inline(always)]
    unsafe fn pairs(self, table: &[u32], indexes: Ints) -> [Ints; 2] {
        unsafe {
            let indexes: [u32; 4] = std::mem::transmute(indexes.0);
            let [a, b, c, d] = indexes.map(|index| vld1_u32(table.as_ptr().add(index as usize)));
            let sorted = vuzpq_u32(vcombine_u32(a, b), vcombine_u32(c, d));
            [Ints(sorted.0), Ints(sorted.1)]
        }
    }

    #[inline(always)]
    unsafe fn load_halves(self, from: *const f16) -> Floats {
        from_halves(unsafe { vld1_u16(from.cast()) })
    }
}
