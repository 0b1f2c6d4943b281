//! Makes each position's [`Draw`] from a request's settings and its tokens so far.

use std::collections::HashMap;

use cuca_graph::sampling::Adjustment;
use cuca_graph::{Draw, Result};

use crate::{Grammar, Sampling};

#[derive(Clone)]
pub struct Sampler {
    sampling: Sampling,
    logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    adjustments: Vec<Adjustment>,
    /// For a token, its place in `adjustments` and whether the reply has had it.
    places: HashMap<u32, (usize, bool)>,
}

/// The finaliser of SplitMix64.
fn scramble(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

fn allows(draw: &Draw, token: u32) -> bool {
    draw.mask.as_ref().is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1)
}

impl Sampler {
    pub fn new(
        mut sampling: Sampling,
        logprobs: Option<usize>,
        grammar: Option<Grammar>,
        prompt: &[u32],
    ) -> Self {
        let (biases, penalty) =
            (std::mem::take(&mut sampling.logit_bias), sampling.repetition_penalty);
        let mut sampler =
            Self { sampling, logprobs, grammar, adjustments: vec![], places: HashMap::new() };
        biases.into_iter().for_each(|(token, bias)| sampler.entry(token).0.bias = bias);
        if penalty != 1.0 {
            prompt.iter().for_each(|&token| sampler.entry(token).0.penalty = penalty);
        }
        sampler
    }

    fn entry(&mut self, token: u32) -> (&mut Adjustment, &mut bool) {
        let (place, present) = self.places.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment { token, penalty: 1.0, bias: 0.0 });
            (self.adjustments.len() - 1, false)
        });
        (&mut self.adjustments[*place], present)
    }

    /// Notes a token of the reply. The grammar is not told of one that ends it.
    pub fn push(&mut self, token: u32) -> Result<()> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        if (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            let (adjustment, present) = self.entry(token);
            adjustment.penalty = repetition_penalty;
            adjustment.bias -= frequency_penalty;
            if !std::mem::replace(present, true) {
                adjustment.bias -= presence_penalty;
            }
        }
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.push(token))
    }

    pub fn bans_tokens(&self) -> bool {
        self.grammar.is_some() || self.adjustments.iter().any(|change| change.bias.is_infinite())
    }

    /// The draw for the token at `position`, without history or grammar. Its randomness comes from
    /// the seed and the position alone, so batching, caching and drafting cannot change it; and a
    /// drafter that uses it tends to choose as the model will.
    pub fn plain_draw(&self, position: usize) -> Draw {
        let Sampling { temperature, top_k, top_p, min_p, seed, .. } = self.sampling;
        // A GPU would divide by a denormal as by zero.
        let temperature = if temperature < 1e-20 { 0.0 } else { temperature };
        let step = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let key = scramble(scramble(seed).wrapping_add(step));
        let key = [key as u32, (key >> 32) as u32];
        Draw { temperature, top_k, top_p, min_p, key, ..Draw::default() }
    }

    fn draw(&mut self, position: usize) -> Result<Draw> {
        let mask = self.grammar.as_mut().map(Grammar::mask).transpose()?;
        let (adjustments, logprobs) = (self.adjustments.clone(), self.logprobs);
        Ok(Draw { mask, adjustments, logprobs, ..self.plain_draw(position) })
    }

    /// The draw at `position`, then one after each token of `draft` as if that had been chosen.
    /// They stop at a token that cannot be chosen, or that would end the reply.
    pub fn draws(&mut self, position: usize, draft: &[u32], ends: &[u32]) -> Result<Vec<Draw>> {
        let mut draws = vec![self.draw(position)?];
        if !draft.is_empty() {
            let mut ahead = self.clone();
            for (index, token) in draft.iter().enumerate() {
                if !allows(&draws[index], *token) || ends.contains(token) {
                    break;
                }
                ahead.push(*token)?;
                draws.push(ahead.draw(position + index + 1)?);
            }
        }
        Ok(draws)
    }
}
