//! A step's first part: which tokens of which sequences it computes, and in which pages.

use cuca_graph::{Error, Result, Span};

use super::{Batch, Part, Scheduler, Sequence};
use crate::kv::Growth;

/// How far sequences that read or score may fill a step's output rows, unless all of them score.
/// More would delay the streams beside them, and take large copies of the logits.
const SHARED_ROWS: usize = 192;

impl Scheduler {
    pub(super) fn schedule(&mut self) -> Result<Batch> {
        self.pause_lagging();
        let before = self.running.len();
        self.admit()?;
        self.restart_outgrown();
        if self.running.len() != before || !self.finished.is_empty() {
            self.publish();
        }
        let mut batch = Batch::new();
        let (model, ahead) = (&mut self.model, !self.in_flight.is_empty());
        batch.lap.catches_up =
            self.speculation.propose(model, &mut self.memory, &mut self.running, ahead)?;
        self.fill(&mut batch);
        if let Some(Batch { lap, .. }) = self.in_flight.back_mut().filter(|it| it.lap.plain)
            && (batch.lap.drafted > 0 || batch.lap.catches_up)
        {
            // The host may read that step late, for having queued these drafts.
            (lap.plain, lap.catches_up) = (false, true);
        }
        batch.tokens = batch.step.tokens.len();
        // A GPU that has waited for the step before may have done so for the sake of drafts.
        let runs_ahead = self.model.backend.queues_ahead() && self.model.stages.is_none();
        let waited = runs_ahead && self.in_flight.is_empty();
        batch.lap.plain = !waited && !batch.lap.catches_up && batch.tokens == batch.parts.len();
        Ok(batch)
    }

    /// Oldest first, each takes what it can use, leaving a token and a row for each of the rest.
    /// Only rows that cannot be split take more, and then some of the rest sit the step out.
    fn fill(&mut self, batch: &mut Batch) {
        let (limits, budget) = (self.model.limits, self.budget());
        let (mut index, mut row, mut places) = (0, 0, self.group_size());
        let decoding = self.running.iter().filter(|it| it.decodes() && !it.is_full()).count();
        let without_prompts = budget == decoding;
        let shared = !self.running.iter().all(Sequence::scores);
        let mut deferrable = self.model.defers().then(|| limits.deferred_rows());
        while index < self.running.len() {
            let later = self.running.len() - index - 1;
            let taken = batch.step.tokens.len();
            // An encoder's text past the budget waits for a step in which it is the first.
            let most =
                if self.model.layout.whole_sequences && taken > 0 { budget } else { limits.tokens };
            let left = (most.saturating_sub(taken), limits.output_rows - row);
            let tokens = budget.saturating_sub(taken + later).max(1);
            let tokens = tokens - self.owed_to_shorter(index).min(tokens / 2);
            let sequence = &mut self.running[index];
            let decodes = sequence.generates() && sequence.backlog() == 1;
            // A pipeline's first stage cannot know what its last is drawing.
            let awaits_draw = sequence.pending.is_some()
                && (self.model.stages.is_some() || sequence.outlet.reader_lags());
            let put_off = without_prompts && !sequence.decodes();
            let rests = sequence.is_full() || awaits_draw || put_off || (decodes && places == 0);
            let mut rows = left.1.saturating_sub(later);
            if shared && !sequence.generates() {
                rows = rows.min(SHARED_ROWS.saturating_sub(row));
            }
            if let Some(room) = deferrable.filter(|_| sequence.generates()) {
                rows = rows.min(if decodes { room } else { 1 });
            }
            let growth = (!rests).then(|| sequence.growth(tokens, rows.max(1)));
            let Some(growth) = growth.filter(|it| it.len <= left.0 && it.output_rows <= left.1)
            else {
                sequence.draft.clear();
                index += 1;
                continue;
            };
            if let Some(span) = self.grow(index, growth) {
                let sequence = &self.running[index];
                batch.mixed |= !sequence.decodes() || span.output_rows == 0;
                batch.lap.count(sequence);
                if let Some(mask) = self.model.masks.get(sequence.adapter) {
                    (0..span.len).for_each(|_| batch.masks.extend(mask));
                }
                batch.parts.push(Part { id: sequence.id, row, rows: span.output_rows });
                row += span.output_rows;
                places -= usize::from(decodes);
                deferrable = deferrable.map(|room| room - usize::from(span.deferred) * span.len);
                sequence.join(&mut batch.step, span);
                index += 1;
            } else if growth.tentative {
                self.running[index].draft.clear();
            } else if later > 0 && self.running[index + later].pending.is_none() {
                self.preempt(index + later);
            } else {
                // One whose guesses are being checked may turn out to need less.
                if self.running.len() == 1 && self.running[0].checking.is_empty() {
                    self.finish(0, Err(Error::Internal("the pools cannot hold a request".into())));
                }
                // The rest sit this step out. Soon they have no draw in flight.
                self.running.iter_mut().skip(index).for_each(|sequence| sequence.draft.clear());
                break;
            }
        }
    }

