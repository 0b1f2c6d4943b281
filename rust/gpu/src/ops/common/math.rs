//! Scalar functions and reductions that several kernels share.

use cubecl::frontend::comptime::device_properties;
use cubecl::prelude::*;
use cuca_graph::{Activation, Gate};

use super::{Floats, Halves, Quad, Real};
pub use crate::cubecl_ext::shuffle::exchange;

/// Below every real score, yet finite, so that differences of it are not NaN.
pub const LOWEST: f32 = -1e30;

/// An [`Activation`] as a kernel's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Curve {
    Identity,
    Silu,
    Gelu,
    ExactGelu,
    Sigmoid,
    Softplus,
    SquaredRelu,
    Softcap(Real),
}

impl From<Option<Activation>> for Curve {
    fn from(activation: Option<Activation>) -> Self {
        match activation {
            None => Self::Identity,
            Some(Activation::Silu) => Self::Silu,
            Some(Activation::Gelu) => Self::Gelu,
            Some(Activation::ExactGelu) => Self::ExactGelu,
            Some(Activation::Sigmoid) => Self::Sigmoid,
            Some(Activation::Softplus) => Self::Softplus,
            Some(Activation::SquaredRelu) => Self::SquaredRelu,
            Some(Activation::Softcap(cap)) => Self::Softcap(Real::new(cap)),
        }
    }
}

/// A [`Gate`] as a kernel's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Join {
    Plain(Curve),
    Clamped(Real, Real),
    Capped(Curve, Curve),
}

impl From<Gate> for Join {
    fn from(gate: Gate) -> Self {
        match gate {
            Gate::Silu => Self::Plain(Curve::Silu),
            Gate::Gelu => Self::Plain(Curve::Gelu),
            Gate::ClampedSilu { alpha, limit } => Self::Clamped(Real::new(alpha), Real::new(limit)),
            Gate::CappedSilu { gate, up } => {
                Self::Capped(Curve::Softcap(Real::new(gate)), Curve::Softcap(Real::new(up)))
            }
        }
    }
}

/// A comparison, unlike `min`, lets a NaN through.
#[cube]
fn at_most(x: f32, limit: f32) -> f32 {
    select(x > limit, limit, x)
}

/// Of a positive number. A division would compile to a call on CUDA.
#[cube]
pub fn reciprocal(x: f32) -> f32 {
    let root = x.inverse_sqrt();
    root * root
}

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    reciprocal(1.0f32 + at_most(-x, 80.0f32).exp())
}

#[cube]
pub fn softplus(x: f32) -> f32 {
    select(x > 20.0f32, x, (1.0f32 + x.exp()).ln())
}

/// Φ is within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
#[cube]
fn exact_gelu(x: f32) -> f32 {
    let t = reciprocal(1.0f32 + 0.231_641_9f32 * x.abs());
    let high = (0.530_702_7f32 * t - 0.726_576f32) * t + 0.710_706_9f32;
    let series = (high * t - 0.142_248_37f32) * t + 0.127_414_8f32;
    let tail = (-at_most(0.5f32 * x * x, 80.0f32)).exp() * series * t;
    x * select(x > 0.0f32, 1.0f32 - tail, tail)
}

#[cube]
pub fn apply(x: f32, #[comptime] curve: Curve) -> f32 {
    match curve {
        Curve::Identity => x,
        Curve::Silu => x * sigmoid(x),
        Curve::Gelu => x * sigmoid(x * (1.595_769_2f32 + 0.071_354_814f32 * x * x)),
        Curve::ExactGelu => exact_gelu(x),
        Curve::Sigmoid => sigmoid(x),
        Curve::Softplus => softplus(x),
        Curve::SquaredRelu => select(x < 0.0f32, 0.0f32, x * x),
        Curve::Softcap(cap) => {
            let twice = comptime![2.0 / cap.get()];
            (2.0f32 * sigmoid(x * twice) - 1.0f32) * comptime![cap.get()]
        }
    }
}

#[cube]
pub fn join(gate: f32, up: f32, #[comptime] kind: Join) -> f32 {
    match kind {
        Join::Plain(curve) => apply(gate, curve) * up,
        Join::Capped(first, second) => apply(gate, first) * sigmoid(gate) * apply(up, second),
        Join::Clamped(alpha, limit) => {
            let limit = f32::new(comptime![limit.get()]);
            let gate = at_most(gate, limit);
            let up = -at_most(-at_most(up, limit), limit);
            gate * sigmoid(gate * comptime![alpha.get()]) * (up + 1.0f32)
        }
    }
}

