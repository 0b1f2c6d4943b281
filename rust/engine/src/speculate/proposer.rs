//! What the kinds of proposer have in common.

use cuca_graph::{Backend, Pool, Result, Step};

use super::Outlook;
use super::observed::Observed;
use super::round::Round;
use crate::Model;
use crate::scheduler::Sequence;

/// What a trained drafter's guess is taken to be worth, until some have been checked.
pub const TRAINED_CHANCE: f64 = 0.7;

/// A sequence that may draft, and the most tokens that it may.
pub type Wanted<'a> = (&'a mut Sequence, usize);

/// It keeps what it knows of a sequence under that sequence's id, until told to forget it.
pub trait Proposer {
    /// Fills the drafts, with [`Round::draw`] if it has weights. True if it first had to read more of
    /// the sequences than one step adds.
    fn propose(&mut self, round: &mut Round, wanted: Vec<Wanted>) -> Result<bool>;

    /// A draft of `sequence` has been checked, and so many of its guesses were taken `back`.
    fn settle(&mut self, _sequence: &Sequence, _back: usize) {}

    /// What it draws with.
    fn backend(&mut self) -> Option<&mut dyn Backend> {
        None
    }

    /// How many of at `most` so many guesses it has for `sequence`, and how good it takes them to be
    /// before any are checked. The sequence's latest tokens may be unknown yet.
    fn outlook(&mut self, _sequence: &Sequence, most: usize) -> Outlook {
        Outlook { chance: TRAINED_CHANCE, most }
    }

    /// Whether it can be asked for drafts while a step of `model` is in flight.
    fn drafts_ahead(&mut self, _model: &Model) -> bool {
        self.backend().is_none_or(|backend| backend.accepts_guesses())
    }

    /// If so: the chance that such a draft for `sequence` goes on from its true tokens, where each
    /// guess has `chance`. With none, it is not asked.
    fn foresight(&mut self, sequence: &Sequence, _chance: f64) -> f64 {
        let seen = self.observed().is_none_or(|observed| observed.has(sequence.id));
        f64::from(seen && sequence.pending.is_some())
    }

    /// Whether it has to see every step, with or without drafts.
    fn observes(&self) -> bool {
        false
    }

    /// Takes in the step that `model` has just queued. `ids` are those of its spans' sequences, of
    /// which some may have ended.
    fn observe(&mut self, _model: &Model, _step: Step, _ids: Vec<Option<u64>>) -> Result<()> {
        Ok(())
    }

    /// That step, until it has all its rows.
    fn observed(&mut self) -> Option<&mut Observed> {
        None
    }

    /// As [`Observed::read`].
    fn read(&mut self, model: &mut Model) -> Result<()> {
        self.observed().map_or(Ok(()), |observed| observed.read(model))
    }

    /// The main model has copied one of its pages.
    fn copy_page(&mut self, _pool: Pool, _from: u32, _to: u32) -> Result<()> {
        Ok(())
    }

    /// `sequence` has stopped running. With `cache`, later ones may use what was computed for it.
    fn forget(&mut self, _sequence: &Sequence, _cache: bool) {}

    /// Whether it holds nothing but what its cache can give up.
    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        true
    }
}
