//! Speculative decoding: a [`Proposer`] guesses a sequence's next tokens, its *draft*, and the
//! model checks them all in one step.
//!
//! Each position is drawn as it would have been anyway, and a guess counts only if it equals that
//! draw. So no proposer can change the output, only the time that it takes.
//!
//! A GPU need not wait for the host at any point of that: the next [`Round`] of drafts and their
//! check are queued behind a check that the host has not read. The host learns the new guesses while
//! the model runs on them, in time to make its masks and penalties.

mod block;
mod model;
mod mtp;
mod ngram;
mod observed;
mod pace;
mod proposer;
mod round;
mod unwritten;

use cuca_graph::{Pool, Result, Step};

pub use self::block::Block;
use self::model::DraftModel;
pub use self::mtp::Mtp;
#[cfg(test)]
pub use self::ngram::Lookup;
use self::ngram::Ngram;
pub use self::pace::{Acceptance, Lap, Load, Outlook, Pace};
use self::proposer::Proposer;
use self::round::{Round, guess};
use crate::kv::Memory;
use crate::scheduler::Sequence;
use crate::{Model, Settings};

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

impl Lap {
    /// `sequence` has joined the step, with its draft.
    pub fn count(&mut self, sequence: &Sequence) {
        self.load.sequences += 1;
        self.load.context += sequence.len();
        self.drafted += sequence.draft.len();
        self.longest = self.longest.max(sequence.draft.len());
    }
}

/// A proposer, and the judgement of when it is worth asking.
pub struct Speculation {
    proposer: Box<dyn Proposer>,
    settings: Settings,
    /// Whether the proposer has draws to collect.
    drawing: bool,
    /// The number that the first of those has for the model.
    lent: u32,
    /// Whether the proposer has turned out to be on another device than the model.
    apart: bool,
    pub pace: Pace,
    pub drafted: u64,
    pub accepted: u64,
}

impl Speculation {
    pub fn new(drafter: Drafter, settings: Settings) -> Self {
        let proposer: Box<dyn Proposer> = match drafter {
            Drafter::Ngram => Box::<Ngram>::default(),
            Drafter::Model(model) => Box::new(DraftModel::new(model)),
            Drafter::Mtp(mtp) => Box::new(mtp),
            Drafter::Block(block) => Box::new(block),
        };
        let ((drawing, lent, apart), pace) = (Default::default(), Pace::new(proposer.observes()));
        Self { proposer, settings, drawing, lent, apart, pace, drafted: 0, accepted: 0 }
    }

    /// What each of `running` should draft now. It is empty if none may.
    fn outlooks(&mut self, running: &[Sequence]) -> Vec<Outlook> {
        let Settings { draft_tokens, adaptive_drafts, .. } = self.settings;
        // Beside a prompt, a step's time would not tell what its drafts cost.
        let timed = || {
            let context = running.iter().map(Sequence::len).sum();
            let checks = running.iter().map(|sequence| sequence.checking.len());
            running.iter().all(Sequence::decodes)
                && self.pace.allows(Load { sequences: running.len(), context })
                && self.pace.covers(running.len(), checks.clone().sum(), checks.fold(0, usize::max))
        };
        if draft_tokens == 0 || (adaptive_drafts && !timed()) {
            return vec![];
        }
        let outlook = |sequence: &Sequence| {
            let room = sequence.max_len.saturating_sub(sequence.len() + 1).min(draft_tokens);
            if room == 0 || !sequence.decodes() || sequence.backlog() > 2 * draft_tokens {
                return Outlook::default();
            }
            let own = self.proposer.outlook(sequence, room);
            Outlook { chance: sequence.acceptance.chance(sequence.tokens.len(), own.chance), ..own }
        };
        let mut outlooks: Vec<_> = running.iter().map(outlook).collect();
        if adaptive_drafts {
            self.pace.choose(&mut outlooks);
        }
        outlooks
    }

    /// Whether drafts can be made, and checked, behind a step whose tokens are unknown.
    pub fn drafts_ahead(&mut self, model: &Model) -> bool {
        !self.apart && model.backend.accepts_guesses() && self.proposer.drafts_ahead(model)
    }

    /// Whether this step's tokens have to be known before the next is scheduled.
    pub fn needs_tokens(&mut self, model: &Model, running: &[Sequence]) -> bool {
        let ahead = self.drafts_ahead(model);
        // Only its true length may restart a sequence with LongRoPE's long factors.
        let goes_on = |it: &Sequence| ahead && model.layout.is_long(it.len()) == it.state.long_rope;
        if running.iter().any(|sequence| !sequence.checking.is_empty() && !goes_on(sequence)) {
            return true;
        }
        // Near its end, a reply has room for more guesses if some of the last were wrong.
        let most = self.settings.draft_tokens;
        let ends = |it: &Sequence| !it.checking.is_empty() && it.len() + most >= it.max_len;
        if !running.is_empty() && running.iter().all(ends) {
            return true;
        }
        let (mut drafts, mut in_vain) = (0.0, 0.0);
        for (outlook, sequence) in self.outlooks(running).into_iter().zip(running) {
            if outlook.most > 0 {
                drafts += 1.0;
                in_vain +=
                    1.0 - f64::from(ahead) * self.proposer.foresight(sequence, outlook.chance);
            }
        }
        in_vain > drafts * self.pace.most_in_vain(self.settings.adaptive_drafts)
    }

