//! A drafter that was trained on the model's own hidden states.
//!
//! It runs after every step of the model, on rows that the model hands over, and keeps its K/V under
//! the model's page numbers. So it shares, copies and forgets prefixes with no pools of its own.

use std::collections::BTreeMap;

use cuca_graph::{Backend, Result, Rows, Span, Step, Token, Value};

use crate::memory::Memory;
use crate::sequence::Sequence;

/// By position: a row of each value that the model hands over, for a sequence's latest tokens.
pub type Handover = BTreeMap<usize, Vec<Vec<f32>>>;

pub struct Follower {
    /// Its outputs are the logits, then the hidden state for its next guess.
    pub backend: Box<dyn Backend>,
    /// The model's hidden state, then any keys and values. They are the model's last outputs.
    pub inputs: Vec<Value>,
    /// The first of those.
    pub first_output: usize,
}

impl Follower {
    /// Whether it makes K/V of its own, from each token and the hidden state before that token.
    /// Otherwise it copies the model's, and guesses from the last position that the model has seen.
    fn runs_ahead(&self) -> bool {
        self.inputs[0].rows == Rows::Tokens
    }

    /// Takes in the step that `model` has just run. `ids` are those of its spans' sequences.
    pub(crate) fn follow(
        &mut self,
        model: &mut dyn Backend,
        mut step: Step,
        ids: &[u64],
        running: &mut [Sequence],
    ) -> Result<()> {
        let outputs = (0..self.inputs.len()).map(|input| model.read(self.first_output + input));
        let mut given = outputs.collect::<Result<Vec<_>>>()?;
        let (mut ends, mut gone) = (vec![0; given.len()], Handover::new());
        let width = self.inputs[0].width;
        for (span, id) in step.spans.iter_mut().zip(ids) {
            let sequence = running.iter_mut().find(|sequence| sequence.id == *id);
            let handover = sequence.map_or(&mut gone, |sequence| &mut sequence.handover);
            // A recurrent model goes back to this position if it rejects a guess.
            handover.retain(|&position, _| position + 1 == span.position);
            // After a cached prefix there is none, which costs one poor key.
            let before = handover.values().next().map_or(vec![0.0; width], |rows| rows[0].clone());
            for (end, value) in ends.iter_mut().zip(&self.inputs) {
                *end += span.positions(value.rows).len() * value.width;
            }
            for back in 1..=span.output_rows.max(self.runs_ahead().into()) {
                let row = |((rows, end), value): ((&Vec<f32>, &usize), &Value)| {
                    rows[end - back * value.width..][..value.width].to_vec()
                };
                let rows = given.iter().zip(&ends).zip(&self.inputs).map(row).collect();
                handover.insert(span.position + span.len - back, rows);
            }
            if self.runs_ahead() {
                let own = &mut given[0][ends[0] - span.len * width..ends[0]];
                own.rotate_right(width);
                own[..width].copy_from_slice(&before);
            }
            span.output_rows = 0;
        }
        if !self.runs_ahead() {
            given[0].clear();
        }
        self.backend.forward(&step, &given)
    }

    /// Fills each sequence's draft with up to so many tokens.
    pub(crate) fn propose(
        &mut self,
        model: &mut dyn Backend,
        memory: &mut Memory,
        wanted: Vec<(&mut Sequence, usize)>,
    ) -> Result<()> {
        let (ahead, width) = (self.runs_ahead(), self.inputs[0].width);
        let mut drafting = vec![];
        for (sequence, count) in wanted {
            let known = sequence.tokens.len();
            if let Some(rows) = sequence.handover.get(&(known - 2)).cloned()
                && memory.reserve(&mut sequence.state, known + count, true).is_some()
            {
                drafting.push((sequence, count, rows));
            }
        }
        for (pool, from, to) in memory.copies.drain(..) {
            model.copy_page(pool, from, to)?;
            self.backend.copy_page(pool, from, to)?;
        }
        while !drafting.is_empty() {
            let (mut step, mut draws) = (Step::default(), vec![]);
            let mut inputs = vec![vec![]; self.inputs.len()];
            for (sequence, _, rows) in &drafting {
                let (known, guessed) = (sequence.tokens.len(), sequence.draft.len());
                let position = if ahead { known - 1 + guessed } else { known - 2 };
                step.spans.push(Span { output_rows: 1, ..sequence.state.span(position, 1) });
                let latest = sequence.draft.last().unwrap_or(&sequence.tokens[known - 1]);
                step.tokens.push(Token::Id(*latest));
                inputs.iter_mut().zip(rows).for_each(|(input, row)| input.extend(row));
                draws.push(sequence.guessing_draw(guessed));
            }
            self.backend.forward(&step, &inputs)?;
            self.backend.sample(&draws)?;
            let hidden = self.backend.read(1)?;
            let mut results = self.backend.collect()?.into_iter().zip(hidden.chunks(width));
            drafting.retain_mut(|(sequence, count, rows)| {
                let (sampled, hidden) = results.next().unwrap_or_default();
                sequence.draft.extend(sampled.token);
                rows[0] = hidden.to_vec();
                sampled.token.is_some() && sequence.draft.len() < *count
            });
        }
        Ok(())
    }
}
