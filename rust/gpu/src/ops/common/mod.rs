//! What the operations' kernels share.

pub mod math;
pub mod overlap;
pub mod ptx;
pub mod rows;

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
