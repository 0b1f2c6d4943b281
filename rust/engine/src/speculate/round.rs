//! One round of drafting, and how it stays on a GPU.
//!
//! A round may be queued behind a step of the model that the host has not read. Its spans are then
//! laid out as if all the guesses in that step were right, and [follow](Span::follows) them. The
//! proposer borrows the model's draws, and its device works out from those where each span lies.
//!
//! The round's own guesses collect on that device, and the model borrows them in turn.

use cuca_graph::{Backend, Check, Result, Sampled, Span, Token};

use super::proposer::{Proposer, Wanted};
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

/// A draw's token as [`Backend::borrow`] has it. Vocabularies may differ in their padding.
pub fn guess(sampled: &Sampled, model: &Model) -> u32 {
    sampled.token.filter(|&token| (token as usize) < model.vocabulary).unwrap_or(0)
}

pub struct Round<'a> {
    pub model: &'a mut Model,
    pub memory: &'a mut Memory,
    /// Whether the model has a step in flight. Each sequence that drafts then has a draw in it.
    pub ahead: bool,
    /// The number that the model's first draw has for the proposer, once that has borrowed them.
    lent: u32,
    /// Whether the proposer could not reach them.
    pub apart: bool,
    /// Guesses that are queued, and not collected.
    pub drawn: usize,
}

impl<'a> Round<'a> {
    pub fn new(model: &'a mut Model, memory: &'a mut Memory, ahead: bool) -> Self {
        Self { model, memory, ahead, lent: 0, apart: false, drawn: 0 }
    }

    /// Hands the draws in flight, and these `outputs` of their step, to a `proposer` that takes ids
    /// below `vocabulary`. If that fails, the round cannot go on.
    pub fn lend(
        &mut self,
        proposer: &mut dyn Backend,
        outputs: &[usize],
        vocabulary: usize,
    ) -> Result<bool> {
        let loan = self.model.backend.lend(outputs)?;
        let first = loan.map_or(Ok(None), |loan| proposer.borrow(loan, vocabulary))?;
        (self.lent, self.apart) = (first.unwrap_or(0), first.is_none());
        Ok(!self.apart)
    }

    /// For a `proposer` that keeps its K/V under the model's page numbers: keeps those of `wanted`
    /// that get pages for their drafts.
    pub fn reserve(&mut self, proposer: &mut dyn Proposer, wanted: &mut Vec<Wanted>) -> Result<()> {
        wanted.retain_mut(|(sequence, count)| {
            let len = sequence.len() + *count;
            self.memory.reserve(&mut sequence.state, len, true).is_some()
        });
        for (pool, from, to) in self.memory.copies.drain(..) {
            proposer.read(self.model)?;
            self.model.backend.copy_page(pool, from, to)?;
            proposer.copy_page(pool, from, to)?;
        }
        Ok(())
    }

    /// The token that a draft of `sequence` goes on from.
    pub fn latest(&self, sequence: &Sequence) -> Token {
        match sequence.pending {
            Some(first) => Token::Sampled(self.lent + first + sequence.checking.len() as u32),
            None => Token::Id(sequence.tokens.ids()[sequence.tokens.len() - 1]),
        }
    }

    /// A span of `sequence` that has so many `rows` before that token's.
    pub fn follow(&self, sequence: &Sequence, span: Span, rows: usize) -> Span {
        let check = Check { draw: self.lent + sequence.pending.unwrap_or(0), rows };
        Span { follows: sequence.checking.clone(), check, ..span }
    }

    /// Adds a guess to a draft for each output row of the `proposer`'s latest step, in which each of
    /// `drafting` has so many `rows`. Gives the number of the first draw.
    pub fn draw(
        &mut self,
        proposer: &mut dyn Backend,
        drafting: &mut [Wanted],
        rows: impl Fn(&Wanted) -> usize,
    ) -> Result<u32> {
        let (mut guesses, mut owners) = (vec![], vec![]);
        for (owner, wanted) in drafting.iter().enumerate() {
            guesses.extend((0..rows(wanted)).map(|later| wanted.0.guess(later)));
            owners.resize(guesses.len(), owner);
        }
        let first = self.drawn;
        if proposer.accepts_guesses() {
            proposer.guess(&guesses, first)?;
            self.drawn += guesses.len();
            (first..).zip(owners).for_each(|(draw, owner)| drafting[owner].0.expect_guess(draw));
        } else {
            proposer.sample(&Vec::from_iter(guesses.into_iter().map(|guess| guess.draw)))?;
            for (sampled, owner) in proposer.collect()?.iter().zip(owners) {
                drafting[owner].0.draft.push(guess(sampled, self.model));
            }
        }
        Ok(first as u32)
    }
}
