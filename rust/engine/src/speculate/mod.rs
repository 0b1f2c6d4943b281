//! Speculative decoding: a [`Proposer`] guesses a sequence's next tokens, its *draft*, and the
//! model checks them all in one step.
//!
//! Each position is drawn as it would have been anyway, and a guess counts only if it equals that
//! draw. So no proposer can change the output, only the time that it takes.

mod block;
mod model;
mod mtp;
mod ngram;
mod pace;

use cuca_graph::{Pool, Result, Step};

pub use self::block::Block;
use self::model::DraftModel;
pub use self::mtp::Mtp;
#[cfg(test)]
pub use self::ngram::Lookup;
use self::ngram::Ngram;
pub use self::pace::Pace;
use self::pace::StepClock;
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

/// Where drafts come from.
#[derive(Default)]
pub enum Drafter {
    /// The sequence's own earlier text.
    #[default]
    Ngram,
    /// A smaller model with the same vocabulary.
    Model(Model),
    Mtp(Mtp),
    Block(Block),
}

/// A sequence that may draft, and the most tokens that it may.
type Wanted<'a> = (&'a mut Sequence, usize);

/// It keeps what it knows of a sequence under that sequence's id, until told to forget it.
trait Proposer {
    /// Fills the drafts. `model` and `memory` are the main model's. Returns whether it also had a
    /// prompt to read, so that the step's time says nothing about its drafts.
    fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        wanted: Vec<Wanted>,
    ) -> Result<bool>;

    /// Whether it is likely to have a guess for `sequence` after that one's next token.
    fn expects_a_draft(&mut self, _sequence: &Sequence) -> bool {
        true
    }

    /// Whether it needs each step's tokens before the next, with or without drafts.
    fn observes(&self) -> bool {
        false
    }

    /// Takes in the step that `model` has just run. `ids` are those of its spans' sequences, of
    /// which some may have ended.
    fn observe(&mut self, _model: &mut Model, _step: Step, _ids: &[Option<u64>]) -> Result<()> {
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

/// A proposer, and the judgement of when it is worth asking.
pub struct Speculation {
    proposer: Box<dyn Proposer>,
    /// The longest draft; 0 is no speculation.
    draft_tokens: usize,
    clock: StepClock,
    /// What each drafted token of the latest step cost, in tokens that plain steps would have given.
    cost: f64,
    pub drafted: u64,
    pub accepted: u64,
}

impl Speculation {
    pub fn new(drafter: Drafter, draft_tokens: usize) -> Self {
        let proposer: Box<dyn Proposer> = match drafter {
            Drafter::Ngram => Box::<Ngram>::default(),
            Drafter::Model(model) => Box::new(DraftModel::new(model)),
            Drafter::Mtp(mtp) => Box::new(mtp),
            Drafter::Block(block) => Box::new(block),
        };
        let clock = StepClock::default();
        Self { proposer, draft_tokens, clock, cost: 0.0, drafted: 0, accepted: 0 }
    }

    /// How many tokens `sequence` may draft now, as one of so many that run.
    fn room(&self, sequence: &Sequence, running: usize) -> usize {
        let ready = sequence.state.len >= sequence.prompt_len
            && sequence.backlog() <= 2 * self.draft_tokens
            && sequence.pace.is_ready(sequence.len())
            && self.clock.knows(running);
        let room = sequence.max_len.saturating_sub(sequence.len() + 1);
        if ready { room.min(self.draft_tokens) } else { 0 }
    }

    /// Whether this step's tokens have to be known before the next is scheduled.
    pub fn needs_tokens(&mut self, running: &[Sequence]) -> bool {
        let drafts = |sequence: &Sequence| {
            !sequence.draft.is_empty()
                || self.room(sequence, running.len()) > 0 && self.proposer.expects_a_draft(sequence)
        };
        running.iter().any(drafts) || self.proposer.observes()
    }

    /// As [`Proposer::propose`], for those that gain by it and within the step's output rows.
    pub fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        running: &mut [Sequence],
    ) -> Result<bool> {
        let (count, mut wanted) = (running.len(), vec![]);
        let mut spare = model.limits.output_rows - count;
        for sequence in running {
            let room =
                self.room(sequence, count).min(model.layout.rope_room(sequence.len())).min(spare);
            if room > 0 && self.proposer.expects_a_draft(sequence) {
                spare -= room;
                wanted.push((sequence, room));
            }
        }
        if wanted.is_empty() { Ok(false) } else { self.proposer.propose(model, memory, wanted) }
    }

    /// Shows the proposer a step that has run. `ids` are those of its spans' sequences.
    pub fn observe(
        &mut self,
        model: &mut Model,
        step: Step,
        ids: &[u64],
        running: &[Sequence],
    ) -> Result<()> {
        if !self.proposer.observes() {
            return Ok(());
        }
        let runs = |id: &u64| running.binary_search_by_key(id, |sequence| sequence.id).is_ok();
        let ids: Vec<_> = ids.iter().map(|&id| Some(id).filter(runs)).collect();
        self.proposer.observe(model, step, &ids)
    }

    pub fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.proposer.copy_page(pool, from, to)
    }

    /// As [`Proposer::forget`].
    pub fn forget(&mut self, sequence: &mut Sequence, cache: bool) {
        sequence.draft.clear();
        self.proposer.forget(sequence, cache);
    }

    /// A step of so many sequences and drafted tokens has ended. A `mixed` one held more than those.
    pub fn time_step(&mut self, sequences: usize, drafted: usize, mixed: bool) {
        let lap = self.clock.lap().filter(|_| !mixed);
        if let (0, Some(lap)) = (drafted, lap) {
            self.clock.record_plain(sequences, lap);
        }
        self.cost = self.clock.cost(sequences, drafted.max(1), lap);
    }

    /// In the step that was last timed, `sequence` had so many tokens drafted and accepted.
    pub fn record(&mut self, sequence: &mut Sequence, drafted: usize, accepted: usize) {
        sequence.pace.record(sequence.tokens.len(), accepted, self.cost * drafted as f64);
        sequence.outlet.count_draft(drafted, accepted);
        self.drafted += drafted as u64;
        self.accepted += accepted as u64;
    }

    #[cfg(test)]
    pub fn is_clear(&mut self) -> bool {
        self.proposer.is_clear()
    }
}
