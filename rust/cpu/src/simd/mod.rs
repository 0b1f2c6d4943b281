//! The few vector operations that the kernels are written in, once for each instruction set.
//!
//! A value of a [`Simd`] type exists only on a processor that has its instructions, and vectors
//! come only from such a value. That is why every intrinsic in this folder may be called.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use half::f16;

/// Implements operators of a vector type: `Trait method(right operand) = |a, b| intrinsic`.
macro_rules! operators {
    ($vector:ident: $($name:ident $method:ident($right:ty) = |$a:ident, $b:ident| $body:expr;)+) => {$(
        impl std::ops::$name<$right> for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, $b: $right) -> Self {
                let $a = self.0;
                // SAFETY: a vector proves that the processor has its instructions.
                Self(unsafe { $body })
            }
        }
    )+};
}

/// Compiles a block with the instructions of a level. What it calls must be `#[inline(always)]`.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;

/// The most lanes of any level: buffers are padded to a multiple of it.
pub const WIDEST: usize = 16;

pub trait Simd: Copy + Send + Sync + 'static {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Tokens in a tile of the integer kernel, as registers allow: 1, 2, 4 or 6.
    const TOKENS: usize;
    /// Vectors across a tile of the float kernel: 2 or 4.
    const VECTORS: usize;
    /// Whether [`Simd::dot`] takes 8-bit codes as `code + 128`, and not as signed bytes.
    const UNSIGNED: bool = false;
    /// Whether [`Simd::dot`] sums in 16 bits, so that [`Simd::widen`] must follow before they overflow.
    const SHORT_SUMS: bool = false;

    /// Arithmetic wraps, and `>>` shifts zeros in.
    type Ints: Copy
        + Add<Output = Self::Ints>
        + Sub<Output = Self::Ints>
        + Mul<Output = Self::Ints>
        + BitAnd<Output = Self::Ints>
        + BitOr<Output = Self::Ints>
        + BitXor<Output = Self::Ints>
        + Shl<u32, Output = Self::Ints>
        + Shr<u32, Output = Self::Ints>;
    type Floats: Copy + Mul<Output = Self::Floats>;

    /// Runs `work`, compiled with this level's instructions. Use it through [`vectorized`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn ints(self, value: u32) -> Self::Ints;
    fn floats(self, value: f32) -> Self::Floats;
    /// From signed integers.
    fn convert(self, ints: Self::Ints) -> Self::Floats;
    /// The low and the high f16 of each lane.
    fn halves(self, ints: Self::Ints) -> [Self::Floats; 2];
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Replaces each byte, which is under 16, by its entry.
    fn lookup(self, table: &[u8; 16], bytes: Self::Ints) -> Self::Ints;

    /// Adds to each lane the products of its four codes, of `BITS` bits, with four signed bytes.
    fn dot<const BITS: u32>(self, sums: Self::Ints, codes: Self::Ints, x: Self::Ints)
    -> Self::Ints;

    /// With [`Simd::SHORT_SUMS`], adds each lane's two 16-bit sums.
    #[inline(always)]
    fn widen(self, sums: Self::Ints) -> Self::Ints {
        sums
    }

    /// 16 bytes from each of `LANES` rows: lane `r` of vector `i` is word `i` of row `r`.
    ///
    /// # Safety
    /// Those bytes are readable.
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Self::Ints; 4];

    /// # Safety
    /// Every index is within the table.
    unsafe fn gather(self, table: &[u32], indexes: Self::Ints) -> Self::Ints;

    /// # Safety
    /// `LANES` values are readable.
    unsafe fn load_halves(self, from: *const f16) -> Self::Floats;

    /// # Safety
    /// `LANES` values are readable.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Floats {
        // SAFETY: the caller's promise; a vector is its lanes and nothing more.
        unsafe { from.cast::<Self::Floats>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` values are writable.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32, floats: Self::Floats) {
        // SAFETY: as in `load`.
        unsafe { to.cast::<Self::Floats>().write_unaligned(floats) }
    }

    /// The floats that have these bits.
    #[inline(always)]
    fn reinterpret(self, bits: Self::Ints) -> Self::Floats {
        // SAFETY: both are `LANES` words, and any word is a float.
        unsafe { std::mem::transmute_copy(&bits) }
    }
}

/// Asks for a line to be brought into the second-level cache. Any address will do.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch is a hint that never faults, and is part of the base instruction set.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