/// The sum over lanes that are `apart` apart, in aligned teams of `lanes`; both are powers of two.
#[cube]
pub fn strided_sum(x: f32, #[comptime] apart: usize, #[comptime] lanes: usize) -> f32 {
    let mut sum = x;
    #[unroll]
    for step in comptime![apart.ilog2()]..comptime![lanes.ilog2()] {
        sum += exchange::<f32>(sum, step);
    }
    sum
}

/// The sum over an aligned team of lanes, which is no wider than the narrowest plane.
#[cube]
pub fn team_sum(x: f32, #[comptime] lanes: usize) -> f32 {
    strided_sum(x, 1usize, lanes)
}

#[cube]
pub fn team_max<T: Numeric>(x: T, #[comptime] lanes: usize) -> T {
    let mut peak = x;
    #[unroll]
    for step in 0..comptime![lanes.ilog2()] {
        peak = max(peak, exchange::<T>(peak, step));
    }
    peak
}

/// The size of a cube, and of the teams that its planes hold for certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockShape {
    pub units: usize,
    pub lanes: usize,
}

/// Whether to unroll a long loop: Mesa's software driver takes minutes to compile long kernels. Write
/// `#[unroll(comptime![unrolled])]`, since CubeCL silently takes any other expression for `false`.
#[cube]
pub fn unrolls() -> comptime_type!(bool) {
    let properties = device_properties().comptime();
    comptime![!properties.identity.name.contains("llvmpipe")]
}

impl BlockShape {
    pub fn teams(self) -> usize {
        self.units / self.lanes
    }
}

/// The sum over the cube, in a fixed order. `parts` has room for one value a team.
#[cube]
pub fn cube_sum(x: f32, parts: &mut [f32], #[comptime] block: BlockShape) -> f32 {
    let mut sum = team_sum(x, block.lanes);
    if comptime![block.teams() > 1] {
        if UNIT_POS as usize % block.lanes == 0 {
            parts[UNIT_POS as usize / block.lanes] = sum;
        }
        sync_cube();
        sum = 0.0f32;
        #[unroll]
        for team in 0..comptime![block.teams()] {
            sum += parts[team];
        }
    }
    sum
}

#[cube]
pub fn cube_max<T: Numeric>(x: T, parts: &mut [T], #[comptime] block: BlockShape) -> T {
    let mut peak = team_max::<T>(x, block.lanes);
    if comptime![block.teams() > 1] {
        if UNIT_POS as usize % block.lanes == 0 {
            parts[UNIT_POS as usize / block.lanes] = peak;
        }
        sync_cube();
        #[unroll]
        for team in 0..comptime![block.teams()] {
            peak = max(peak, parts[team]);
        }
    }
    peak
}

/// The bits of the largest magnitude. As integers they rank a NaN highest, so it is not lost.
#[cube]
pub fn peak_bits(x: Floats, so_far: u32) -> u32 {
    let mut peak = so_far;
    #[unroll]
    for i in 0..4usize {
        peak = max(peak, u32::reinterpret(x.extract(i)) & 0x7fff_ffffu32);
    }
    peak
}

#[cube]
pub fn dot(a: Floats, b: Floats, so_far: f32) -> f32 {
    let mut sum = so_far;
    #[unroll]
    for i in 0..4usize {
        sum = fma(a.extract(i), b.extract(i), sum);
    }
    sum
}

/// An integer that orders as the float does, and totally. Both zeros are one.
#[cube]
pub fn ordinal(x: f32) -> u32 {
    let bits = u32::reinterpret(x);
    select(bits > 0x8000_0000u32, bits ^ 0xffff_ffffu32, bits | 0x8000_0000u32)
}

#[cube]
pub fn from_ordinal(key: u32) -> f32 {
    f32::reinterpret(select(key >= 0x8000_0000u32, key & 0x7fff_ffffu32, key ^ 0xffff_ffffu32))
}

/// Four of a quad's eight halves.
#[cube]
pub fn halves_of(eight: Quad, #[comptime] which: usize) -> Halves {
    let mut four = Vector::<u32, Const<2>>::empty();
    four.insert(0usize, eight.extract(comptime![2 * which]));
    four.insert(1usize, eight.extract(comptime![2 * which + 1]));
    Halves::reinterpret(four)
}

/// Stores eight halves in a tile that matrix loads can read.
#[cube]
pub fn put_halves(tile: &mut [Halves], quad: usize, eight: Quad) {
    tile[2 * quad] = halves_of(eight, 0usize);
    tile[2 * quad + 1] = halves_of(eight, 1usize);
}
