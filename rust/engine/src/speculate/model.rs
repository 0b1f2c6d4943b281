//! A smaller model as the proposer. It has pools and a prefix cache of its own, under the same
//! scopes as the model's, and keeps nothing of its own drafts.

use std::collections::HashMap;

use cuca_graph::{Backend, Result, Span, Step, Token};

use super::Round;
use super::proposer::{Proposer, Wanted};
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

    /// The latest step has an output row for each of `drafting`.
    fn decode(&mut self, round: &mut Round, mut drafting: Vec<Wanted>) -> Result<()> {
        let mut made = 0;
        while !drafting.is_empty() {
            let mut draws = round.draw(&mut *self.model.backend, &mut drafting, |_| 1)?..;
            let growth = Growth { len: 1, output_rows: 1, tentative: made == 0 };
            made += 1;
            let (mut step, mut done) = (Step::default(), vec![]);
            drafting.retain(|(sequence, count)| {
                let (state, draw) = (self.states.entry(sequence.id).or_default(), draws.next());
                // Its last guess is never fed back.
                let fed = made < *count && made <= self.model.layout.rope_room(sequence.len());
                let Some(span) = fed.then(|| self.memory.grow(state, growth, true)).flatten()
                else {
                    done.push((sequence.id, sequence.len()));
                    return false;
                };
                let span = Span { before: sequence.before(span.position), ..span };
                step.tokens.extend(draw.map(Token::Sampled));
                step.spans.push(round.follow(sequence, span, 0));
                true
            });
            self.forward(&step, drafting.iter().map(|(it, _)| it.id), growth.tentative)?;
            for (id, len) in done {
                self.memory.settle(self.states.entry(id).or_default(), len);
            }
        }
        Ok(())
    }

    /// Adds a span to `step` with the tokens of `sequence` that it has yet to see, or as many as fit.
    fn catch_up(&mut self, round: &Round, sequence: &Sequence, step: &mut Step) -> Option<()> {
        let Model { limits, layout, vocabulary, .. } = self.model;
        let (tokens, whole) = (&sequence.tokens, sequence.len());
        let state = self.states.entry(sequence.id).or_default();
        let long_rope = layout.is_long(whole);
        if state.len == 0 || state.long_rope != long_rope {
            self.memory.release(std::mem::take(state));
            *state = self.memory.find(tokens, tokens.len() - 1, long_rope).0;
        }
        if !layout.recurrent {
            // A draft that was never checked has taken the token that it needs the logits of.
            self.memory.settle(state, whole - 1);
        }
        self.memory.shed(state, 0);
        let room = state.len + limits.tokens - step.tokens.len();
        let end = if whole <= room { whole } else { room.min(tokens.len()) };
        let (len, output_rows) = (end - state.len, usize::from(end == whole));
        let growth = Some(Growth { len, output_rows, tentative: false }).filter(|_| len > 0)?;
        let span = self.memory.grow(state, growth, true)?;
        // Vocabularies may differ in their padding.
        let known = |&id: &u32| Token::Id(if (id as usize) < vocabulary { id } else { 0 });
        let ids = tokens.ids()[span.position..].iter().chain(&sequence.checking).map(known);
        step.tokens.extend(ids.chain([round.latest(sequence)]).take(len));
        let span = Span { before: sequence.before(span.position), ..span };
        step.spans.push(if end == whole { round.follow(sequence, span, len - 1) } else { span });
        Some(())
    }
}

impl Proposer for DraftModel {
    /// A sequence that it is far behind is brought a chunk nearer instead.
    fn propose(&mut self, round: &mut Round, mut wanted: Vec<Wanted>) -> Result<bool> {
        let Model { limits, vocabulary, .. } = self.model;
        wanted.retain(|(sequence, count)| sequence.len() + count <= limits.context);
        wanted.truncate(limits.sequences.min(limits.output_rows));
        if round.ahead && !round.lend(&mut *self.model.backend, &[], vocabulary)? {
            return Ok(false);
        }
        let (mut step, mut drafting, mut behind) = (Step::default(), vec![], false);
        let mut spare = limits.output_rows;
        for (sequence, count) in wanted {
            if spare > 0 && self.catch_up(round, sequence, &mut step).is_some() {
                let Span { len, output_rows, .. } = step.spans[drafting.len()];
                behind |= output_rows == 0 || len > self.longest + 1;
                let count = spare.min(count * output_rows);
                spare -= count;
                drafting.push((sequence, count));
            }
        }
        self.longest = drafting.iter().map(|(_, count)| *count).fold(self.longest, usize::max);
        self.forward(&step, drafting.iter().map(|(sequence, _)| sequence.id), false)?;
        drafting.retain(|(_, count)| *count > 0);
        if drafting.is_empty() {
            self.model.backend.wait()?;
        }
        self.decode(round, drafting).map(|()| behind)
    }

    fn drafts_ahead(&mut self, model: &Model) -> bool {
        let has_room = self.model.limits.output_rows >= model.limits.output_rows;
        has_room && self.model.backend.accepts_guesses()
    }

    /// If it has run behind that check, its device has left out as many tokens.
    fn settle(&mut self, sequence: &Sequence, back: usize) {
        let state = self.states.entry(sequence.id).or_default();
        if state.len > sequence.tokens.len() {
            self.memory.settle(state, state.len - back);
        }
    }

    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.model.backend)
    }

    fn forget(&mut self, sequence: &Sequence, cache: bool) {
        let Some(mut state) = self.states.remove(&sequence.id) else { return };
        // Recurrent state cannot give up what it took in behind a check.
        let spoilt = self.model.layout.recurrent && state.len > sequence.tokens.len();
        self.memory.settle(&mut state, sequence.tokens.len());
        if cache && !spoilt {
            self.memory.checkpoint(&sequence.tokens, &state);
        }
        self.memory.release(state);
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.states.is_empty() && self.memory.is_clear()
    }
}
