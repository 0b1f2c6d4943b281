//! The state-space layer of Mamba-2.

use serde::Deserialize;

use crate::check::{Verdict, Walk, require, sizes};
use crate::*;

/// Mamba-2's selective scan. Consecutive heads form `groups` groups, each with a `B` and a `C` of
/// `state_size` columns. For each token and head, with `S` the state [head size, state size]:
///
/// ```text
/// step = softplus(step + step_bias[h])
/// S = S * exp(decay[h] * step) + step * x ⊗ B;  out = S·C + skip[h] * x
/// ```
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    /// The heads of x, then the groups of B, then those of C.
    pub xbc: View,
    /// One column a head.
    pub step: View,
    pub step_bias: ConstantId,
    pub decay: ConstantId,
    pub skip: ConstantId,
    pub groups: usize,
    pub state_size: usize,
    pub state: RecurrenceId,
}

impl Scan {
    /// The columns of x, and of the result.
    pub fn width(&self) -> usize {
        self.xbc.width.saturating_sub(2 * self.groups * self.state_size)
    }

    /// Its keys are the groups' `B`.
    pub fn change(&self) -> Outer {
        let (heads, keys, key_size) = (self.step.width, self.groups, self.state_size);
        Outer { heads, columns: self.width() / heads, key_size, keys, neighbours: heads / keys }
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            rows: Some(Rows::Tokens),
            constants: vec![Some(self.step_bias), Some(self.decay), Some(self.skip)],
            state: Some(State::Recurrence(self.state)),
            ..Needs::on(&[self.xbc, self.step])
        }
    }

    pub(super) fn check(&self, walk: &mut Walk) -> Verdict<usize> {
        let Self { groups, state_size, .. } = *self;
        sizes("it", &[groups, state_size])?;
        let (heads, width) = (self.step.width, self.width());
        require!(
            width > 0 && width % heads == 0 && heads % groups == 0,
            "{width} columns do not make {heads} heads in {groups} groups"
        );
        require!(state_size % 4 == 0, "its state size of {state_size} is no multiple of 4");
        walk.constant("its step's bias", Some(self.step_bias), heads)?;
        walk.constant("its decay", Some(self.decay), heads)?;
        walk.constant("its skip", Some(self.skip), heads)?;
        walk.recurrence(self.state, width * state_size).map(|()| width)
    }
}
