//! A smaller model as the proposer. It has pools and a prefix cache of its own, under the same
//! scopes as the model's, and only ever keeps confirmed tokens.

use std::collections::HashMap;

use cuca_graph::{Backend, Result, Span, Step, Token};

use super::head_start::{HeadStart, Latest};
use super::proposer::{Proposer, Wanted, guess};
use crate::Model;
use crate::kv::{Growth, Memory, State};
use crate::scheduler::Sequence;

pub struct DraftModel {
    model: Model,
    memory: Memory,
    states: HashMap<u64, State>,
    /// Its longest draft so far. One step adds at most a token more than that to a sequence.
    longest: usize,
}

impl DraftModel {
    pub fn new(model: Model) -> Self {
        let memory = Memory::new(model.layout, &model.limits);
        Self { model, memory, states: HashMap::new(), longest: 0 }
    }

    /// Runs a step that has a span for each sequence of these `ids`.
    fn forward(
        &mut self,
        step: &Step,
        ids: impl Iterator<Item = u64>,
        tentative: bool,
    ) -> Result<()> {
        for (pool, from, to) in self.memory.copies.drain(..) {
            self.model.backend.copy_page(pool, from, to)?;
        }
        for (id, span) in ids.zip(&step.spans) {
            self.memory.advance(self.states.entry(id).or_default(), span, tentative);
        }
        if step.spans.is_empty() { Ok(()) } else { self.model.backend.forward(step, &[]) }
    }

    fn decode(
        &mut self,
        mut drafting: Vec<Wanted>,
        mut latest: Latest,
        main: &Model,
    ) -> Result<()> {
        let mut round = 0;
        while !drafting.is_empty() {
            self.model.backend.sample(&latest.draws(&drafting, round))?;
            let growth = Growth { len: 1, output_rows: 1, tentative: round == 0 };
            round += 1;
            let (mut step, mut goes_on) = (Step::default(), vec![]);
            for ((sequence, count), &row) in drafting.iter().zip(&latest.rows) {
                let state = self.states.entry(sequence.id).or_default();
                // Its last guess is never fed back.
                let fed = round < *count && round <= self.model.layout.rope_room(sequence.len());
                let span = fed.then(|| self.memory.grow(state, growth, true)).flatten();
                goes_on.push(span.is_some());
                step.tokens.extend(span.is_some().then_some(Token::Sampled(row as u32)));
                let own = span.map(|span| Span { before: sequence.before(span.position), ..span });
                step.spans.extend(own);
            }
            if step.spans.is_empty() {
                for ((sequence, _), row) in drafting.drain(..).zip(latest.rows) {
                    sequence.expect_guesses(row, 1);
                    self.settle(sequence);
                }
                break;
            }
            let going = drafting.iter().zip(&goes_on).filter(|(_, goes_on)| **goes_on);
            self.forward(&step, going.map(|((sequence, _), _)| sequence.id), growth.tentative)?;
            let sampled = self.model.backend.collect()?;
            let mut results = latest.rows.into_iter().zip(goes_on);
            drafting.retain_mut(|(sequence, _)| {
                let (row, goes_on) = results.next().unwrap_or_default();
                sequence.draft.push(guess(&sampled[row], main));
                if !goes_on {
                    self.settle(sequence);
                }
                goes_on
            });
            latest = Latest::in_order(drafting.len());
        }
        Ok(())
    }
}