    /// The tokens to share out: those of a whole step, or as many as a slow device has time for.
    fn budget(&mut self) -> usize {
        let most = self.model.limits.tokens;
        let prompts = self.running.iter().filter(|sequence| sequence.backlog() > 1);
        let depth = prompts.map(|sequence| sequence.len().min(sequence.state.len + most)).max();
        let timely = depth.and_then(|depth| self.model.backend.step_tokens(depth));
        let on_a_gpu = timely.is_some();
        let timely = timely.into_iter().chain(self.chunk_tokens()).min();
        let budget = timely.map_or(most, |tokens| tokens.max(2 * self.running.len()).min(most));
        on_a_gpu.then(|| self.beside_decoding(budget)).flatten().unwrap_or(budget)
    }

    /// On a GPU, where prompts share the step with sequences that decode: at `most` what leaves
    /// streams a short wait. A prompt that is alone is always cut in the same places.
    fn beside_decoding(&mut self, most: usize) -> Option<usize> {
        let going = || self.running.iter().filter(|sequence| !sequence.is_full());
        let decoding = || going().filter(|sequence| sequence.decodes());
        if going().all(Sequence::decodes) || decoding().next().is_none() {
            return None;
        }
        let streams = decoding().any(|sequence| sequence.outlet.streams());
        let timely = if streams { self.flow.tokens().max(2 * self.running.len()) } else { most };
        let wanted: usize = going().map(|sequence| sequence.backlog() + sequence.draft.len()).sum();
        let tiled = self.flow.whole_tiles(wanted, decoding().count());
        Some(most.min(timely).min(if tiled < wanted { tiled } else { most }))
    }

    /// The further tokens that younger sequences want, of those with far less to read.
    fn owed_to_shorter(&self, index: usize) -> usize {
        let half = self.running[index].backlog() / 2;
        let younger = if half > 1 { &self.running[index + 1..] } else { &[] };
        let wants = younger.iter().map(|other| other.backlog() + other.draft.len());
        wants.filter(|&want| want <= half).map(|want| want.saturating_sub(1)).sum()
    }

    /// Takes free memory, then pages behind windows, then cached prefixes.
    fn grow(&mut self, index: usize, growth: Growth) -> Option<Span> {
        // A deferred span needs no slot to go back to.
        let deferred = growth.tentative && self.model.defers();
        let growth = Growth { tentative: growth.tentative && !deferred, ..growth };
        let span = self.memory.grow(&mut self.running[index].state, growth, false).or_else(|| {
            for Sequence { state, checking, .. } in &mut self.running {
                self.memory.shed(state, checking.len());
            }
            self.memory.grow(&mut self.running[index].state, growth, true)
        });
        span.map(|span| Span { deferred, ..span })
    }
}
