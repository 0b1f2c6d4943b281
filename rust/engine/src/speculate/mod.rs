//! Speculative decoding: a [`Proposer`] guesses a sequence's next tokens, its *draft*, and the
//! model checks them all in one step.
//!
//! Each position is drawn as it would have been anyway, and a guess counts only if it equals that
//! draw. So no proposer can change the output, only the time that it takes.
//!
//! On a GPU the model's step is queued behind the proposer's last draws, and takes their tokens on
//! the device. The host learns them while that step runs, in time to make its masks and penalties.
//!
//! Nor need the GPU be idle while the host reads a check. Either the next step is queued behind it,
//! with a draft that goes on from the last ([`Proposer::drafts_ahead`]), or a [`HeadStart`] is.

mod block;
mod head_start;
mod model;
mod mtp;
mod ngram;
mod pace;
mod proposer;
mod unwritten;

use cuca_graph::{Pool, Result, Step, Token};

pub use self::block::Block;
use self::head_start::HeadStart;
use self::model::DraftModel;
pub use self::mtp::Mtp;
#[cfg(test)]
pub use self::ngram::Lookup;
use self::ngram::Ngram;
pub use self::pace::{Acceptance, Lap, Load, Outlook, Pace};
pub use self::proposer::Coming;
use self::proposer::{Proposer, guess};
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
    head_start: Option<HeadStart>,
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
        let (head_start, pace) = Default::default();
        Self { proposer, settings, drawing: false, head_start, pace, drafted: 0, accepted: 0 }
    }

    /// What each of `running` should draft now. It is empty if none may.
    fn outlooks(&mut self, running: &[Sequence]) -> Vec<Outlook> {
        let Settings { draft_tokens, adaptive_drafts, .. } = self.settings;
        // Beside a prompt, a step's time would not tell what its drafts cost.
        let timed = || {
            let context = running.iter().map(Sequence::len).sum();
            running.iter().all(Sequence::decodes)
                && self.pace.allows(Load { sequences: running.len(), context })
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
    pub fn drafts_ahead(&self, model: &Model) -> bool {
        self.proposer.drafts_ahead() && model.backend.accepts_guesses()
    }

    /// Whether this step's tokens have to be known before the next is scheduled.
    pub fn needs_tokens(&mut self, model: &Model, running: &[Sequence]) -> bool {
        let ahead = self.drafts_ahead(model);
        // Only its true length may restart a sequence with LongRoPE's long factors.
        let goes_on = |it: &Sequence| ahead && model.layout.is_long(it.len()) == it.state.long_rope;
        if running.iter().any(|sequence| !sequence.checking.is_empty() && !goes_on(sequence)) {
            return true;
        }
        // A draft that is made ahead is in vain, unless all the unknown tokens are as it expects.
        let (mut drafts, mut in_vain) = (0.0, 0.0);
        for (outlook, sequence) in self.outlooks(running).into_iter().zip(running) {
            if outlook.most > 0 {
                let foreseen = ahead && self.proposer.foresees(sequence);
                drafts += 1.0;
                in_vain +=
                    1.0 - f64::from(foreseen) * outlook.chance.powi(sequence.unknown() as i32);
            }
        }
        in_vain > drafts * self.pace.most_in_vain(self.settings.adaptive_drafts)
    }

    /// Call it when a step's draws are queued. It gives the proposer a [`HeadStart`], if all that are
    /// likely to draft next have drafts in that step.
    pub fn start_early(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        running: &mut [Sequence],
    ) -> Result<()> {
        let checks = running.iter().any(|sequence| !sequence.checking.is_empty());
        if !checks || !model.backend.queues_ahead() || self.proposer.backend().is_none() {
            return Ok(());
        }
        let likely = self.outlooks(running).into_iter().zip(running).filter(|(it, _)| it.most > 0);
        let mut checked: Vec<_> = likely.map(|(_, sequence)| sequence).collect();
        if let Some(head_start) = HeadStart::of(&checked)
            && self.proposer.start_early(model, memory, &mut checked)?
        {
            self.head_start = Some(head_start);
        }
        Ok(())
    }

    /// As [`Proposer::propose`], for those that gain by it and within the step's output rows.
    pub fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        running: &mut [Sequence],
    ) -> Result<bool> {
        let head_start = self.head_start.take();
        let (mut spare, mut wanted) = (model.limits.output_rows - running.len(), vec![]);
        for (outlook, sequence) in self.outlooks(running).into_iter().zip(&mut *running) {
            let length = outlook.most.min(model.layout.rope_room(sequence.len())).min(spare);
            spare -= length;
            wanted.extend((length > 0).then_some((sequence, length)));
        }
        if wanted.is_empty() {
            return Ok(false);
        }
        let head_start = head_start.filter(|head_start| head_start.serves(&wanted));
        let catches_up = self.proposer.propose(model, memory, wanted, head_start)?;
        self.drawing = running.iter().any(|sequence| sequence.coming.is_some());
        if self.drawing && !self.lend_to(model)? {
            self.receive(model, running, &mut [])?;
        }
        Ok(catches_up)
    }

    /// Whether `model` can take the guesses that are coming with no wait for them.
    fn lend_to(&mut self, model: &mut Model) -> Result<bool> {
        let lender = self.proposer.backend().filter(|_| model.backend.queues_ahead());
        let loan = lender.map_or(Ok(None), |backend| backend.lend(None))?;
        loan.map_or(Ok(false), |loan| model.backend.borrow(loan, model.vocabulary))
    }

    /// Waits for any guesses that are coming. It puts them in their drafts, and among the `tokens`
    /// of the step that checks them.
    pub fn receive(
        &mut self,
        model: &Model,
        running: &mut [Sequence],
        tokens: &mut [Token],
    ) -> Result<()> {
        let drawing = std::mem::take(&mut self.drawing);
        let Some(backend) = self.proposer.backend().filter(|_| drawing) else { return Ok(()) };
        let guesses: Vec<_> = backend.collect()?.iter().map(|it| guess(it, model)).collect();
        for sequence in running {
            let Some(Coming { place, draw }) = sequence.coming.take() else { continue };
            let places = sequence.draft.iter_mut().skip(place);
            places.zip(&guesses[draw..]).for_each(|(place, guess)| *place = *guess);
        }
        // No draw of the model's own is in flight when drafts are drawn.
        for token in tokens {
            if let Token::Sampled(draw) = *token {
                *token = Token::Id(guesses[draw as usize]);
            }
        }
        Ok(())
    }

    /// Shows the proposer a step that is queued, once the one before is committed. `ids` are those
    /// of its spans' sequences.
    pub fn observe(
        &mut self,
        model: &mut Model,
        mut step: Step,
        ids: &[u64],
        running: &[Sequence],
    ) -> Result<()> {
        if !self.proposer.observes() {
            return Ok(());
        }
        let (mut live, mut end) = (vec![], 0);
        for (span, id) in step.spans.iter().zip(ids) {
            let found = running.binary_search_by_key(id, |sequence| sequence.id).ok();
            end += span.len;
            // Only a span's last token can have been unknown.
            if let (Some(index), last @ Token::Sampled(_)) = (found, &mut step.tokens[end - 1]) {
                *last = Token::Id(running[index].tokens.ids()[span.position + span.len - 1]);
            }
            live.push(found.map(|_| *id));
        }
        self.proposer.observe(model, step, live)
    }

    pub fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.proposer.copy_page(pool, from, to)
    }

    /// As [`Proposer::forget`].
    pub fn forget(&mut self, sequence: &mut Sequence, cache: bool) {
        sequence.draft.clear();
        sequence.coming = None;
        self.head_start.iter_mut().for_each(|head_start| head_start.forget(sequence.id));
        self.proposer.forget(sequence, cache);
    }

    /// A step has checked a draft of `sequence`.
    pub fn record(&mut self, sequence: &mut Sequence, drafted: usize, accepted: usize) {
        sequence.acceptance.record(sequence.tokens.len(), drafted, accepted);
        self.proposer.settle(sequence);
        sequence.outlet.count_draft(drafted, accepted);
        self.drafted += drafted as u64;
        self.accepted += accepted as u64;
    }

    #[cfg(test)]
    pub fn is_clear(&mut self) -> bool {
        self.proposer.is_clear()
    }
}
