//! Products with weights.

use serde::Deserialize;

use crate::check::{Verdict, Walk, entry, positive, require, sizes};
use crate::*;

/// `norm(x) · Wᵀ + bias` for each weight, side by side; or with a gate, its two halves joined.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Matmul {
    pub x: View,
    /// Over the whole of `x`.
    pub norm: Option<Norm>,
    /// In any mix of formats; all but the last have a multiple of 4 rows. With a gate, exactly
    /// the gate and the up weight.
    pub weights: Vec<WeightId>,
    /// One value for each row of each weight.
    pub bias: Option<ConstantId>,
    pub gate: Option<Gate>,
}

impl Matmul {
    pub(super) fn needs(&self) -> Needs {
        let sides = self.weights.iter().map(|&weight| Projection { weight, bias: self.bias });
        let matrices = Matrices {
            sides: sides.collect(),
            joined_biases: true,
            gated: self.gate.is_some(),
            experts: 1,
            inner: false,
        };
        Needs {
            products: vec![matrices],
            constants: vec![Norm::gain_of(self.norm)],
            scratch: Scratch { halves: self.x.width, ..Scratch::default() },
            ..Needs::on(&[self.x])
        }
    }

    pub(super) fn check(&self, walk: &Walk) -> Verdict<usize> {
        walk.norm(self.norm, self.x.width)?;
        let rows = self.weights.iter().map(|&id| walk.matrix(id, self.x.width));
        let rows = rows.collect::<Verdict<Vec<_>>>()?;
        let Some((_, leading)) = rows.split_last() else { return Err("it has no weight".into()) };
        require!(leading.iter().all(|rows| rows % 4 == 0), "its weights have {rows:?} rows");
        walk.constant("its bias", self.bias, rows.iter().sum())?;
        match (self.gate, &rows[..]) {
            (None, _) => Ok(rows.iter().sum()),
            (Some(gate), &[width, up]) if width == up => gate.check().map(|()| width),
            _ => Err(format!("a gate cannot join weights of {rows:?} rows")),
        }
    }
}

/// Each head by a matrix of its own: `x` is [heads, columns], and the result [heads, rows]. Where a
/// head has more columns than its matrix, the last are left out.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct HeadMatmul {
    pub x: View,
    /// The matrices, stacked along the rows.
    pub weight: WeightId,
    pub heads: usize,
}

impl HeadMatmul {
    pub(super) fn needs(&self) -> Needs {
        let matrices = Matrices {
            sides: vec![Projection { weight: self.weight, bias: None }],
            joined_biases: false,
            gated: false,
            experts: self.heads,
            inner: false,
        };
        Needs {
            products: vec![matrices],
            constants: vec![None], // a product's kernels look for a gain
            scratch: Scratch { halves: self.x.width, ..Scratch::default() },
            ..Needs::on(&[self.x])
        }
    }

    pub(super) fn check(&self, walk: &Walk) -> Verdict<usize> {
        let (width, heads) = (self.x.width, self.heads);
        sizes("it", &[heads])?;
        let cols = entry("weight", &walk.graph.weights, self.weight)?.cols;
        let rows = walk.matrix(self.weight, cols)?;
        require!(
            width % heads == 0 && width / heads >= cols && rows % heads == 0,
            "{width} columns and {rows} rows of {cols} do not make {heads} heads"
        );
        Ok(rows)
    }
}

/// Joins a gate projection `g` and an up projection `u`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    /// `silu(g) * u`.
    Silu,
    /// `gelu(g) * u`.
    Gelu,
    /// `g * sigmoid(alpha * g) * (u + 1)`, after `g = min(g, limit)` and `u = clamp(u, ±limit)`.
    ClampedSilu { alpha: f32, limit: f32 },
    /// `softcap(g, gate) * sigmoid(g) * softcap(u, up)`, where `softcap(x, c) = c * tanh(x / c)`.
    CappedSilu { gate: f32, up: f32 },
}

impl Gate {
    pub(super) fn check(self) -> Verdict {
        match self {
            Self::ClampedSilu { alpha, limit } => {
                positive("its gate's alpha", alpha).and(positive("its gate's limit", limit))
            }
            Self::CappedSilu { gate, up } => {
                positive("its gate's cap", gate).and(positive("its up side's cap", up))
            }
            Self::Silu | Self::Gelu => Ok(()),
        }
    }
}

/// A matrix with a bias for each row. Experts' matrices are stacked along the rows.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Projection {
    pub weight: WeightId,
    pub bias: Option<ConstantId>,
}
