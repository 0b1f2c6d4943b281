//! The judgement of whether drafting pays.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Tokens without drafts, after the first failure and at most.
const RESTS: (usize, usize) = (4, 256);

/// Rests a sequence's drafting while it loses time, for longer after each failure.
#[derive(Default)]
pub struct Pace {
    /// Steps saved less steps lost, with the past fading.
    credit: f64,
    rest: usize,
    resumes_at: usize,
}

impl Pace {
    pub fn is_ready(&self, len: usize) -> bool {
        len >= self.resumes_at
    }

    /// A draft that cost `cost` plain steps left the sequence `len` long.
    pub fn record(&mut self, len: usize, accepted: usize, cost: f64) {
        self.credit = 0.75 * self.credit + accepted as f64 - cost;
        if self.credit < -0.5 {
            self.rest = (2 * self.rest).clamp(RESTS.0, RESTS.1);
            (self.credit, self.resumes_at) = (-0.5, len + self.rest);
        } else if self.credit > 1.0 {
            self.rest /= 2;
        }
    }
}

/// Times decoding steps, to learn what drafts add to them.
#[derive(Default)]
pub struct StepClock {
    /// Seconds for a step without drafts, by the number of sequences.
    plain: HashMap<usize, f64>,
    last: Option<Instant>,
}

impl StepClock {
    pub fn knows(&self, sequences: usize) -> bool {
        self.plain.contains_key(&sequences)
    }

    /// The time since the last call.
    pub fn lap(&mut self) -> Option<Duration> {
        let now = Instant::now();
        self.last.replace(now).map(|last| now - last)
    }

    pub fn record_plain(&mut self, sequences: usize, lap: Duration) {
        let seconds = lap.as_secs_f64().max(1e-7);
        let mean = self.plain.entry(sequences).or_insert(seconds);
        *mean += 0.25 * (seconds.min(2.0 * *mean) - *mean);
    }

    /// What each of a step's `drafted` tokens cost, in tokens that plain steps would have given.
    pub fn cost(&self, sequences: usize, drafted: usize, lap: Option<Duration>) -> f64 {
        let Some((lap, plain)) = lap.zip(self.plain.get(&sequences)) else { return 0.2 };
        ((lap.as_secs_f64() / plain - 1.0) * sequences as f64 / drafted as f64).clamp(0.05, 2.0)
    }
}
