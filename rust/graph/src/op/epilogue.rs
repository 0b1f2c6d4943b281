//! The elementwise work that ends a node.

use serde::Deserialize;

use crate::check::{Verdict, equal, positive, require};
use crate::*;

/// Elementwise work that any operation can end with:
/// `out = (activation(y) * factor * scale + residual) * total_scale`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Epilogue {
    pub activation: Option<Activation>,
    pub factor: Option<Factor>,
    pub scale: f32,
    pub residual: Option<View>,
    pub total_scale: f32,
}

impl Default for Epilogue {
    fn default() -> Self {
        Self { activation: None, factor: None, scale: 1.0, residual: None, total_scale: 1.0 }
    }
}

impl Epilogue {
    /// For a result of `width` columns.
    pub(crate) fn check(&self, width: usize) -> Verdict {
        let Self { activation, factor, scale, residual, total_scale } = *self;
        for activation in [activation, factor.and_then(|factor| factor.activation)] {
            if let Some(Activation::Softcap(cap)) = activation {
                positive("its cap", cap)?;
            }
        }
        require!(scale.is_finite() && total_scale.is_finite(), "a scale is not finite");
        if let Some(factor) = factor.filter(|factor| factor.x.width != 1) {
            equal("its factor's width", factor.x.width, width)?;
        }
        equal("its residual's width", residual.map_or(width, |view| view.width), width)
    }
}

/// `activation(x)`. An `x` of one column multiplies the whole row.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Factor {
    pub x: View,
    pub activation: Option<Activation>,
}

/// From Python: `"silu"`, or `{"softcap": 30.0}`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    /// The tanh form.
    Gelu,
    /// `x * Φ(x)`, where Φ is the normal distribution function.
    ExactGelu,
    Sigmoid,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `max(x, 0)²`.
    SquaredRelu,
    /// `cap * tanh(x / cap)`.
    Softcap(f32),
}