    /// As [`Proposer::propose`], for those that gain by it and within the step's output rows. Call it
    /// before each step. If it is `ahead`, the one before is in flight.
    pub fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        running: &mut [Sequence],
        ahead: bool,
    ) -> Result<bool> {
        if !ahead {
            self.proposer.read(model)?;
        }
        let asks = !ahead || self.drafts_ahead(model);
        let catches_up = asks && self.draft(model, memory, running, ahead)?;
        self.proposer.read(model).map(|()| catches_up)
    }

    fn draft(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        running: &mut [Sequence],
        ahead: bool,
    ) -> Result<bool> {
        let (mut spare, mut wanted) = (model.limits.output_rows - running.len(), vec![]);
        for (outlook, sequence) in self.outlooks(running).into_iter().zip(&mut *running) {
            let length = outlook.most.min(model.layout.rope_room(sequence.len())).min(spare);
            if length > 0 && (!ahead || self.proposer.foresight(sequence, outlook.chance) > 0.0) {
                spare -= length;
                wanted.push((sequence, length));
            }
        }
        if wanted.is_empty() {
            return Ok(false);
        }
        let mut round = Round::new(model, memory, ahead);
        let catches_up = self.proposer.propose(&mut round, wanted)?;
        (self.drawing, self.apart) = (round.drawn > 0, self.apart || round.apart);
        if self.drawing && !self.lend_to(model, running)? {
            self.receive(model, running)?;
        }
        Ok(catches_up)
    }

    /// Whether `model` can take the guesses that are coming with no wait for them.
    fn lend_to(&mut self, model: &mut Model, running: &mut [Sequence]) -> Result<bool> {
        let lender = self.proposer.backend().filter(|_| model.backend.queues_ahead());
        let loan = lender.map_or(Ok(None), |backend| backend.lend(&[]))?;
        let first = loan.map_or(Ok(None), |loan| model.backend.borrow(loan, model.vocabulary))?;
        self.lent = first.unwrap_or(0);
        running.iter_mut().flat_map(|it| &mut it.coming).for_each(|draw| *draw += self.lent);
        Ok(first.is_some())
    }

    /// Waits for any guesses that are coming, and puts them in their drafts. Gives them all.
    pub fn receive(&mut self, model: &Model, running: &mut [Sequence]) -> Result<Vec<u32>> {
        let drawing = std::mem::take(&mut self.drawing);
        let Some(backend) = self.proposer.backend().filter(|_| drawing) else { return Ok(vec![]) };
        let guesses: Vec<_> = backend.collect()?.iter().map(|it| guess(it, model)).collect();
        for Sequence { draft, coming, .. } in running {
            let places = draft.iter_mut().zip(std::mem::take(coming));
            places.for_each(|(place, draw)| *place = guesses[(draw - self.lent) as usize]);
        }
        Ok(guesses)
    }

    /// Shows the proposer a step that is queued, now that the tokens which were `drawn` before it and
    /// its `guesses` are known. `ids` are those of its spans' sequences that still run.
    pub fn observe(
        &mut self,
        model: &Model,
        mut step: Step,
        ids: Vec<Option<u64>>,
        drawn: &[Option<u32>],
        guesses: &[u32],
    ) -> Result<()> {
        if !self.proposer.observes() {
            return Ok(());
        }
        let lent = |draw: u32| guesses.get(draw.checked_sub(self.lent)? as usize).copied();
        step.resolve(|draw| drawn.get(draw as usize).map_or_else(|| lent(draw), |own| *own));
        self.proposer.observe(model, step, ids)
    }

    pub fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.proposer.copy_page(pool, from, to)
    }

    /// As [`Proposer::forget`].
    pub fn forget(&mut self, sequence: &mut Sequence, cache: bool) {
        sequence.draft.clear();
        sequence.coming.clear();
        self.proposer.observed().into_iter().for_each(|observed| observed.forget(sequence.id));
        self.proposer.forget(sequence, cache);
    }

    /// A step has checked a draft of `sequence`.
    pub fn record(&mut self, sequence: &mut Sequence, drafted: usize, accepted: usize) {
        sequence.acceptance.record(sequence.tokens.len(), drafted, accepted);
        self.proposer.settle(sequence, drafted - accepted);
        sequence.outlet.count_draft(drafted, accepted);
        self.drafted += drafted as u64;
        self.accepted += accepted as u64;
    }

    #[cfg(test)]
    pub fn is_clear(&mut self) -> bool {
        self.proposer.is_clear()
    }
}
