//! The operations, with their mathematics. Python sends them as JSON: `{"kind": "norm", ...}`.

use serde::Deserialize;

use crate::{CacheId, ConstantId, RecurrenceId, View, WeightId};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    /// The table's row for each token.
    Embed {
        table: WeightId,
    },
    /// `x` itself: with an epilogue, any activation, sum or product.
    Map {
        x: View,
    },
    /// From [`Rows::Tokens`](crate::Rows) to the output rows.
    Pick {
        x: View,
    },
    Norm {
        x: View,
        norm: Norm,
    },
    Matmul(Matmul),
    Attention(Attention),
    Experts(Experts),
    /// Causal, by column: `out[t, c] = sum over j of kernel[c * taps + j] * x[t - taps + 1 + j, c]`.
    /// The state holds the last `taps - 1` rows of `x`.
    Conv {
        x: View,
        kernel: ConstantId,
        taps: usize,
        state: RecurrenceId,
    },
    Delta(Delta),
}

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

/// `activation(x)`. An `x` of one column multiplies the whole row.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Factor {
    pub x: View,
    pub activation: Option<Activation>,
}

/// As JSON: `"silu"`, or `{"softcap": 30.0}`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    /// The tanh form.
    Gelu,
    Sigmoid,
    /// `cap * tanh(x / cap)`.
    Softcap(f32),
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
}

/// `x / sqrt(mean(x²) + epsilon) * gain`, for each `group` columns apart.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Norm {
    pub group: usize,
    /// `group` values, the same for every group.
    pub gain: Option<ConstantId>,
    pub epsilon: f32,
}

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

/// Causal attention over a cache. Query head `h` uses K/V head `h / (heads / cache.heads)`.
///
/// A query is normed, rotated, then scaled. Its score for a key is `softcap(scale * q·k)`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// [heads, head size].
    pub q: View,
    pub q_norm: Option<Norm>,
    pub cache: CacheId,
    /// Absent where the node only reads a cache that an earlier one wrote.
    pub write: Option<CacheWrite>,
    /// For queries and new keys alike.
    pub rope: Option<Rope>,
    pub scale: f32,
    pub position_scale: Option<PositionScale>,
    pub softcap: Option<f32>,
    /// One more score for each head, which takes its share of the softmax and has no value.
    pub sinks: Option<ConstantId>,
}

/// The step's own keys and values, [K/V heads, head size]. Norms are by head.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct CacheWrite {
    pub k: View,
    pub v: View,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
}

/// Turns pair `i` of each head by `(position + lead) * frequencies[i]` radians (an f32 product), and
/// multiplies it by `magnitude`. Columns from `2 * frequencies.len()` on are left alone.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    pub frequencies: ConstantId,
    pub pairs: Pairs,
    pub magnitude: f32,
    #[serde(default)]
    pub lead: u8,
    pub long: Option<LongRope>,
}

/// LongRoPE's second set of frequencies, which a span chooses with
/// [`Span::long_rope`](crate::Span). A sequence of more than `after` tokens uses it at every position.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct LongRope {
    /// As many as the first set has.
    pub frequencies: ConstantId,
    pub magnitude: f32,
    pub after: usize,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Pairs {
    /// Columns `2i` and `2i + 1`.
    Adjacent,
    /// Columns `i` and `i + frequencies.len()`.
    Halves,
}

/// Multiplies a query by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct PositionScale {
    pub beta: f32,
    pub period: usize,
}

/// Routing and the chosen experts: `sum over chosen e of share(e) * down_e(gate(gate_e(x), up_e(x)))`.
///
/// The `used` largest logits are chosen, the lower index winning a tie. Shares are their softmax:
/// among the chosen if `renormalise`, else among all; times `scales[e]`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub x: View,
    /// Over the whole of `x`.
    pub norm: Option<Norm>,
    /// One column an expert.
    pub logits: View,
    pub used: usize,
    pub renormalise: bool,
    pub scales: Option<ConstantId>,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
    pub join: Gate,
}

/// Every expert's matrix, stacked along the rows, with a bias for each of those rows.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Projection {
    pub weight: WeightId,
    pub bias: Option<ConstantId>,
}

/// The gated delta rule. Value head `h` uses key head `h % key_heads`. For each token and head,
/// with `S` the state [head size, head size] and `unit(x) = x / sqrt(|x|² + epsilon)`:
///
/// ```text
/// q = unit(q) / sqrt(head_size);  k = unit(k)
/// S = S * exp(decay[h] * softplus(alpha + alpha_bias[h]))
/// S = S + k ⊗ (v - kᵀS) * sigmoid(beta);  out = qᵀS
/// ```
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Delta {
    /// The heads of q, then of k, then of v.
    pub qkv: View,
    /// One column a value head, as has `alpha`.
    pub beta: View,
    pub alpha: View,
    pub alpha_bias: ConstantId,
    pub decay: ConstantId,
    pub key_heads: usize,
    pub head_size: usize,
    pub epsilon: f32,
    pub state: RecurrenceId,
}
