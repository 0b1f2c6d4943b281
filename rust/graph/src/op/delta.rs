//! Linear attention.

use serde::Deserialize;

use crate::check::{Verdict, Walk, equal, positive, require, sizes};
use crate::*;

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

impl Delta {
    /// A column's update includes the factor that makes `k` a unit.
    pub fn change(&self) -> Outer {
        let (heads, size) = (self.beta.width, self.head_size);
        Outer { heads, columns: size, key_size: size, keys: self.key_heads, neighbours: 1 }
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            rows: Some(Rows::Tokens),
            constants: vec![Some(self.alpha_bias), Some(self.decay)],
            state: Some(State::Recurrence(self.state)),
            ..Needs::on(&[self.qkv, self.beta, self.alpha])
        }
    }

    pub(super) fn check(&self, walk: &mut Walk) -> Verdict<usize> {
        let heads = self.beta.width;
        sizes("it", &[self.key_heads, self.head_size])?;
        require!(
            heads.is_multiple_of(self.key_heads),
            "{heads} heads cannot share {} keys",
            self.key_heads
        );
        equal("its alpha's width", self.alpha.width, heads)?;
        equal("its input's width", self.qkv.width, (2 * self.key_heads + heads) * self.head_size)?;
        walk.constant("its alpha's bias", Some(self.alpha_bias), heads)?;
        walk.constant("its decay", Some(self.decay), heads)?;
        positive("its epsilon", self.epsilon)?;
        walk.recurrence(self.state, heads * self.head_size * self.head_size)?;
        Ok(heads * self.head_size)
    }
}
