//! Routing, and mixtures of experts. `routing.rs` makes the choice on the host.

use serde::Deserialize;

use crate::check::{Verdict, Walk, equal, require};
use crate::*;

/// Chooses `used` experts for each row, and gives their shares: one column an expert, and 0 for
/// those not chosen. A NaN among a row's logits makes all its shares NaN.
///
/// Those with the largest `score + bias` are chosen, the lower index winning a tie; with neither a
/// bias nor groups, those with the largest logit. A share is the score, without the bias.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// One column an expert.
    pub logits: View,
    pub used: usize,
    pub score: Score,
    /// The shares are divided by their sum, plus [`Route::TINY`].
    pub renormalise: bool,
    pub bias: Option<ConstantId>,
    pub groups: Option<Groups>,
}

impl Route {
    /// Keeps the shares finite where every chosen score is 0.
    pub const TINY: f32 = 1e-20;

    pub(super) fn needs(&self) -> Needs {
        Needs { constants: vec![self.bias], ..Needs::on(&[self.logits]) }
    }

    pub(super) fn check(&self, walk: &Walk) -> Verdict<usize> {
        let (count, mut eligible) = (self.logits.width, self.logits.width);
        if let Some(Groups { count: groups, used, best }) = self.groups {
            let size = count.checked_div(groups).filter(|size| size * groups == count);
            let size = size.ok_or_else(|| format!("{count} experts make no {groups} groups"))?;
            require!((1..=groups).contains(&used), "it uses {used} of {groups} groups");
            require!((1..=size).contains(&best), "it weighs a group of {size} by {best} experts");
            eligible = used * size;
        }
        require!(
            (1..=eligible).contains(&self.used),
            "it uses {} of {eligible} experts",
            self.used
        );
        walk.constant("its bias", self.bias, count).map(|()| count)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Score {
    /// Over all experts.
    Softmax,
    Sigmoid,
}

/// The experts make `count` equal, consecutive groups, and only the `used` best groups are chosen
/// from. A group is worth the sum of its `best` largest `score + bias`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(deny_unknown_fields)]
pub struct Groups {
    pub count: usize,
    pub used: usize,
    pub best: usize,
}

/// The chosen experts: `sum over chosen e of share(e) * down_e(gate(gate_e(x), up_e(x)))`.
///
/// The `used` largest logits are chosen, the lower index winning a tie. Shares are their softmax:
/// among the chosen if `renormalise`, else among all; times `scales[e]`. That is a plain [`Route`],
/// fused in to save a launch.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub x: View,
    /// Over the whole of `x`.
    pub norm: Option<Norm>,
    /// One column an expert.
    pub logits: View,
    pub used: usize,
    /// `logits` are a [`Route`]'s result: shares already, of which no softmax is taken.
    pub routed: bool,
    pub renormalise: bool,
    /// With this, the fused route is that of sigmoids with this bias on the choice.
    pub selection_bias: Option<ConstantId>,
    pub scales: Option<ConstantId>,
    /// Without one, `join` is unused and an expert is `down(max(up(x), 0)²)`.
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
    pub join: Gate,
}

impl Experts {
    pub(super) fn needs(&self) -> Needs {
        let matrices = |sides: &[Projection], inner| Matrices {
            sides: sides.to_vec(),
            joined_biases: false,
            gated: sides.len() == 2,
            experts: self.logits.width,
            inner,
        };
        let expanded = Some((self.used, self.down.weight));
        let inward: Vec<_> = self.gate.into_iter().chain([self.up]).collect();
        Needs {
            products: vec![matrices(&inward, true), matrices(&[self.down], false)],
            constants: vec![Norm::gain_of(self.norm), self.scales, self.selection_bias],
            scratch: Scratch { halves: self.x.width, expanded, kv: None },
            ..Needs::on(&[self.x, self.logits])
        }
    }

    pub(super) fn check(&self, walk: &Walk) -> Verdict<usize> {
        let count = self.logits.width;
        require!((1..=count).contains(&self.used), "it uses {} of {count} experts", self.used);
        walk.norm(self.norm, self.x.width)?;
        walk.constant("its scales", self.scales, count)?;
        walk.constant("its selection bias", self.selection_bias, count)?;
        require!(!self.routed || self.selection_bias.is_none(), "it is routed twice");
        self.join.check()?;
        let each = |projection: Projection, cols| {
            let rows = walk.matrix(projection.weight, cols)?;
            require!(rows % count == 0, "{rows} rows do not make {count} experts");
            walk.constant("a bias", projection.bias, rows).map(|()| rows / count)
        };
        let inner = each(self.gate.unwrap_or(self.up), self.x.width)?;
        equal("an expert's up rows", each(self.up, self.x.width)?, inner)?;
        each(self.down, inner)
    }
}
