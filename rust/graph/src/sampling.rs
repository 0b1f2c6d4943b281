//! How a token is drawn, and the host's implementation of it.
//!
//! After adjustments and the mask, logits are divided by the temperature. `top_k`, `top_p` and
//! `min_p` then each set a floor, in that order, and tokens that tie at a floor are kept. The
//! choice is the kept token with the largest `logit + noise(key, token)`. Gumbel noise makes that
//! an exact draw from their softmax which needs no sort and no running sum, so devices agree
//! unless rounding swaps two near-equal scores.
//!
//! Any other [`Filter`], or another order, makes a draw a *chain*, which takes a slower way.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::filter::{COLDEST, Filter, Kept};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Draw {
    /// 0 takes the largest logit, the lowest id winning a tie.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    /// Keeps a token while those above it hold less than this share of what `top_k` left.
    pub top_p: f32,
    /// Keeps a token that is at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Unless it is empty, these act in turn, in the place of the four above.
    pub chain: Vec<Filter>,
    /// Nothing is drawn: this is the token, whose log-probability is wanted.
    pub given: Option<u32>,
    /// All the randomness of this draw.
    pub key: [u32; 2],
    /// At most one for a token.
    pub adjustments: Vec<Adjustment>,
    /// Bit `token % 32` of word `token / 32` allows the token.
    #[serde(with = "crate::as_bytes::shared")]
    pub mask: Option<Arc<[u32]>>,
    /// How many of the likeliest tokens to report, beside the chosen one.
    pub logprobs: Option<usize>,
}

