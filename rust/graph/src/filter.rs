//! The steps of a draw that narrow or reshape its distribution, and the host's implementation.
//!
//! Each keeps an interval of logits, so tokens that tie are kept or dropped together. Probabilities
//! are those among the tokens still kept, at the temperature so far.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    /// Divides the logits. 0 keeps only the largest, the lowest id winning a tie.
    Temperature(f32),
    /// A temperature from `low` to `high`, by the entropy as a share of its maximum, to a power.
    Dynatemp {
        low: f32,
        high: f32,
        exponent: f32,
    },
    /// Keeps logits within so many standard deviations of the largest.
    TopNSigma(f32),
    TopK(u32),
    /// Keeps this share, of the tokens whose surprise is nearest to the entropy.
    TypicalP(f32),
    /// Keeps this share, of the likeliest tokens.
    TopP(f32),
    /// Keeps tokens that are at least this likely, relative to the likeliest.
    MinP(f32),
    /// "Exclude top choices": of the tokens that are at least `threshold` likely, keeps only the
    /// least likely. It acts in `probability` of all draws.
    Xtc {
        probability: f32,
        threshold: f32,
    },
}

/// A GPU would divide by a lower temperature as by zero.
pub const COLDEST: f32 = 1e-20;
/// How far below the largest a logit counts for `TopNSigma`, so that sums of squares stay finite.
pub const FARTHEST: f32 = 1e12;

impl Filter {
    /// Whether it does anything. `coin` is uniform from 0 to 1, and new for each draw.
    pub(crate) fn acts(self, coin: f32) -> bool {
        match self {
            Self::Temperature(temperature) => temperature != 1.0,
            Self::Dynatemp { .. } => true,
            Self::TopNSigma(least) | Self::MinP(least) => least > 0.0,
            Self::TopK(count) => count > 0,
            Self::TypicalP(share) | Self::TopP(share) => share < 1.0,
            Self::Xtc { probability, threshold } => coin < probability && threshold <= 0.5,
        }
    }

    /// Whether it may drop the likeliest token, and so change a greedy draw.
    pub(crate) fn drops_the_likeliest(self) -> bool {
        matches!(self, Self::TypicalP(_) | Self::Xtc { .. })
    }
}

/// The tokens that a draw still keeps, at least one, with their logits.
pub(crate) struct Kept {
    pub tokens: Vec<(u32, f32)>,
    pub temperature: f32,
}

impl Kept {
    pub fn peak(&self) -> f32 {
        self.tokens.iter().fold(f32::MIN, |peak, entry| peak.max(entry.1))
    }

    fn mean(&self, of: impl Fn(f32) -> f64) -> f64 {
        self.tokens.iter().map(|entry| of(entry.1)).sum::<f64>() / self.tokens.len() as f64
    }

    fn keep(&mut self, test: impl Fn(f32) -> bool) {
        self.tokens.retain(|entry| test(entry.1));
    }

    /// Keeps the tokens nearest to the logit `centre`, until they hold `share` of the mass.
    fn keep_share(&mut self, share: f32, centre: f32, mass: impl Fn(f32) -> f64) {
        let distance = |logit: f32| (logit - centre).abs();
        let mut left = f64::from(share) * self.mean(&mass) * self.tokens.len() as f64;
        self.tokens.sort_unstable_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
        let last = self.tokens.iter().find(|entry| {
            left -= mass(entry.1);
            left <= 0.0
        });
        let radius = last.map_or(f32::INFINITY, |entry| distance(entry.1));
        self.keep(|logit| distance(logit) <= radius);
    }

    pub fn apply(&mut self, filter: Filter) {
        let (peak, temperature) = (self.peak(), self.temperature.max(COLDEST));
        let count = self.tokens.len() as f64;
        // A token's log-probability and its probability, both relative to the likeliest's.
        let scaled = |logit: f32| f64::from(((logit - peak) / temperature).max(-1e4));
        let mass = |logit: f32| scaled(logit).exp();
        let expected = |kept: &Self| kept.mean(|it| mass(it) * scaled(it)) / kept.mean(mass);
        match filter {
            Filter::Temperature(factor) => self.temperature *= factor,
            Filter::Dynatemp { low, high, exponent } => {
                let entropy = (self.mean(mass) * count).ln() - expected(self);
                let share = (entropy / count.max(2.0).ln()).clamp(1e-30, 1.0) as f32;
                self.temperature *= low + (high - low) * share.powf(exponent);
            }
            Filter::TopNSigma(deviations) => {
                let below = |logit: f32| f64::from((peak - logit).min(FARTHEST));
                let variance = self.mean(|it| below(it).powi(2)) - self.mean(below).powi(2);
                let floor = peak - deviations * variance.max(0.0).sqrt() as f32;
                self.keep(|logit| logit >= floor);
            }
            Filter::TopK(most) => {
                let last = (most as usize).clamp(1, self.tokens.len()) - 1;
                let floor =
                    self.tokens.select_nth_unstable_by(last, |a, b| b.1.total_cmp(&a.1)).1.1;
                self.keep(|logit| logit >= floor);
            }
            // A token's surprise less the entropy is the mean logit less its own.
            Filter::TypicalP(share) => {
                self.keep_share(share, peak + temperature * expected(self) as f32, mass);
            }
            Filter::TopP(share) => self.keep_share(share, peak, mass),
            Filter::MinP(least) => self.keep(|logit| mass(logit) >= f64::from(least)),
            Filter::Xtc { threshold, .. } => {
                let least = f64::from(threshold.max(1e-30)) * self.mean(mass) * count;
                let likely =
                    self.tokens.iter().map(|entry| entry.1).filter(|&it| mass(it) >= least);
                let ceiling = likely.fold(peak, f32::min);
                self.keep(|logit| logit <= ceiling);
            }
        }
    }
}
