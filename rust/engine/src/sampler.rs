//! Makes each position's [`Draw`] from a request's settings and its tokens so far.

use std::collections::{HashMap, VecDeque};

use cuca_graph::sampling::Adjustment;
use cuca_graph::{Draw, Result};

use crate::{Grammar, Sampling, Vocabulary};

/// What the penalties know of one token.
#[derive(Clone, Copy)]
struct Record {
    /// In [`Sampler::adjustments`].
    place: usize,
    /// From `logit_bias`.
    bias: f32,
    /// How often it stands within the penalties' window: in the prompt, and in the reply.
    counts: [i32; 2],
}

#[derive(Clone)]
pub struct Sampler {
    sampling: Sampling,
    logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    adjustments: Vec<Adjustment>,
    records: HashMap<u32, Record>,
    /// The tokens that will leave a window of `repeat_last_n`, and whether each is the reply's.
    window: VecDeque<(u32, bool)>,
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

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

impl Sampler {
    pub fn new(
        mut sampling: Sampling,
        logprobs: Option<usize>,
        grammar: Option<Grammar>,
        prompt: &[u32],
    ) -> Self {
        let biases = std::mem::take(&mut sampling.logit_bias);
        // The other penalties never act on the prompt.
        let reach = sampling.repeat_last_n.unwrap_or(usize::MAX);
        let prompt = last(prompt, if sampling.repetition_penalty == 1.0 { 0 } else { reach });
        let (adjustments, records, window) = Default::default();
        let mut sampler = Self { sampling, logprobs, grammar, adjustments, records, window };
        for (token, bias) in biases {
            sampler.update(token, |record| record.bias = bias);
        }
        prompt.iter().for_each(|&token| sampler.count(token, false));
        sampler
    }

    /// Changes a token's record, and its adjustment with it.
    fn update(&mut self, token: u32, change: impl FnOnce(&mut Record)) {
        let record = self.records.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment { token, penalty: 1.0, bias: 0.0 });
            Record { place: self.adjustments.len() - 1, bias: 0.0, counts: [0; 2] }
        });
        change(record);
        let (sampling, replied) = (&self.sampling, record.counts[1]);
        let penalty = if record.counts == [0; 2] { 1.0 } else { sampling.repetition_penalty };
        let bias = record.bias
            - sampling.frequency_penalty * replied as f32
            - sampling.presence_penalty * replied.min(1) as f32;
        self.adjustments[record.place] = Adjustment { token, penalty, bias };
    }

    /// Lets a token into the penalties' window, and the oldest out.
    fn count(&mut self, token: u32, replied: bool) {
        self.update(token, |record| record.counts[usize::from(replied)] += 1);
        let Some(reach) = self.sampling.repeat_last_n else { return };
        self.window.push_back((token, replied));
        if self.window.len() > reach
            && let Some((oldest, replied)) = self.window.pop_front()
        {
            self.update(oldest, |record| record.counts[usize::from(replied)] -= 1);
        }
    }

    /// Notes a token of the reply. The grammar is not told of one that ends it.
    pub fn push(&mut self, token: u32) -> Result<()> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        if (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            self.count(token, true);
        }
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.push(token))
    }

    pub fn bans_tokens(&self) -> bool {
        self.grammar.is_some() || self.adjustments.iter().any(|change| change.bias.is_infinite())
    }

    pub fn is_seeded(&self) -> bool {
        self.sampling.seeded
    }

    /// The draw for the token at `position`, without history or grammar. Its randomness comes from
    /// the seed and the position alone, so batching, caching and drafting cannot change it; and a
    /// drafter that uses it tends to choose as the model will.
    pub fn plain_draw(&self, position: usize) -> Draw {
        let step = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let key = scramble(scramble(self.sampling.seed).wrapping_add(step));
        Draw::new(&self.sampling.filters, [key as u32, (key >> 32) as u32])
    }

    /// The draw after `tokens` and then `guesses`, all of which it has been told of.
    fn draw(&mut self, tokens: &[u32], guesses: &[u32], words: &dyn Vocabulary) -> Result<Draw> {
        let mask = self.grammar.as_mut().map(Grammar::mask).transpose()?;
        let (mut adjustments, logprobs) = (self.adjustments.clone(), self.logprobs);
        if let Some(dry) = &self.sampling.dry {
            let latest = [last(tokens, dry.last_n), guesses].concat();
            for (token, loss) in dry.penalties(last(&latest, dry.last_n), words) {
                match self.records.get(&token) {
                    Some(record) => adjustments[record.place].bias -= loss,
                    None => adjustments.push(Adjustment { token, penalty: 1.0, bias: -loss }),
                }
            }
        }
        Ok(Draw { mask, adjustments, logprobs, ..self.plain_draw(tokens.len() + guesses.len()) })
    }

    /// The draw after `tokens`, then one after each token of `draft` as if that had been chosen.
    /// They stop at a token that cannot be chosen, or that would end the reply.
    pub fn draws(
        &mut self,
        tokens: &[u32],
        draft: &[u32],
        ends: &[u32],
        vocabulary: &dyn Vocabulary,
    ) -> Result<Vec<Draw>> {
        let mut draws = vec![self.draw(tokens, &[], vocabulary)?];
        if !draft.is_empty() {
            let mut ahead = self.clone();
            for (index, token) in draft.iter().enumerate() {
                if !allows(&draws[index], *token) || ends.contains(token) {
                    break;
                }
                ahead.push(*token)?;
                if ahead.grammar.as_ref().is_some_and(Grammar::is_complete) {
                    break;
                }
                draws.push(ahead.draw(tokens, &draft[..=index], vocabulary)?);
            }
        }
        Ok(draws)
    }
}
