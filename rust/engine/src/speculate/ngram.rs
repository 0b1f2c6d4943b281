//! N-gram lookup: drafts from the sequence's own earlier text, at no cost in weights.

use std::collections::HashMap;

use cuca_graph::Result;

use super::proposer::{Proposer, Wanted};
use super::{Outlook, Round};
use crate::scheduler::Sequence;

const GRAM: usize = 3;
/// A match is followed back no further.
const LONGEST: usize = 32;

#[derive(Default)]
pub struct Ngram(HashMap<u64, Lookup>);

impl Proposer for Ngram {
    fn propose(&mut self, _: &mut Round, wanted: Vec<Wanted>) -> Result<bool> {
        for (sequence, count) in wanted {
            let lookup = self.0.entry(sequence.id).or_default();
            sequence.draft = lookup.draft(sequence.tokens.ids(), sequence.unknown(), count);
        }
        Ok(false)
    }

    /// It is in vain, unless all the unknown tokens are as it expects.
    fn foresight(&mut self, sequence: &Sequence, chance: f64) -> f64 {
        let tokens = sequence.tokens.ids();
        let expected =
            self.0.entry(sequence.id).or_default().find(tokens).is_some_and(|(end, _)| {
                tokens[end..]
                    .iter()
                    .cycle()
                    .zip(&sequence.checking)
                    .all(|(then, guess)| then == guess)
            });
        f64::from(expected) * chance.powi(sequence.unknown() as i32)
    }

    /// Each token of a match past the first few is one that it would have guessed.
    fn outlook(&mut self, sequence: &Sequence, most: usize) -> Outlook {
        let found = self.0.entry(sequence.id).or_default().find(sequence.tokens.ids());
        found.map_or_else(Outlook::default, |(_, matched)| Outlook {
            chance: 1.0 - 2.0 / matched as f64,
            most: most.min(matched - 1),
        })
    }

    fn forget(&mut self, sequence: &Sequence, _: bool) {
        self.0.remove(&sequence.id);
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.0.is_empty()
    }
}

/// Guesses that the text goes on as it did the last time that it ended like this.
#[derive(Default)]
pub struct Lookup {
    /// Where the latest of each run of tokens ended.
    ends: HashMap<[u32; GRAM], usize>,
    indexed: usize,
    /// How far back the latest match was.
    distance: Option<usize>,
}

impl Lookup {
    /// Where that was, and how many tokens before it match. It stays with the text that it has been
    /// following, if more of that matches.
    fn find(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        for end in self.indexed.max(GRAM)..tokens.len() {
            self.ends.extend(tokens[..end].last_chunk().map(|&gram| (gram, end)));
        }
        self.indexed = tokens.len();
        let latest = *self.ends.get(tokens.last_chunk::<GRAM>()?)?;
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST);
            (end, pairs.take_while(|(then, now)| then == now).count())
        };
        let followed = self.distance.map(|distance| tokens.len() - distance);
        let best = [latest].into_iter().chain(followed).map(matched).max_by_key(|found| found.1)?;
        self.distance = Some(tokens.len() - best.0);
        Some(best)
    }

    /// At most `count` guesses at what follows `tokens` and so many `unknown` ones.
    pub fn draft(&mut self, tokens: &[u32], unknown: usize, count: usize) -> Vec<u32> {
        let Some((end, matched)) = self.find(tokens) else { return vec![] };
        // A short match is often chance, so it earns only a short draft.
        tokens[end..].iter().cycle().skip(unknown).take(count.min(matched - 1)).copied().collect()
    }
}
