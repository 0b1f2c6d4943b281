//! The few vector operations that the kernels are written in, once for each instruction set.
//!
//! A value of a [`Simd`] type exists only on a processor that has its instructions, and vectors
//! come only from such a value. That is why every intrinsic in this folder may be called.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use half::f16;

use crate::matmul::{Rounding, tiled};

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
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod plain;

/// The most lanes of any level: buffers are padded to a multiple of it.
pub const WIDEST: usize = 16;

/// [`Simd::spread`] of each nibble.
const SPREAD: [u32; 16] = {
    let (mut table, mut bits) = ([0; 16], 0);
    while bits < 16 {
        table[bits as usize] = ((bits * 0x0020_4081) & 0x0101_0101) * 0xff;
        bits += 1;
    }
    table
};

pub trait Simd: Copy + Send + Sync + 'static {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Tokens in a tile of the integer kernel, as registers allow: 1, 3 or 6.
    const TOKENS: usize;
    /// Up to this many tokens are multiplied straight from the file's bytes.
    const FEW: usize = 1;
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
    type Floats: Copy + Add<Output = Self::Floats> + Mul<Output = Self::Floats>;

    /// Runs `work`, compiled with this level's instructions. Use it through [`vectorized`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    /// The kernel for many tokens, at a level that has tile registers.
    fn tiled(self, _: Rounding) -> Option<tiled::Kernel<Self>> {
        None
    }

    /// At such a level, all the code for a format that tiles take a block at a time.
    fn whole(self, _: &cuca_graph::Format) -> Option<tiled::whole::Routines<Self>> {
        None
    }

    fn ints(self, value: u32) -> Self::Ints;
    fn floats(self, value: f32) -> Self::Floats;
    /// From signed integers.
    fn convert(self, ints: Self::Ints) -> Self::Floats;
    /// The low and the high f16 of each lane.
    fn halves(self, ints: Self::Ints) -> [Self::Floats; 2];
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Either side, where one is a NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Joins all the lanes, in an order that is fixed for the level.
    fn reduce(
        self,
        floats: Self::Floats,
        join: impl Fn(Self::Floats, Self::Floats) -> Self::Floats,
    ) -> f32;
    /// Sets all of byte `i` to bit `i` of its lane.
    fn spread(self, bits: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is under 16, by its entry.
    fn lookup(self, table: &[u8; 16], bytes: Self::Ints) -> Self::Ints;

    /// Adds to each lane the products of its four codes, of `bits` bits, with four signed bytes.
    fn dot(self, bits: u32, sums: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints;

    /// Each 16 bits of a lane times its `factor`, plus its `plus`. The results must be from 0 to 65,535.
    #[inline(always)]
    fn short_mul_add(self, pairs: Self::Ints, factor: Self::Ints, plus: Self::Ints) -> Self::Ints {
        pairs * factor + (plus << 16) + plus
    }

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

    /// `table[index]` and `table[index + 1]` for each lane. Gather instructions are slower than this.
    ///
    /// # Safety
    /// All those are within the table.
    unsafe fn pairs(self, table: &[u32], indexes: Self::Ints) -> [Self::Ints; 2];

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

    /// Vector `index` of a slice.
    #[inline(always)]
    fn get(self, values: &[f32], index: usize) -> Self::Floats {
        // SAFETY: the slice has just that many values.
        unsafe { self.load(values[index * Self::LANES..][..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn set(self, values: &mut [f32], index: usize, floats: Self::Floats) {
        // SAFETY: as in `get`.
        unsafe { self.store(values[index * Self::LANES..][..Self::LANES].as_mut_ptr(), floats) }
    }

    #[inline(always)]
    fn bits(self, floats: Self::Floats) -> Self::Ints {
        // SAFETY: both are `LANES` words.
        unsafe { std::mem::transmute_copy(&floats) }
    }

    /// The floats that have these bits.
    #[inline(always)]
    fn reinterpret(self, bits: Self::Ints) -> Self::Floats {
        // SAFETY: both are `LANES` words, and any word is a float.
        unsafe { std::mem::transmute_copy(&bits) }
    }
}

/// The same address, which the compiler can no longer relate to earlier ones. Else it would keep
/// and advance a pointer for every row of a panel, in memory for lack of registers.
#[inline(always)]
pub fn opaque(pointer: *const u8) -> *const u8 {
    #[allow(unused_mut)]
    let mut address = pointer.expose_provenance();
    // SAFETY: there is no instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags));
    }
    std::ptr::with_exposed_provenance(address)
}

/// As [`prefetch`], into the first-level cache. Only tiles need it.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch_near<T>(address: *const T) {
    // SAFETY: see `prefetch`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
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
