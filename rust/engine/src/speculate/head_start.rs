//! A proposer's first step towards the next drafts, queued behind the model's check of the last ones.
//!
//! It runs on all the draws of that check, as if every guess were right, and has an output row for
//! each. Those up to the first wrong guess are the sequence's true tokens, so one of the rows is the
//! one to go on from. The host finds out which while the step runs.

use std::collections::HashMap;

use cuca_graph::{Draw, Token};

use super::proposer::Wanted;
use crate::scheduler::Sequence;

/// With more, the rows that are not used would take longer than the wait for the host.
const MOST_ROWS: usize = 16;

pub struct HeadStart {
    /// For each sequence: its first row, and its tokens before the check.
    starts: HashMap<u64, (usize, usize)>,
    rows: usize,
}

impl HeadStart {
    /// For a span of each of `checked` in turn, unless one has no guesses or it would not pay.
    pub fn of(checked: &[&mut Sequence]) -> Option<Self> {
        let (mut starts, mut rows) = (HashMap::new(), 0);
        for sequence in checked {
            starts.insert(sequence.id, (rows, sequence.tokens.len()));
            rows += sequence.unknown();
        }
        let guessed = checked.iter().all(|sequence| !sequence.checking.is_empty());
        (guessed && (1..=MOST_ROWS).contains(&rows)).then_some(Self { starts, rows })
    }

    /// Of the span of `sequence`, which are the model's draws.
    pub fn tokens(sequence: &Sequence) -> impl Iterator<Item = Token> {
        sequence
            .pending
            .into_iter()
            .flat_map(|first| first..)
            .take(sequence.unknown())
            .map(Token::Sampled)
    }

    pub fn serves(&self, wanted: &[Wanted]) -> bool {
        wanted.iter().all(|(sequence, _)| self.starts.contains_key(&sequence.id))
    }

    pub fn forget(&mut self, id: u64) {
        self.starts.remove(&id);
    }

    /// Once the check is committed.
    pub fn latest(&self, wanted: &[Wanted]) -> Latest {
        let row = |(sequence, _): &Wanted| {
            let (first, known) = self.starts[&sequence.id];
            first + sequence.tokens.len() - known - 1
        };
        Latest { rows: wanted.iter().map(row).collect(), all: self.rows }
    }
}

/// Among `all` the output rows of a proposer's latest step: the one for each sequence that drafts.
pub struct Latest {
    pub rows: Vec<usize>,
    all: usize,
}

impl Latest {
    /// Of a step with just one for each of so many.
    pub fn in_order(all: usize) -> Self {
        Self { rows: (0..all).collect(), all }
    }

    /// For guess number `round` of each of `drafting`.
    pub fn draws(&self, drafting: &[Wanted], round: usize) -> Vec<Draw> {
        let mut draws = vec![Draw::default(); self.all];
        for ((sequence, _), &row) in drafting.iter().zip(&self.rows) {
            draws[row] = sequence.guessing_draw(round);
        }
        draws
    }
}
