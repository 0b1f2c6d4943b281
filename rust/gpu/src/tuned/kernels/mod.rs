//! The CubeCL kernels. One source serves every backend; `nvidia` alone is for one maker's cards.
//!
//! Kernels are specialised by comptime values and launched unchecked: `Graph::check` and the
//! launch code keep every index in bounds, and a lane past an edge reads a clamped index.

// CubeCL's macro needs indexed loops to unroll, and nested `if`s to keep comptime tests apart.
#![allow(clippy::needless_range_loop, clippy::collapsible_if, clippy::too_many_arguments)]
#![allow(clippy::manual_div_ceil, clippy::manual_is_multiple_of, clippy::manual_clamp)]
#![allow(clippy::len_zero)] // a kernel cannot call `Sequence::is_empty`

pub mod attend;
pub mod cache;
pub mod chunked;
pub mod dotted;
pub mod elementwise;
pub mod flash;
pub mod folded;
pub mod gemm;
pub mod heads;
pub mod math;
pub mod matvec;
pub mod nvidia;
pub mod prepare;
pub mod reader;
pub mod recurrent;
pub mod relay;
pub mod rounded;
pub mod route;
pub mod rows;
pub mod sample;

use cubecl::prelude::*;
use half::f16;

pub type Quad = Vector<u32, Const<4>>;
pub type Floats = Vector<f32, Const<4>>;
pub type Pair = Vector<f16, Const<2>>;
/// SPIR-V vectors end at four elements.
pub type Halves = Vector<f16, Const<4>>;

/// An f32 that can be part of a kernel's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}