/// A proposer's draw, for a row whose position may be unknown yet. A key goes with a position.
#[derive(Clone, Debug)]
pub struct Guess {
    pub draw: Draw,
    /// What takes the place of its key, where its row has moved back by 1, by 2, and so on.
    pub earlier_keys: Vec<[u32; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Adjustment {
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub penalty: f32,
    /// Added after the penalty.
    pub bias: f32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Sampled {
    /// `None` where the model gave a NaN or an infinity, or no token was allowed.
    pub token: Option<u32>,
    /// The model's own log-probabilities, likeliest first.
    pub logprobs: Vec<(u32, f32)>,
}

fn mix(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

/// Standard Gumbel noise. The GPU's sampler computes the same.
pub fn noise(key: [u32; 2], token: u32) -> f32 {
    let bits = mix(mix(token ^ key[0]) ^ key[1]);
    let uniform = ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

/// `(token, value)` with the larger value, then the lower token, first.
fn descending(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` largest, with all that tie with the last of them, in descending order.
fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.clamp(1, values.len());
    let (mut kept, mut floor, mut room) = (Vec::new(), f32::MIN, 4 * count + 64);
    let mut cut = |kept: &mut Vec<(u32, f32)>, floor: &mut f32| {
        if kept.len() > count {
            *floor = kept.select_nth_unstable_by(count - 1, descending).1.1;
            kept.retain(|&(_, value)| value >= *floor);
        }
        room = room.max(2 * kept.len());
        room
    };
    let mut limit = cut(&mut kept, &mut floor);
    for (token, &value) in values.iter().enumerate() {
        if value >= floor {
            kept.push((token as u32, value));
            if kept.len() >= limit {
                limit = cut(&mut kept, &mut floor);
            }
        }
    }
    cut(&mut kept, &mut floor);
    kept.sort_unstable_by(descending);
    kept
}

impl Draw {
    /// The draw that `filters` make in turn. It is a chain only if it has to be.
    pub fn new(filters: &[Filter], key: [u32; 2]) -> Self {
        // The same hash as the noise, of an id that no token has.
        let coin = (mix(mix(!key[0]) ^ key[1]) >> 8) as f32 / (1 << 24) as f32;
        let mut chain: Vec<_> = filters.iter().copied().filter(|it| it.acts(coin)).collect();
        let freezes = |filter: &Filter| matches!(*filter, Filter::Temperature(t) if t < COLDEST);
        if let Some(end) = chain.iter().position(freezes) {
            chain.truncate(end);
            if !chain.iter().any(|filter| filter.drops_the_likeliest()) {
                return Self { key, ..Self::default() };
            }
            chain.push(Filter::Temperature(0.0));
        }
        let mut draw = Self { temperature: 1.0, top_p: 1.0, key, ..Self::default() };
        // Whether a filter has come that the temperature would have changed.
        let mut weighed = false;
        for &filter in &chain {
            match filter {
                Filter::Temperature(factor) if !weighed => draw.temperature *= factor,
                Filter::TopK(count) if draw.top_p == 1.0 => draw.top_k = count,
                Filter::TopP(share) if draw.min_p == 0.0 => (draw.top_p, weighed) = (share, true),
                Filter::MinP(least) => (draw.min_p, weighed) = (least, true),
                _ => return Self { chain, key, ..Self::default() },
            }
        }
        draw
    }

    pub fn run(&self, logits: &[f32]) -> Sampled {
        self.report(logits, self.choose(logits))
    }

    /// Adds the log-probabilities that were asked for to a chosen token.
    pub fn report(&self, logits: &[f32], token: Option<u32>) -> Sampled {
        let (Some(count), Some(chosen)) = (self.logprobs, token) else {
            return Sampled { token, logprobs: vec![] };
        };
        let mut top = largest(logits, count);
        let peak = top[0].1;
        let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
        top.truncate(count);
        if top.iter().all(|&(token, _)| token != chosen) {
            top.push((chosen, logits[chosen as usize]));
        }
        top.iter_mut().for_each(|entry| entry.1 = entry.1 - peak - total.ln() as f32);
        Sampled { token, logprobs: top }
    }

    fn choose(&self, logits: &[f32]) -> Option<u32> {
        if logits.iter().fold(false, |bad, logit| bad | !logit.is_finite()) {
            return None;
        }
        if self.given.is_some() {
            return self.given;
        }
        let mut logits = std::borrow::Cow::Borrowed(logits);
        for change in &self.adjustments {
            let logit = &mut logits.to_mut()[change.token as usize];
            let factor = if *logit > 0.0 { change.penalty.recip() } else { change.penalty };
            *logit = *logit * factor + change.bias;
        }
        if let Some(mask) = &self.mask {
            for (token, logit) in logits.to_mut().iter_mut().enumerate() {
                if mask[token / 32] >> (token % 32) & 1 == 0 {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        if !self.chain.is_empty() {
            return self.follow_chain(&logits);
        }
        if self.temperature == 0.0 {
            return largest(&logits, 1).first().map(|top| top.0);
        }
        let count = if self.top_k == 0 { logits.len() } else { self.top_k as usize };
        let mut kept = largest(&logits, count);
        let peak = kept.first()?.1;
        kept.iter_mut().for_each(|entry| entry.1 = (entry.1 - peak) / self.temperature);
        let mut floor = self.min_p.ln();
        if self.top_p < 1.0 {
            let mass = |entry: &(u32, f32)| f64::from(entry.1.exp());
            let mut left = f64::from(self.top_p) * kept.iter().map(mass).sum::<f64>();
            let last = kept.iter().find(|entry| {
                left -= mass(entry);
                left <= 0.0
            });
            floor = last.map_or(floor, |entry| floor.max(entry.1));
        }
        let kept = kept.iter().take_while(|entry| entry.1 >= floor);
        let scores = kept.map(|&(token, logit)| (token, logit + noise(self.key, token)));
        scores.min_by(descending).map(|best| best.0)
    }

    fn follow_chain(&self, logits: &[f32]) -> Option<u32> {
        let allowed = (0..).zip(logits).filter(|entry| *entry.1 > f32::MIN);
        let tokens: Vec<_> = allowed.map(|(token, logit)| (token, logit.min(f32::MAX))).collect();
        let mut kept = (!tokens.is_empty()).then_some(Kept { tokens, temperature: 1.0 })?;
        self.chain.iter().for_each(|&filter| kept.apply(filter));
        let (peak, temperature) = (kept.peak(), kept.temperature);
        let score = |&(token, logit): &(u32, f32)| match temperature {
            ..COLDEST => (token, logit),
            _ => (token, (logit - peak) / temperature + noise(self.key, token)),
        };
        kept.tokens.iter().map(score).min_by(descending).map(|best| best.0)
    }
}
