//! A smaller model as the drafter. It has pools of its own, and only ever keeps confirmed tokens.

use cuca_graph::{Result, Step, Token};

use crate::Model;
use crate::memory::{Growth, Memory};
use crate::sequence::Sequence;

pub struct Drafter {
    model: Model,
    pub memory: Memory,
    /// Guesses must be below this, to be ids of the main model.
    vocabulary: usize,
}

impl Drafter {
    pub fn new(model: Model, vocabulary: usize) -> Self {
        Self { memory: Memory::new(model.layout, &model.limits), model, vocabulary }
    }

    /// Fills each sequence's draft with up to so many tokens. A sequence that the drafter is far
    /// behind is brought a chunk nearer instead. Returns whether it only decoded.
    pub fn propose(&mut self, mut wanted: Vec<(&mut Sequence, usize)>) -> Result<bool> {
        let limits = self.model.limits;
        wanted.retain(|(sequence, count)| sequence.tokens.len() + count <= limits.context);
        wanted.truncate(limits.sequences.min(limits.output_rows));
        let (mut step, mut drafting) = (Step::default(), vec![]);
        for (sequence, count) in wanted {
            let (tokens, state) = (&sequence.tokens, &mut sequence.drafter_state);
            if state.len == 0 {
                self.memory.release(std::mem::take(state));
                *state = self.memory.find(&tokens[..tokens.len() - 1], 0, std::iter::empty()).0;
            }
            self.memory.shed(state, 0);
            let end = tokens.len().min(state.len + limits.tokens - step.tokens.len());
            let output_rows = usize::from(end == tokens.len());
            let growth = Growth { len: end - state.len, output_rows, tentative: false };
            let span = (growth.len > 0).then(|| self.memory.grow(state, growth, true));
            let Some(span) = span.flatten() else { continue };
            // Vocabularies may differ in their padding.
            let known = |&id: &u32| if (id as usize) < self.model.vocabulary { id } else { 0 };
            step.tokens.extend(tokens[state.len..end].iter().map(known).map(Token::Id));
            step.spans.push(span);
            drafting.push((sequence, count * output_rows));
        }
        let only_decoded = step.spans.iter().all(|span| span.len <= 32 && span.output_rows == 1);
        self.forward(&step, drafting.iter_mut().map(|(sequence, _)| &mut **sequence), false)?;
        drafting.retain(|(_, count)| *count > 0);
        if drafting.is_empty() {
            self.model.backend.wait()?;
        }
        self.decode(drafting)?;
        Ok(only_decoded)
    }

    fn forward<'a>(
        &mut self,
        step: &Step,
        sequences: impl Iterator<Item = &'a mut Sequence>,
        tentative: bool,
    ) -> Result<()> {
        for (pool, from, to) in self.memory.copies.drain(..) {
            self.model.backend.copy_page(pool, from, to)?;
        }
        for (sequence, span) in sequences.zip(&step.spans) {
            self.memory.advance(&mut sequence.drafter_state, span, tentative);
        }
        if step.spans.is_empty() { Ok(()) } else { self.model.backend.forward(step, &[]) }
    }

    /// Each of `drafting` has an output row in the latest step.
    fn decode(&mut self, mut drafting: Vec<(&mut Sequence, usize)>) -> Result<()> {
        let mut round = 0;
        while !drafting.is_empty() {
            let draws = drafting.iter().map(|(sequence, _)| sequence.guessing_draw(round));
            self.model.backend.sample(&draws.collect::<Vec<_>>())?;
            let growth = Growth { len: 1, output_rows: 1, tentative: round == 0 };
            round += 1;
            let (mut step, mut goes_on) = (Step::default(), vec![]);
            for (row, (sequence, count)) in drafting.iter_mut().enumerate() {
                let state = &mut sequence.drafter_state;
                let span =
                    (round < *count).then(|| self.memory.grow(state, growth, true)).flatten();
                goes_on.push(span.is_some());
                step.tokens.extend(span.is_some().then_some(Token::Sampled(row as u32)));
                step.spans.extend(span);
            }
            let going = drafting.iter_mut().zip(&goes_on).filter(|(_, goes_on)| **goes_on);
            self.forward(&step, going.map(|(entry, _)| &mut *entry.0), growth.tentative)?;
            let mut results = self.model.backend.collect()?.into_iter().zip(goes_on);
            drafting.retain_mut(|(sequence, _)| {
                let (sampled, goes_on) = results.next().unwrap_or_default();
                let guess = sampled.token.filter(|&token| (token as usize) < self.vocabulary);
                sequence.draft.push(guess.unwrap_or(0));
                if !goes_on {
                    self.memory.settle(&mut sequence.drafter_state, sequence.tokens.len());
                }
                goes_on
            });
        }
        Ok(())
    }
}
