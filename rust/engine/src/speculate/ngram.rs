//! N-gram lookup: drafts from the sequence's own earlier text, at no cost in weights.

use std::collections::HashMap;

use cuca_graph::Result;

use super::{Proposer, Wanted};
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

const GRAM: usize = 3;

#[derive(Default)]
pub struct Ngram(HashMap<u64, Lookup>);

impl Ngram {
    fn draft(&mut self, sequence: &Sequence, count: usize) -> Vec<u32> {
        self.0.entry(sequence.id).or_default().draft(sequence.tokens.ids(), count)
    }
}

impl Proposer for Ngram {
    fn propose(&mut self, _: &mut Model, _: &mut Memory, wanted: Vec<Wanted>) -> Result<bool> {
        for (sequence, count) in wanted {
            sequence.draft = self.draft(sequence, count);
        }
        Ok(false)
    }

    fn expects_a_draft(&mut self, sequence: &Sequence) -> bool {
        !self.draft(sequence, 1).is_empty()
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
}

impl Lookup {
    pub fn draft(&mut self, tokens: &[u32], count: usize) -> Vec<u32> {
        for end in self.indexed.max(GRAM)..tokens.len() {
            self.ends.extend(tokens[..end].last_chunk().map(|&gram| (gram, end)));
        }
        self.indexed = tokens.len();
        let found = tokens.last_chunk::<GRAM>().and_then(|gram| self.ends.get(gram));
        let Some(&end) = found else { return vec![] };
        // A short match is often chance, so it earns only a short draft.
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(count + 1);
        let matched = pairs.take_while(|(then, now)| then == now).count();
        tokens[end..].iter().cycle().take(matched - 1).copied().collect()
    }
}
