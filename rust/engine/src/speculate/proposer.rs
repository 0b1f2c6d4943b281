//! What the kinds of proposer have in common.

use cuca_graph::{Backend, Pool, Result, Sampled, Step};

use super::Outlook;
use super::head_start::HeadStart;
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

/// What a trained drafter's guess is taken to be worth, until some have been checked.
pub const TRAINED_CHANCE: f64 = 0.7;

/// A sequence that may draft, and the most tokens that it may.
pub type Wanted<'a> = (&'a mut Sequence, usize);

/// From this place on, a draft's guesses are the proposer's latest draws from this one on.
#[derive(Clone, Copy)]
pub struct Coming {
    pub place: usize,
    pub draw: usize,
}

impl Coming {
    /// The draw for a place in the draft, unless that guess is known.
    pub fn draw(self, place: usize) -> Option<u32> {
        Some((self.draw + place.checked_sub(self.place)?) as u32)
    }
}

/// A draw's token as [`Backend::borrow`] has it. Vocabularies may differ in their padding.
pub fn guess(sampled: &Sampled, model: &Model) -> u32 {
    sampled.token.filter(|&token| (token as usize) < model.vocabulary).unwrap_or(0)
}

/// It keeps what it knows of a sequence under that sequence's id, until told to forget it.
pub trait Proposer {
    /// Fills the drafts. `model` and `memory` are the main model's. A `head_start` has a row for each
    /// of `wanted`. True if it first had to read more of them than one step adds.
    ///
    /// One that draws leaves its last draws uncollected, for [`Sequence::expect_guesses`].
    fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        wanted: Vec<Wanted>,
        head_start: Option<HeadStart>,
    ) -> Result<bool>;

    /// Queues a [`HeadStart`] for sequences whose drafts `model` is checking, if it can.
    fn start_early(
        &mut self,
        _model: &mut Model,
        _memory: &mut Memory,
        _checked: &mut [&mut Sequence],
    ) -> Result<bool> {
        Ok(false)
    }

    /// A draft of `sequence` has been checked, and its tokens are known.
    fn settle(&mut self, _sequence: &Sequence) {}

    /// What it draws with.
    fn backend(&mut self) -> Option<&mut dyn Backend> {
        None
    }

    /// How many of at `most` so many guesses it has for `sequence`, and how good it takes them to be
    /// before any are checked. The sequence's latest tokens may be unknown yet.
    fn outlook(&mut self, _sequence: &Sequence, most: usize) -> Outlook {
        Outlook { chance: TRAINED_CHANCE, most }
    }

    /// Whether it can be asked for drafts while a step is in flight.
    fn drafts_ahead(&self) -> bool {
        false
    }

    /// If so: whether the guesses that are being checked for `sequence` are still what it expects.
    fn foresees(&mut self, _sequence: &Sequence) -> bool {
        false
    }

    /// Whether it has to see every step, with or without drafts.
    fn observes(&self) -> bool {
        false
    }

    /// Takes in the step that `model` has just queued. `ids` are those of its spans' sequences, of
    /// which some may have ended.
    fn observe(&mut self, _model: &mut Model, _step: Step, _ids: Vec<Option<u64>>) -> Result<()> {
        Ok(())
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
