//! The f32 kernel, for float weights and for attention, and the reader of float weights.

use cuca_graph::format::Float;
use half::f16;

use super::panel::{LOAD, Panel};
use super::{Inputs, PANELS};
use crate::simd::{Simd, prefetch, vectorized};

/// Hands `take` each column, and a few more if the row ends within a load.
#[inline(always)]
fn read<S: Simd>(kind: Float, panel: Panel<S>, mut take: impl FnMut(usize, S::Floats)) {
    let simd = panel.simd;
    macro_rules! columns {
        ($word:ident => $columns:expr) => {
            for (number, block) in panel.blocks(panel.loads(), LOAD).enumerate() {
                block.prefetch(0, LOAD);
                let words = block.words(0);
                for (index, &$word) in words.iter().enumerate() {
                    let columns = $columns;
                    for (within, &column) in columns.iter().enumerate() {
                        take((4 * number + index) * columns.len() + within, column);
                    }
                }
            }
        };
    }
    match kind {
        Float::F32 => columns!(word => [simd.reinterpret(word)]),
        Float::F16 => columns!(word => simd.halves(word)),
        Float::Bf16 => {
            columns!(word => [simd.reinterpret(word << 16), simd.reinterpret(word >> 16 << 16)])
        }
    }
}

/// The most columns in a load.
pub const COLUMNS: usize = LOAD / 2;

/// Fills panel `lane` of `out`, which is [columns, `PANELS`, lanes].
pub fn unpack<S: Simd>(kind: Float, panel: Panel<S>, out: &mut [f32], lane: usize) {
    vectorized!(
        panel.simd,
        read(
            kind,
            panel,
            #[inline(always)]
            |column, floats| {
                panel.simd.set(out, column * PANELS + lane, floats);
            }
        )
    )
}

/// A panel times one token, whose width is a multiple of [`COLUMNS`].
pub fn single<S: Simd>(kind: Float, panel: Panel<S>, x: &[f32]) -> S::Floats {
    let simd = panel.simd;
    vectorized!(simd, {
        let mut sum = simd.floats(0.0);
        read(
            kind,
            panel,
            #[inline(always)]
            |column, floats| {
                sum = simd.mul_add(simd.floats(x[column]), floats, sum);
            },
        );
        sum
    })
}

pub trait Element: Copy {
    /// Whether it comes from main memory, and so is worth prefetching.
    const DISTANT: bool;

    /// # Safety
    /// `S::LANES` values are readable.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Floats;
}

impl Element for f32 {
    const DISTANT: bool = false;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const f32) -> S::Floats {
        // SAFETY: the caller's promise.
        unsafe { simd.load(from) }
    }
}

impl Element for f16 {
    const DISTANT: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const f16) -> S::Floats {
        // SAFETY: the caller's promise.
        unsafe { simd.load_halves(from) }
    }
}

/// The right side of a [`product`]: [depth, columns], with `columns` a multiple of the lanes.
#[derive(Clone, Copy)]
pub struct Right<'a, E> {
    pub data: &'a [E],
    pub stride: usize,
    pub columns: usize,
    /// How many values further on to prefetch.
    pub ahead: usize,
    /// Whether these are the first terms, so that the output's old values do not count.
    pub first: bool,
}

/// `out[r, c] += x[r, k] * right[k, c]`, for one `k` after another.
#[inline(never)]
pub fn product<S: Simd, E: Element>(
    simd: S,
    x: Inputs,
    right: Right<E>,
    out: &mut [f32],
    stride: usize,
) {
    let mut column = 0;
    while column < right.columns {
        let left = (right.columns - column) / S::LANES;
        let (right, out) = (Right { data: &right.data[column..], ..right }, &mut out[column..]);
        column += if const { S::VECTORS >= 4 && E::DISTANT } && left >= 4 {
            strip::<S, E, 4>(simd, &x, right, out, stride)
        } else if left >= 2 {
            strip::<S, E, 2>(simd, &x, right, out, stride)
        } else {
            strip::<S, E, 1>(simd, &x, right, out, stride)
        };
    }
}

/// Does `V` vectors of columns, and returns how many columns that is.
#[inline(always)]
fn strip<S: Simd, E: Element, const V: usize>(
    simd: S,
    x: &Inputs,
    right: Right<E>,
    out: &mut [f32],
    stride: usize,
) -> usize {
    let mut row = 0;
    while row < x.count() {
        let (left, out) = (x.count() - row, &mut out[row * stride..]);
        row += if const { S::TOKENS > 1 } && left >= 6 && left != 8 {
            tile::<S, E, V, 6>(simd, x, row, right, out, stride)
        } else if left >= 4 {
            tile::<S, E, V, 4>(simd, x, row, right, out, stride)
        } else if left >= 2 {
            tile::<S, E, V, 2>(simd, x, row, right, out, stride)
        } else {
            tile::<S, E, V, 1>(simd, x, row, right, out, stride)
        };
    }
    V * S::LANES
}

/// Does `R` rows from `first` on, and returns `R`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn tile<S: Simd, E: Element, const V: usize, const R: usize>(
    simd: S,
    x: &Inputs,
    first: usize,
    right: Right<E>,
    out: &mut [f32],
    stride: usize,
) -> usize {
    let depth = x.table.width;
    assert!(depth > 0 && (depth - 1) * right.stride + V * S::LANES <= right.data.len());
    assert!((R - 1) * stride + V * S::LANES <= out.len());
    let out = out.as_mut_ptr();
    // SAFETY: the assertions bound `right` and `out`, and each row of `x` has `depth` values.
    vectorized!(simd, unsafe {
        let mut rows = [std::ptr::null(); R];
        let mut sums = [[simd.floats(0.0); V]; R];
        for r in 0..R {
            rows[r] = x.row(first + r).as_ptr();
            for v in 0..V {
                if !right.first {
                    sums[r][v] = simd.load(out.add(r * stride + v * S::LANES));
                }
            }
        }
        for k in 0..depth {
            let from = right.data.as_ptr().add(k * right.stride);
            let mut columns = [simd.floats(0.0); V];
            for v in 0..V {
                columns[v] = E::load(simd, from.add(v * S::LANES));
                if E::DISTANT && (v * S::LANES * size_of::<E>()).is_multiple_of(64) {
                    prefetch(from.wrapping_add(right.ahead + v * S::LANES));
                }
            }
            for r in 0..R {
                let value = simd.floats(*rows[r].add(k));
                for v in 0..V {
                    sums[r][v] = simd.mul_add(value, columns[v], sums[r][v]);
                }
            }
        }
        for r in 0..R {
            for v in 0..V {
                simd.store(out.add(r * stride + v * S::LANES), sums[r][v]);
            }
        }
    });
    R
}
