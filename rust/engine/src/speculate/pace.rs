//! The judgement of how long a step's drafts should be, down to none.
//!
//! It takes the length that promises the most tokens a second, from each sequence's [`Acceptance`]
//! and from the times of earlier steps. Where that promise is wrong, an account bounds the loss:
//! each step adds [`ALLOWANCE`] and whatever its drafts saved or lost, and none are made in debt.
//!
//! Catching up on a sequence, and the first run of a kind of step, are an outlay for the drafts to
//! come. The account is charged with it only if they stop before they have won it back.

use std::collections::HashMap;
use std::time::Duration;

/// The share of the time that trying drafts may cost. A proposer that has to follow the model's steps
/// gets half, since that takes about 1% by itself.
const ALLOWANCE: f64 = 0.01;
/// In plain steps: the account at the start, and the most that it holds or that one step can lose.
const FIRST_CREDIT: f64 = 1.5;
const MOST_CREDIT: f64 = 8.0;
/// What a proposer that follows needs beyond its outlay to start again: a first draft costs most.
const RESTART: f64 = 0.5;
/// A guess that is less likely to be accepted is not worth its row.
const LEAST_CHANCE: f64 = 0.15;
/// Steps after which plain ones are timed again, and drafts that were slow get another chance.
const STALE: usize = 200;
/// Plain steps in a row after which drafts have stopped.
const STOPPED: usize = 32;
/// About how long a GPU is idle while the host reads a step and queues the next.
const WAIT_SECONDS: f64 = 100e-6;
/// About what the rows of a draft add to a step, in plain steps.
const ROWS_COST: f64 = 0.3;

/// How a sequence's guesses have fared, with the past fading.
#[derive(Default)]
pub struct Acceptance {
    accepted: f64,
    checked: f64,
    /// The sequence's length as of those.
    len: usize,
}

impl Acceptance {
    /// What is left of the counts after one more token, and the guesses that a prior counts as.
    const FADE: f64 = 0.97;
    const PRIOR_GUESSES: f64 = 3.0;

    fn faded(&self, len: usize) -> (f64, f64) {
        let left = Self::FADE.powi(len.saturating_sub(self.len) as i32);
        (left * self.accepted, left * self.checked)
    }

    /// The chance of a guess that follows accepted ones, where the proposer puts it at `prior`.
    pub fn chance(&self, len: usize, prior: f64) -> f64 {
        let (accepted, checked) = self.faded(len);
        (accepted + Self::PRIOR_GUESSES * prior) / (checked + Self::PRIOR_GUESSES)
    }

    /// Guesses after the first wrong one say nothing.
    pub fn record(&mut self, len: usize, drafted: usize, accepted: usize) {
        let (old, checked) = self.faded(len);
        let checked = checked + drafted.min(accepted + 1) as f64;
        *self = Self { accepted: old + accepted as f64, checked, len };
    }
}

/// What one sequence could draft.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outlook {
    pub chance: f64,
    pub most: usize,
}

impl Outlook {
    /// The chance that each guess is accepted, for those that are worth making.
    fn chances(self) -> impl Iterator<Item = f64> {
        let all = std::iter::successors(Some(self.chance), move |it| Some(it * self.chance));
        all.take(self.most).take_while(|&chance| chance >= LEAST_CHANCE)
    }
}

/// What decides the time of a plain step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub sequences: usize,
    /// Their tokens so far, together.
    pub context: usize,
}

impl Load {
    fn is_like(self, other: Self) -> bool {
        self.sequences.abs_diff(other.sequences) <= self.sequences / 8
            && self.context.abs_diff(other.context) <= self.context / 4 + 512
    }
}

/// A decoding step that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lap {
    pub time: Duration,
    pub load: Load,
    /// Whether it ran just as it would have with no proposer.
    pub plain: bool,
    /// Whether the proposer first had to read more than the step before added.
    pub catches_up: bool,
    pub longest: usize,
    pub drafted: usize,
    pub accepted: usize,
}

/// The sequences and all drafted tokens, each up to a power of two, and the longest draft.
type Kind = [usize; 3];

fn kind(sequences: usize, drafted: usize, longest: usize) -> Kind {
    [sequences.next_power_of_two(), drafted.next_power_of_two(), longest]
}

/// The time of a kind of step with drafts, in plain steps.
#[derive(Clone, Copy)]
enum Cost {
    /// A first run may be slow for that reason alone.
    Once(f64),
    Known(f64),
}

impl Cost {
    fn after(self, cost: f64) -> Self {
        Self::Known(match self {
            Self::Once(first) => first.min(cost),
            // One long pause may be the system's doing.
            Self::Known(known) => known + 0.3 * (cost.min(1.5 * known) - known),
        })
    }

    fn known(self) -> Option<f64> {
        if let Self::Known(cost) = self { Some(cost) } else { None }
    }
}

pub struct Pace {
    /// The seconds of the latest three plain steps, their load, and the steps since.
    plain: Vec<f64>,
    load: Load,
    age: usize,
    costs: HashMap<Kind, Cost>,
    steps: usize,
    /// Steps since the latest draft.
    idle: usize,
    /// Whether the proposer follows each of the model's steps.
    follows: bool,
    credit: f64,
    outlay: f64,
}

impl Pace {
    /// For a proposer that `follows` each of the model's steps, or one that does not.
    pub fn new(follows: bool) -> Self {
        let (plain, load, age, costs, steps, idle) = Default::default();
        Self { plain, load, age, costs, steps, idle, follows, credit: FIRST_CREDIT, outlay: 0.0 }
    }

    /// The median, if it is known for such a load.
    fn plain_seconds(&self, load: Load) -> Option<f64> {
        let &[a, b, c] = self.plain.as_slice() else { return None };
        self.load.is_like(load).then_some(a.min(b).max(a.max(b).min(c)))
    }

