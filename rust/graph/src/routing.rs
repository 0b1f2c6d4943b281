//! The choice of experts on the host, for the backends that do not make it in a kernel.

use crate::{Experts, Graph, Groups, Route, Score};

#[derive(Clone, Copy, Debug, Default)]
pub struct Choice {
    pub expert: usize,
    pub share: f32,
}

/// Fills `chosen` with the largest `keys` in descending order, the lower index winning a tie.
fn largest(keys: &[f32], chosen: &mut [Choice]) {
    let mut filled = 0;
    for (expert, &key) in keys.iter().enumerate() {
        let place = chosen[..filled].iter().rposition(|choice| choice.share >= key);
        let place = place.map_or(0, |above| above + 1);
        if place < chosen.len() {
            filled = chosen.len().min(filled + 1);
            chosen.copy_within(place..filled - 1, place + 1);
            chosen[place] = Choice { expert, share: key };
        }
    }
}

fn top(keys: &[f32], count: usize) -> Vec<Choice> {
    let mut chosen = vec![Choice::default(); count];
    largest(keys, &mut chosen);
    chosen
}

fn has_nan(logits: &[f32]) -> bool {
    logits.iter().any(|logit| logit.is_nan())
}

impl Experts {
    /// Fills `chosen`, which has room for `used`, from one row of the logits.
    pub fn choose(&self, graph: &Graph, logits: &[f32], chosen: &mut [Choice]) {
        if let bias @ Some(_) = self.selection_bias {
            let Self { used, renormalise, .. } = *self;
            let (score, mut shares) = (Score::Sigmoid, vec![0.0; logits.len()]);
            let route = Route { logits: self.logits, used, score, renormalise, bias, groups: None };
            route.shares(graph, logits, &mut shares);
            let routed = Self { routed: true, selection_bias: None, ..self.clone() };
            return routed.choose(graph, &shares, chosen);
        }
        largest(logits, chosen);
        // A NaN among the logits must show, whether or not it was chosen.
        let peak = if has_nan(logits) { f32::NAN } else { chosen[0].share };
        let mass = |logit: f32| (logit - peak).exp();
        let total: f32 = match self.renormalise {
            true => chosen.iter().map(|choice| mass(choice.share)).sum(),
            false => logits.iter().copied().map(mass).sum(),
        };
        for Choice { expert, share } in chosen {
            let own = if self.routed && !peak.is_nan() { *share } else { mass(*share) / total };
            *share = own * self.scales.map_or(1.0, |scales| graph.constants[scales][*expert]);
        }
    }
}

impl Groups {
    /// Puts the keys of all but the best groups out of reach.
    fn exclude(&self, keys: &mut [f32]) {
        let size = keys.len() / self.count;
        let worth = |keys| top(keys, self.best).iter().map(|choice| choice.share).sum();
        let kept = top(&keys.chunks(size).map(worth).collect::<Vec<f32>>(), self.used);
        for (group, keys) in keys.chunks_mut(size).enumerate() {
            if kept.iter().all(|choice| choice.expert != group) {
                keys.fill(f32::NEG_INFINITY);
            }
        }
    }
}

impl Route {
    /// One row of the result.
    pub fn shares(&self, graph: &Graph, logits: &[f32], out: &mut [f32]) {
        if has_nan(logits) {
            return out.fill(f32::NAN);
        }
        let scores: Vec<f32> = match self.score {
            Score::Sigmoid => logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect(),
            Score::Softmax => {
                let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let total: f32 = logits.iter().map(|logit| (logit - peak).exp()).sum();
                logits.iter().map(|logit| (logit - peak).exp() / total).collect()
            }
        };
        let plain = self.bias.is_none() && self.groups.is_none();
        let mut keys = if plain { logits.to_vec() } else { scores.clone() };
        if let Some(bias) = self.bias {
            keys.iter_mut().zip(&graph.constants[bias]).for_each(|(key, bias)| *key += bias);
        }
        if let Some(groups) = self.groups {
            groups.exclude(&mut keys);
        }
        let chosen = top(&keys, self.used);
        let sum: f32 = chosen.iter().map(|choice| scores[choice.expert]).sum();
        let total = if self.renormalise { sum + Self::TINY } else { 1.0 };
        out.fill(0.0);
        chosen.iter().for_each(|choice| out[choice.expert] = scores[choice.expert] / total);
    }
}
