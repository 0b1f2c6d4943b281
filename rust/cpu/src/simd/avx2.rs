//! AVX2 with FMA and F16C. The folder's note says why each `unsafe` intrinsic is sound.

use std::arch::x86_64::*;

use half::f16;

use super::Simd;

/// With `VNNI`, it also uses the dot products of AVX-VNNI: see `matmul::vnni`.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool = false> {
    has_vnni: bool,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints(__m256i);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m256);

operators! { Ints:
    Add add(Self) = |a, b| _mm256_add_epi32(a, b.0);
    Sub sub(Self) = |a, b| _mm256_sub_epi32(a, b.0);
    Mul mul(Self) = |a, b| _mm256_mullo_epi32(a, b.0);
    BitAnd bitand(Self) = |a, b| _mm256_and_si256(a, b.0);
    BitOr bitor(Self) = |a, b| _mm256_or_si256(a, b.0);
    BitXor bitxor(Self) = |a, b| _mm256_xor_si256(a, b.0);
    Shl shl(u32) = |a, b| _mm256_sllv_epi32(a, _mm256_set1_epi32(b as i32));
    Shr shr(u32) = |a, b| _mm256_srlv_epi32(a, _mm256_set1_epi32(b as i32));
}
operators! { Floats:
    Add add(Self) = |a, b| _mm256_add_ps(a, b.0);
    Mul mul(Self) = |a, b| _mm256_mul_ps(a, b.0);
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self { has_vnni: false })
    }

    pub fn detect_vnni() -> Option<Self> {
        Self::detect()
            .filter(|_| is_x86_feature_detected!("avxvnni"))
            .map(|_| Self { has_vnni: true })
    }

    pub fn with_vnni(self) -> Option<Avx2<true>> {
        self.has_vnni.then_some(Avx2 { has_vnni: true })
    }
}

/// Pins a sum to its place. The compiler would regroup a tile's additions, and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags))
    };
    sums
}

/// The pairs of words at indexes 0, 1, 4 and 5.
#[inline(always)]
pub(super) unsafe fn four_pairs(table: &[u32], indexes: *const u32) -> __m256 {
    // Volatile, so that indexes come by loads and not by the busier shuffle unit.
    let pair = |at: usize| unsafe {
        table.as_ptr().add(indexes.add(at).read_volatile() as usize).cast::<i64>().read_unaligned()
    };
    unsafe { _mm256_castsi256_ps(_mm256_setr_epi64x(pair(0), pair(1), pair(4), pair(5))) }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const TOKENS: usize = if VNNI { 6 } else { 3 };
    const FEW: usize = 8;
    const VECTORS: usize = 2;
    const SHORT_SUMS: bool = !VNNI;

    type Ints = Ints;
    type Floats = Floats;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { if VNNI { with_vnni(work) } else { enabled(work) } }
    }

    #[inline(always)]
    fn ints(self, value: u32) -> Ints {
        Ints(unsafe { _mm256_set1_epi32(value as i32) })
    }

    #[inline(always)]
    fn floats(self, value: f32) -> Floats {
        Floats(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn convert(self, ints: Ints) -> Floats {
        Floats(unsafe { _mm256_cvtepi32_ps(ints.0) })
    }

    #[inline(always)]
    fn halves(self, ints: Ints) -> [Floats; 2] {
        unsafe {
            let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(ints.0, _mm256_broadcastsi128_si256(order));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            let (low, high) =
                (_mm256_castsi256_si128(sorted), _mm256_extracti128_si256::<1>(sorted));
            [Floats(_mm256_cvtph_ps(low)), Floats(_mm256_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(unsafe { _mm256_fmadd_ps(a.0, b.0, c.0) })
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(unsafe { _mm256_max_ps(a.0, b.0) })
    }

    #[inline(always)]
    fn reduce(self, x: Floats, join: impl Fn(Floats, Floats) -> Floats) -> f32 {
        unsafe {
            let x = join(x, Floats(_mm256_permute2f128_ps::<1>(x.0, x.0)));
            let x = join(x, Floats(_mm256_permute_ps::<0b01_00_11_10>(x.0)));
            _mm256_cvtss_f32(join(x, Floats(_mm256_movehdup_ps(x.0))).0)
        }
    }

    #[inline(always)]
    fn spread(self, bits: Ints) -> Ints {
        unsafe {
            let firsts = _mm_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12);
            let copies = Ints(_mm256_shuffle_epi8(bits.0, _mm256_broadcastsi128_si256(firsts)));
            let own = self.ints(0x0804_0201);
            Ints(_mm256_cmpeq_epi8((copies & own).0, own.0))
        }
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Ints) -> Ints {
        unsafe {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            Ints(_mm256_shuffle_epi8(table, bytes.0))
        }
    }

    #[inline(always)]
    fn dot(self, bits: u32, sums: Ints, codes: Ints, x: Ints) -> Ints {
        unsafe {
            if VNNI {
                let unsigned = if bits == 8 { codes ^ self.ints(0x8080_8080) } else { codes };
                return Ints(_mm256_dpbusd_avx_epi32(sums.0, unsigned.0, x.0));
            }
            // The multiply wants one side unsigned, and saturates above 2 * 128 * 127: so full
            // bytes hand their signs to `x`.
            let pairs = match bits {
                8 => _mm256_maddubs_epi16(_mm256_abs_epi8(codes.0), _mm256_sign_epi8(x.0, codes.0)),
                _ => _mm256_maddubs_epi16(codes.0, x.0),
            };
            Ints(in_order(_mm256_add_epi16(sums.0, pairs)))
        }
    }

    #[inline(always)]
    fn widen(self, sums: Ints) -> Ints {
        if VNNI { sums } else { Ints(unsafe { _mm256_madd_epi16(sums.0, _mm256_set1_epi16(1)) }) }
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Ints; 4] {
        unsafe {
            let (low, high) = (first.cast::<__m128i>(), first.add(4 * stride).cast::<__m128i>());
            let a = _mm256_loadu2_m128i(high, low);
            let b = _mm256_loadu2_m128i(high.byte_add(stride), low.byte_add(stride));
            let c = _mm256_loadu2_m128i(high.byte_add(2 * stride), low.byte_add(2 * stride));
            let d = _mm256_loadu2_m128i(high.byte_add(3 * stride), low.byte_add(3 * stride));
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                Ints(_mm256_unpacklo_epi64(ab_low, cd_low)),
                Ints(_mm256_unpackhi_epi64(ab_low, cd_low)),
                Ints(_mm256_unpacklo_epi64(ab_high, cd_high)),
                Ints(_mm256_unpackhi_epi64(ab_high, cd_high)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn pairs(self, table: &[u32], indexes: Ints) -> [Ints; 2] {
        unsafe {
            let indexes: [u32; 8] = std::mem::transmute(indexes);
            let (a, b) =
                (four_pairs(table, indexes.as_ptr()), four_pairs(table, indexes[2..].as_ptr()));
            let (firsts, seconds) =
                (_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b));
            [Ints(_mm256_castps_si256(firsts)), Ints(_mm256_castps_si256(seconds))]
        }
    }

    #[inline(always)]
    unsafe fn load_halves(self, from: *const f16) -> Floats {
        Floats(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }
}
