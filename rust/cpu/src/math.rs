//! Elementwise mathematics, as plain loops that the compiler vectorises for each level.
//!
//! An element's result does not depend on where a slice starts or ends, and a NaN stays a NaN.

use cuca_graph::{Activation, Gate};

use crate::simd::Simd;

/// Added to a small float, it leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Within 3e-7 of the truth, relatively. Below -60 it gives 0, which keeps slow subnormal numbers
/// out of the products that follow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // At 89 the power of two below is infinite.
    let bounded = x.clamp(-61.0, 89.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = bounded - power * LN_2_HIGH - power * LN_2_LOW;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let result = series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { result }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

#[inline(always)]
fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
fn gelu(x: f32) -> f32 {
    const TWICE_ROOT_OF_2_OVER_PI: f32 = 1.595_769_2;
    x / (1.0 + exp(-TWICE_ROOT_OF_2_OVER_PI * x * (1.0 + 0.044715 * x * x)))
}

/// Φ is within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
fn exact_gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let mut series = 0.530_702_7;
    for coefficient in [-0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8] {
        series = series * t + coefficient;
    }
    let tail = exp(-0.5 * x * x) * series * t;
    x * if x > 0.0 { 1.0 - tail } else { tail }
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    // Near 0 the quotient loses its digits, and the series is exact.
    let series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0));
    let quotient = 1.0 - 2.0 / (1.0 + exp(2.0 * x));
    if x.abs() < 0.125 { series } else { quotient }
}

/// Sets each `$y` of a slice, with the matching `$x` of another if there is one. A macro, since a
/// closure might be compiled apart from the level's instructions.
macro_rules! update {
    ($y:ident in $ys:expr => $value:expr) => {
        for slot in $ys.iter_mut() {
            let $y = *slot;
            *slot = $value;
        }
    };
    ($y:pat, $x:ident in $ys:expr, $xs:expr => $value:expr) => {
        for (slot, &$x) in $ys.iter_mut().zip($xs.iter()) {
            let $y = *slot;
            *slot = $value;
        }
    };
}
pub(crate) use update;

#[inline(always)]
pub fn activate(activation: Option<Activation>, values: &mut [f32]) {
    match activation {
        None => {}
        Some(Activation::Silu) => update!(x in values => silu(x)),
        Some(Activation::Gelu) => update!(x in values => gelu(x)),
        Some(Activation::ExactGelu) => update!(x in values => exact_gelu(x)),
        Some(Activation::Sigmoid) => update!(x in values => sigmoid(x)),
        Some(Activation::Softplus) => update!(x in values => softplus(x)),
        Some(Activation::SquaredRelu) => update!(x in values => if x < 0.0 { 0.0 } else { x * x }),
        Some(Activation::Softcap(cap)) => update!(x in values => cap * tanh(x * cap.recip())),
    }
}

/// Leaves the result in `gates`.
#[inline(always)]
pub fn join(gate: Gate, gates: &mut [f32], ups: &[f32]) {
    match gate {
        Gate::Silu => update!(g, u in gates, ups => silu(g) * u),
        Gate::Gelu => update!(g, u in gates, ups => gelu(g) * u),
        Gate::ClampedSilu { alpha, limit } => update!(g, u in gates, ups => {
            let g = if g > limit { limit } else { g };
            let u = if u.abs() > limit { limit.copysign(u) } else { u };
            g * sigmoid(alpha * g) * (u + 1.0)
        }),
        Gate::CappedSilu { gate, up } => update!(g, u in gates, ups => {
            gate * tanh(g * gate.recip()) * sigmoid(g) * up * tanh(u * up.recip())
        }),
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (mut even, mut odd) = (simd.floats(0.0), simd.floats(0.0));
    let mut pairs = values.chunks_exact(2 * S::LANES);
    for pair in &mut pairs {
        let (first, second) = (simd.get(pair, 0), simd.get(pair, 1));
        (even, odd) = (simd.mul_add(first, first, even), simd.mul_add(second, second, odd));
    }
    simd.reduce(
        even + odd,
        #[inline(always)]
        |a, b| a + b,
    ) + pairs.remainder().iter().map(|x| x * x).sum::<f32>()
}

/// A [`cuca_graph::Norm`] with its gain at hand.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub group: usize,
    pub gain: Option<&'a [f32]>,
    pub epsilon: f32,
}

/// Copies `x`, normed if there is a norm.
#[inline(always)]
pub fn normed<S: Simd>(simd: S, norm: Option<Norm>, x: &[f32], out: &mut [f32]) {
    let Some(norm) = norm else {
        return out.copy_from_slice(x);
    };
    for (x, out) in x.chunks(norm.group).zip(out.chunks_mut(norm.group)) {
        let scale = (sum_of_squares(simd, x) / norm.group as f32 + norm.epsilon).sqrt().recip();
        update!(_, x in out, x => x * scale);
        if let Some(gain) = norm.gain {
            update!(y, gain in out, gain => y * gain);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_match_the_standard_library() {
        for x in (-5900..8800).map(|step| step as f32 / 100.0) {
            let exact = f64::from(x);
            assert!((f64::from(exp(x)) / exact.exp() - 1.0).abs() < 3e-7, "exp({x})");
            assert!(
                (f64::from(tanh(x)) - exact.tanh()).abs() <= 2e-6 * exact.tanh().abs(),
                "tanh({x})"
            );
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, 1e30].map(exp), [0.0, 1.0, f32::INFINITY]);
        assert_eq!([-1e9, 1e9].map(gelu), [0.0, 1e9]);
        assert!(
            [exp, tanh, gelu, silu, sigmoid].iter().all(|function| function(f32::NAN).is_nan())
        );
    }
}
