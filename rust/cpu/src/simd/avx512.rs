//! AVX-512 with VNNI. The folder's note says why each `unsafe` intrinsic is sound.

use std::arch::x86_64::*;

use half::f16;

use super::avx2::{Avx2, four_pairs};
use super::{SPREAD, Simd, amx};
use crate::matmul::{Rounding, tiled};

#[derive(Clone, Copy)]
pub struct Avx512 {
    has_amx: bool,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints(__m512i);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m512);

operators! { Ints:
    Add add(Self) = |a, b| _mm512_add_epi32(a, b.0);
    Sub sub(Self) = |a, b| _mm512_sub_epi32(a, b.0);
    Mul mul(Self) = |a, b| _mm512_mullo_epi32(a, b.0);
    BitAnd bitand(Self) = |a, b| _mm512_and_si512(a, b.0);
    BitOr bitor(Self) = |a, b| _mm512_or_si512(a, b.0);
    BitXor bitxor(Self) = |a, b| _mm512_xor_si512(a, b.0);
    Shl shl(u32) = |a, b| _mm512_sllv_epi32(a, _mm512_set1_epi32(b as i32));
    Shr shr(u32) = |a, b| _mm512_srlv_epi32(a, _mm512_set1_epi32(b as i32));
}
operators! { Floats:
    Add add(Self) = |a, b| _mm512_add_ps(a, b.0);
    Mul mul(Self) = |a, b| _mm512_mul_ps(a, b.0);
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self { has_amx: false })
    }

    pub fn detect_amx() -> Option<Self> {
        Self::detect().filter(|_| amx::is_usable()).map(|_| Self { has_amx: true })
    }

    pub fn has_amx(self) -> bool {
        self.has_amx
    }
}

/// 16 bytes from each of four rows.
#[inline(always)]
unsafe fn four_rows(first: *const u8, stride: usize) -> __m512i {
    unsafe {
        let rows = _mm512_castsi128_si512(_mm_loadu_si128(first.cast()));
        let rows = _mm512_inserti32x4::<1>(rows, _mm_loadu_si128(first.add(stride).cast()));
        let rows = _mm512_inserti32x4::<2>(rows, _mm_loadu_si128(first.add(2 * stride).cast()));
        _mm512_inserti32x4::<3>(rows, _mm_loadu_si128(first.add(3 * stride).cast()))
    }
}

#[inline(always)]
unsafe fn eight_pairs(table: &[u32], indexes: *const u32) -> __m512 {
    unsafe {
        let (low, high) = (four_pairs(table, indexes), four_pairs(table, indexes.add(8)));
        _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TOKENS: usize = 6;
    const FEW: usize = 24;
    const VECTORS: usize = 4;
    const UNSIGNED: bool = true;

    type Ints = Ints;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { enabled(work) }
    }

    fn tiled(self, rounding: Rounding) -> Option<tiled::Kernel<Self>> {
        self.has_amx.then(|| tiled::kernel::<Self, amx::Amx>(rounding))
    }

    fn whole(self, format: &cuca_graph::Format) -> Option<tiled::whole::Routines<Self>> {
        tiled::whole::Routines::find::<amx::Amx>(format).filter(|_| self.has_amx)
    }

    #[inline(always)]
    fn ints(self, value: u32) -> Ints {
        Ints(unsafe { _mm512_set1_epi32(value as i32) })
    }

    #[inline(always)]
    fn floats(self, value: f32) -> Floats {
        Floats(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn convert(self, ints: Ints) -> Floats {
        Floats(unsafe { _mm512_cvtepi32_ps(ints.0) })
    }

    #[inline(always)]
    fn halves(self, ints: Ints) -> [Floats; 2] {
        unsafe {
            let low = _mm512_cvtepi32_epi16(ints.0);
            let high = _mm512_cvtepi32_epi16((ints >> 16).0);
            [Floats(_mm512_cvtph_ps(low)), Floats(_mm512_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(unsafe { _mm512_fmadd_ps(a.0, b.0, c.0) })
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(unsafe { _mm512_max_ps(a.0, b.0) })
    }

    #[inline(always)]
    fn reduce(self, x: Floats, join: impl Fn(Floats, Floats) -> Floats) -> f32 {
        unsafe {
            let x = join(x, Floats(_mm512_shuffle_f32x4::<0b01_00_11_10>(x.0, x.0)));
            let x = join(x, Floats(_mm512_shuffle_f32x4::<0b10_11_00_01>(x.0, x.0)));
            let x = join(x, Floats(_mm512_permute_ps::<0b01_00_11_10>(x.0)));
            _mm512_cvtss_f32(join(x, Floats(_mm512_movehdup_ps(x.0))).0)
        }
    }

    #[inline(always)]
    fn spread(self, bits: Ints) -> Ints {
        Ints(unsafe {
            _mm512_permutexvar_epi32(bits.0, _mm512_loadu_si512(SPREAD.as_ptr().cast()))
        })
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Ints) -> Ints {
        unsafe {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            Ints(_mm512_shuffle_epi8(table, bytes.0))
        }
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: Ints, codes: Ints, x: Ints) -> Ints {
        Ints(unsafe { _mm512_dpbusd_epi32(sums.0, codes.0, x.0) })
    }

    /// Half the work of a product of 32 bits.
    #[inline(always)]
    fn short_mul_add(self, pairs: Ints, factor: Ints, plus: Ints) -> Ints {
        let low = self.ints(0xffff);
        let (factor, plus) = (factor << 16 | (factor & low), plus << 16 | (plus & low));
        Ints(unsafe { _mm512_add_epi16(_mm512_mullo_epi16(pairs.0, factor.0), plus.0) })
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Ints; 4] {
        unsafe {
            let a = four_rows(first, 4 * stride);
            let b = four_rows(first.add(stride), 4 * stride);
            let c = four_rows(first.add(2 * stride), 4 * stride);
            let d = four_rows(first.add(3 * stride), 4 * stride);
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                Ints(_mm512_unpacklo_epi64(ab_low, cd_low)),
                Ints(_mm512_unpackhi_epi64(ab_low, cd_low)),
                Ints(_mm512_unpacklo_epi64(ab_high, cd_high)),
                Ints(_mm512_unpackhi_epi64(ab_high, cd_high)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn pairs(self, table: &[u32], indexes: Ints) -> [Ints; 2] {
        unsafe {
            let indexes: [u32; 16] = std::mem::transmute(indexes);
            let (a, b) =
                (eight_pairs(table, indexes.as_ptr()), eight_pairs(table, indexes[2..].as_ptr()));
            let (firsts, seconds) =
                (_mm512_shuffle_ps::<0x88>(a, b), _mm512_shuffle_ps::<0xdd>(a, b));
            [Ints(_mm512_castps_si512(firsts)), Ints(_mm512_castps_si512(seconds))]
        }
    }

    #[inline(always)]
    unsafe fn load_halves(self, from: *const f16) -> Floats {
        Floats(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }
}