impl Proposer for DraftModel {
    /// A sequence that it is far behind is brought a chunk nearer instead.
    fn propose(
        &mut self,
        main: &mut Model,
        _: &mut Memory,
        mut wanted: Vec<Wanted>,
        head_start: Option<HeadStart>,
    ) -> Result<bool> {
        let Model { limits, layout, vocabulary, .. } = self.model;
        wanted.retain(|(sequence, count)| sequence.tokens.len() + count <= limits.context);
        wanted.truncate(limits.sequences.min(limits.output_rows));
        if let Some(head_start) = head_start {
            let latest = head_start.latest(&wanted);
            return self.decode(wanted, latest, main).map(|()| false);
        }
        let (mut step, mut drafting, mut behind) = (Step::default(), vec![], false);
        for (sequence, count) in wanted {
            let (tokens, state) = (&sequence.tokens, self.states.entry(sequence.id).or_default());
            let long_rope = layout.is_long(tokens.len());
            if state.len == 0 || state.long_rope != long_rope {
                self.memory.release(std::mem::take(state));
                *state = self.memory.find(tokens, tokens.len() - 1, long_rope).0;
            }
            if !layout.recurrent {
                // A head start that is not used has taken the token that it needs the logits of.
                self.memory.settle(state, tokens.len() - 1);
            }
            self.memory.shed(state, 0);
            let end = tokens.len().min(state.len + limits.tokens - step.tokens.len());
            let output_rows = usize::from(end == tokens.len());
            let growth = Growth { len: end - state.len, output_rows, tentative: false };
            let span = (growth.len > 0).then(|| self.memory.grow(state, growth, true));
            let Some(span) = span.flatten() else { continue };
            behind |= output_rows == 0 || span.len > self.longest + 1;
            // Vocabularies may differ in their padding.
            let known = |&id: &u32| if (id as usize) < vocabulary { id } else { 0 };
            step.tokens.extend(tokens.ids()[state.len..end].iter().map(known).map(Token::Id));
            step.spans.push(Span { before: sequence.before(span.position), ..span });
            drafting.push((sequence, count * output_rows));
        }
        self.longest = drafting.iter().map(|(_, count)| *count).fold(self.longest, usize::max);
        self.forward(&step, drafting.iter().map(|(sequence, _)| sequence.id), false)?;
        drafting.retain(|(_, count)| *count > 0);
        if drafting.is_empty() {
            self.model.backend.wait()?;
        }
        let latest = Latest::in_order(drafting.len());
        self.decode(drafting, latest, main).map(|()| behind)
    }

    /// Recurrent state could not go back to the first wrong guess.
    fn start_early(
        &mut self,
        main: &mut Model,
        _: &mut Memory,
        checked: &mut [&mut Sequence],
    ) -> Result<bool> {
        let Model { limits, layout, vocabulary, .. } = self.model;
        if layout.recurrent || checked.len() > limits.sequences {
            return Ok(false);
        }
        let mut step = Step::default();
        for sequence in &*checked {
            let (whole, len) = (sequence.len(), sequence.unknown());
            let state = self.states.entry(sequence.id).or_default();
            let fits = whole <= limits.context && layout.is_long(whole) == state.long_rope;
            self.memory.shed(state, 0);
            let growth = Growth { len, output_rows: len, tentative: true };
            let span =
                (fits && state.len + len == whole).then(|| self.memory.grow(state, growth, true));
            let Some(span) = span.flatten() else { return Ok(false) };
            step.spans.push(span);
            step.tokens.extend(HeadStart::tokens(sequence));
        }
        let loan = main.backend.lend(None)?.filter(|loan| loan.draws <= limits.output_rows);
        let backend = &mut self.model.backend;
        let loan = loan.filter(|_| backend.queues_ahead());
        if !loan.map_or(Ok(false), |loan| backend.borrow(loan, vocabulary))? {
            return Ok(false);
        }
        self.forward(&step, checked.iter().map(|sequence| sequence.id), true).map(|()| true)
    }

    /// Takes back what it computed of a draft, or of the draws after a wrong guess.
    fn settle(&mut self, sequence: &Sequence) {
        self.memory.settle(self.states.entry(sequence.id).or_default(), sequence.tokens.len());
    }

    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.model.backend)
    }

    fn forget(&mut self, sequence: &Sequence, cache: bool) {
        let Some(mut state) = self.states.remove(&sequence.id) else { return };
        self.memory.settle(&mut state, sequence.tokens.len());
        if cache {
            self.memory.checkpoint(&sequence.tokens, &state);
        }
        self.memory.release(state);
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.states.is_empty() && self.memory.is_clear()
    }
}
