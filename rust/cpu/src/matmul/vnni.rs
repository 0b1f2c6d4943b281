//! Prompts at the level `avxvnni`, where one instruction does the work of AVX2's two or three.
//!
//! Only the tiles differ from `avx2`, and they give the same bits. One token's product is bound by memory
//! or by unpacking, so all else is that level's code, and is compiled once.

use std::any::Any;

use super::integer::{Chunk, Kernel, Shaped, Shared, tiles};
use super::reader::Routines;
use super::{Inputs, PANELS};
use crate::simd::Simd;
use crate::simd::avx2::Avx2;

/// Changes nothing at another level.
pub fn sped_up<S: Simd>(simd: S, mut routines: Routines<S>) -> Routines<S> {
    if (&simd as &dyn Any).downcast_ref::<Avx2>().is_some_and(|simd| simd.with_vnni().is_some()) {
        (&mut routines as &mut dyn Any).downcast_mut().into_iter().for_each(replace_tiles);
    }
    routines
}

fn replace_tiles(routines: &mut Routines<Avx2>) {
    let shape = routines.shape;
    routines.kernel = match (shape.bits, shape.group, shape.offset) {
        (..8, 32, false) => kernel::<Shared<7, 32, false>> as Kernel<Avx2>,
        (..8, 32, true) => kernel::<Shared<7, 32, true>>,
        (..8, _, false) => kernel::<Shared<7, 16, false>>,
        (..8, _, true) => kernel::<Shared<7, 16, true>>,
        (_, 32, false) => kernel::<Shared<8, 32, false>>,
        (_, _, false) => kernel::<Shared<8, 16, false>>,
        (_, _, true) => return,
    };
    if shape.bits == 8 {
        // `dot` adds this to signed codes. One token's path, which does not, ignores it.
        routines.rounding.zero = 128;
    }
}

fn kernel<K: Shaped>(
    simd: Avx2,
    weights: &[[Chunk<Avx2>; PANELS]],
    x: Inputs,
    sums: &mut [f32],
    stride: usize,
) {
    let simd = simd.with_vnni().expect("`sped_up` has seen it");
    // SAFETY: a chunk is `repr(C)`, and holds the same types of vector at both levels.
    let weights = unsafe { std::slice::from_raw_parts(weights.as_ptr().cast(), weights.len()) };
    tiles::<Avx2<true>, K>(simd, weights, x, sums, stride);
}