    /// Whether any drafts may be made now.
    pub fn allows(&self, load: Load) -> bool {
        let least = if self.follows && self.idle > 0 { self.outlay + RESTART } else { 0.0 };
        self.credit > least && self.age < STALE && self.plain_seconds(load).is_some()
    }

    /// Whether the account can bear it if the drafts that are being checked all fail.
    pub fn covers(&self, sequences: usize, drafted: usize, longest: usize) -> bool {
        drafted == 0 || self.credit > self.cost(sequences, drafted, longest) - 1.0
    }

    /// The share of drafts made ahead that may be in vain, before it is better to wait for the tokens
    /// that they follow. Unless it is to go `by_the_clock`, the GPU is taken to be quick.
    pub fn most_in_vain(&self, by_the_clock: bool) -> f64 {
        let plain = self.plain_seconds(self.load).filter(|_| by_the_clock);
        plain.map_or(1.0, |plain| WAIT_SECONDS / (ROWS_COST * plain)).min(0.5)
    }

    /// The kinds whose cost is known, for about so many sequences.
    fn known(&self, sequences: usize) -> impl Iterator<Item = (Kind, f64)> {
        let alike = self.costs.iter().filter(move |(it, _)| it[0] == sequences.next_power_of_two());
        alike.filter_map(|(kind, cost)| Some((*kind, cost.known()?)))
    }

    /// A kind that is not known is taken to be cheap, so that it is tried: but it costs what a
    /// smaller one does, and half of that one's rate for each further guess.
    fn cost(&self, sequences: usize, drafted: usize, longest: usize) -> f64 {
        let kind = kind(sequences, drafted, longest);
        self.costs.get(&kind).and_then(|cost| cost.known()).unwrap_or_else(|| {
            let hoped = 1.0 + 0.05 * (longest as f64 + drafted as f64 / sequences as f64);
            let smaller =
                self.known(sequences).filter(|(it, _)| it[1] <= kind[1] && it[2] <= longest);
            let nearest = smaller.max_by_key(|(it, _)| (it[2], it[1]));
            nearest.map_or(hoped, |(it, cost)| {
                let further = (longest - it[2]) as f64 / it[2] as f64;
                hoped.max(cost + 0.5 * further * (cost - 1.0))
            })
        })
    }

    /// Cuts each sequence's `most` to the length that it should draft.
    pub fn choose(&self, outlooks: &mut [Outlook]) {
        // For each place in a draft: the guesses there, and how many are likely to be accepted.
        let mut places = Vec::<(usize, f64)>::new();
        for (place, chance) in outlooks.iter().flat_map(|it| it.chances().enumerate()) {
            places.resize(places.len().max(place + 1), (0, 0.0));
            places[place] = (places[place].0 + 1, places[place].1 + chance);
        }
        let sequences = outlooks.len() as f64;
        let (mut drafted, mut tokens, mut best) = (0, sequences, (1.0 + ALLOWANCE, 0));
        for (longest, (guesses, accepted)) in (1..).zip(places) {
            (drafted, tokens) = (drafted + guesses, tokens + accepted);
            let gain = tokens / sequences / self.cost(outlooks.len(), drafted, longest);
            best = if gain > best.0 { (gain, longest) } else { best };
        }
        // Short drafts show more cheaply that a proposer is too slow.
        let tried = self.known(outlooks.len()).map(|(kind, _)| 2 * kind[2]).fold(1, usize::max);
        outlooks.iter_mut().for_each(|it| it.most = it.chances().count().min(best.1).min(tried));
    }

    pub fn record(&mut self, lap: Lap) {
        (self.steps, self.age) = (self.steps + 1, self.age + 1);
        if self.steps.is_multiple_of(STALE) {
            for Cost::Once(cost) | Cost::Known(cost) in self.costs.values_mut() {
                *cost -= 0.1 * (*cost - 1.0);
            }
        }
        self.idle = if lap.drafted > 0 || lap.catches_up { 0 } else { self.idle + 1 };
        if self.idle == STOPPED {
            self.credit -= std::mem::take(&mut self.outlay);
        }
        // An allowance that is not used does not pile up, or one reply might lose it all.
        let allowance = if self.follows { ALLOWANCE / 2.0 } else { ALLOWANCE };
        let mut saved = allowance.min(FIRST_CREDIT - self.credit).max(0.0);
        let seconds = lap.time.as_secs_f64().max(1e-9);
        if lap.plain {
            if self.age >= STALE || !self.load.is_like(lap.load) {
                self.plain.clear();
            }
            self.plain.insert(0, seconds);
            self.plain.truncate(3);
            (self.load, self.age) = (lap.load, 0);
        } else if let Some(plain) = self.plain_seconds(lap.load) {
            let cost = (seconds / plain).min(MOST_CREDIT);
            let kind = kind(lap.load.sequences, lap.drafted, lap.longest);
            let is_new = lap.drafted > 0 && !self.costs.contains_key(&kind);
            let mut own = cost;
            if lap.catches_up || is_new {
                own = cost.min(self.cost(lap.load.sequences, lap.drafted, lap.longest));
                self.outlay = (self.outlay + cost - own).min(MOST_CREDIT);
            }
            if lap.drafted > 0 && !lap.catches_up {
                let timed = self.costs.entry(kind).and_modify(|timed| *timed = timed.after(cost));
                timed.or_insert(Cost::Once(cost));
            }
            saved += 1.0 + lap.accepted as f64 / lap.load.sequences as f64 - own;
        }
        let over = (self.credit + saved - MOST_CREDIT).max(0.0);
        (self.credit, self.outlay) = (self.credit + saved - over, (self.outlay - over).max(0.0));
    }
}
