//! The proposer for multi-token prediction (MTP) and EAGLE-3: a small network that was trained on
//! the model's own hidden states, and guesses one token a step.
//!
//! It runs after every step of the model, on rows that the model outputs, and keeps its K/V under
//! the model's page numbers. So it shares, copies and forgets prefixes with no pools of its own.

use std::collections::{BTreeMap, HashMap};

use cuca_graph::{Backend, Pool, Result, Rows, Span, Step, Token, Value};

use super::{Proposer, Wanted};
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

/// By position, for a sequence's latest tokens: a row of each of the proposer's inputs.
type HiddenStates = BTreeMap<usize, Vec<Vec<f32>>>;

pub struct Mtp {
    /// Its outputs are the logits, then the hidden state for its next guess.
    backend: Box<dyn Backend>,
    /// The model's hidden state, then any keys and values.
    inputs: Vec<Value>,
    /// Which of the model's outputs each of those is.
    sources: Vec<usize>,
    /// Whether a token's K/V lies at the position before it, so that the first token has none.
    shifted: bool,
    hidden_states: HashMap<u64, HiddenStates>,
}

impl Mtp {
    /// `inputs` are those of its graph, each with the number of the model's output that fills it.
    pub fn new(backend: Box<dyn Backend>, inputs: Vec<(Value, usize)>, shifted: bool) -> Self {
        let (inputs, sources) = inputs.into_iter().unzip();
        Self { backend, inputs, sources, shifted, hidden_states: HashMap::new() }
    }

    /// Whether it makes K/V of its own, from each token and the hidden state before that token.
    /// Otherwise it copies the model's, and guesses from the last position that the model has seen.
    fn runs_ahead(&self) -> bool {
        self.inputs[0].rows == Rows::Tokens
    }
}

/// Moves every row one position back. A span loses its first row unless it `follows` a known hidden
/// state. `hidden` is [tokens, width].
fn shift_back(step: Step, hidden: &[f32], width: usize, follows: &[bool]) -> (Step, Vec<f32>) {
    let (mut shifted, mut kept, mut end) = (Step::default(), vec![], 0);
    for (mut span, &follows) in step.spans.into_iter().zip(follows) {
        let lost = usize::from(!follows);
        let rows = end + lost..end + span.len;
        (end, span.position, span.len) = (rows.end, span.position + lost - 1, rows.len());
        span.rotary = span.rotary.iter().skip(lost).map(|at| at.map(|it| it.max(1) - 1)).collect();
        kept.extend(&hidden[rows.start * width..end * width]);
        shifted.tokens.extend(&step.tokens[rows]);
        shifted.spans.extend(Some(span).filter(|span| span.len > 0));
    }
    (shifted, kept)
}

impl Proposer for Mtp {
    fn observes(&self) -> bool {
        true
    }

    fn observe(&mut self, model: &mut Model, mut step: Step, ids: &[Option<u64>]) -> Result<()> {
        let outputs = self.sources.iter().map(|&output| model.backend.read(output));
        let mut given = outputs.collect::<Result<Vec<_>>>()?;
        let (ahead, width) = (self.runs_ahead(), self.inputs[0].width);
        let (mut ends, mut follows) = (vec![0; given.len()], vec![]);
        for (span, id) in step.spans.iter_mut().zip(ids) {
            let mut gone = HiddenStates::new();
            let states = id.map_or(&mut gone, |id| self.hidden_states.entry(id).or_default());
            // A recurrent model goes back to this position if it rejects a guess.
            states.retain(|&position, _| position + 1 == span.position);
            follows.push(!states.is_empty());
            // After a cached prefix there is none, which costs one poor key.
            let before = states.values().next().map_or(vec![0.0; width], |rows| rows[0].clone());
            for (end, value) in ends.iter_mut().zip(&self.inputs) {
                *end += span.positions(value.rows).len() * value.width;
            }
            for back in 1..=span.output_rows.max(ahead.into()) {
                let row = |((rows, end), value): ((&Vec<f32>, &usize), &Value)| {
                    rows[end - back * value.width..][..value.width].to_vec()
                };
                let rows = given.iter().zip(&ends).zip(&self.inputs).map(row).collect();
                states.insert(span.position + span.len - back, rows);
            }
            if ahead {
                let own = &mut given[0][ends[0] - span.len * width..ends[0]];
                own.rotate_right(width);
                own[..width].copy_from_slice(&before);
            }
            span.output_rows = 0;
        }
        // It takes no given embeddings, and has the model's hidden states for those rows anyway.
        step.embeddings = Default::default();
        for token in step.tokens.iter_mut().filter(|token| matches!(token, Token::Given(_))) {
            *token = Token::Id(0);
        }
        if !ahead {
            given[0].clear();
        }
        if self.shifted {
            (step, given[0]) = shift_back(step, &given[0], width, &follows);
        }
        if step.spans.is_empty() { Ok(()) } else { self.backend.forward(&step, &given) }
    }

    fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        wanted: Vec<Wanted>,
    ) -> Result<bool> {
        let (ahead, width) = (self.runs_ahead(), self.inputs[0].width);
        let mut drafting = vec![];
        for (sequence, count) in wanted {
            let known = sequence.tokens.len();
            let states = self.hidden_states.get(&sequence.id);
            if let Some(rows) = states.and_then(|states| states.get(&(known - 2))).cloned()
                && memory.reserve(&mut sequence.state, known + count, true).is_some()
            {
                drafting.push((sequence, count, rows));
            }
        }
        for (pool, from, to) in memory.copies.drain(..) {
            model.backend.copy_page(pool, from, to)?;
            self.backend.copy_page(pool, from, to)?;
        }
        while !drafting.is_empty() {
            let (mut step, mut draws) = (Step::default(), vec![]);
            let mut inputs = vec![vec![]; self.inputs.len()];
            for (sequence, _, rows) in &drafting {
                let (known, guessed) = (sequence.tokens.len(), sequence.draft.len());
                let own = known - 1 + guessed - usize::from(self.shifted);
                let position = if ahead { own } else { known - 2 };
                let span = Span { output_rows: 1, ..sequence.state.span(position, 1) };
                step.spans.push(sequence.with_rotary(span));
                let latest = sequence.draft.last().unwrap_or(&sequence.tokens.ids()[known - 1]);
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
        Ok(false)
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.backend.copy_page(pool, from, to)
    }

    fn forget(&mut self, sequence: &Sequence, _: bool) {
        self.hidden_states.remove(&sequence.id);
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.hidden_states.is_empty()
    }
}
