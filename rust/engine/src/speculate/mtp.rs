//! The proposer for multi-token prediction (MTP) and EAGLE-3: a small network that was trained on
//! the model's own hidden states, and guesses one token a step.
//!
//! It runs on rows that the model outputs, and keeps its K/V under the model's page numbers. So it
//! shares, copies and forgets prefixes with no pools of its own. Those rows are read behind the
//! model's step, which need not wait for them. From one guess to the next, the token and the hidden
//! state stay on the device.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use cuca_graph::{Backend, Picked, Pool, Result, Rows, Span, Step, Token, Value};

use super::head_start::{HeadStart, Latest};
use super::proposer::{Proposer, Wanted, guess};
use super::unwritten::{Observed, Run, Unwritten, joined};
use crate::Model;
use crate::kv::Memory;
use crate::scheduler::Sequence;

/// Among the proposer's outputs, after the logits: the hidden state for its next guess.
const HIDDEN: usize = 1;

/// By position, for a sequence's latest tokens: a row of each of the proposer's inputs.
type HiddenStates = BTreeMap<usize, Vec<Vec<f32>>>;

pub struct Mtp {
    backend: Box<dyn Backend>,
    /// The model's hidden state, then any keys and values.
    inputs: Vec<Value>,
    /// Which of the model's outputs each of those is.
    sources: Vec<usize>,
    /// Whether a token's K/V lies at the position before it, so that the first token has none.
    shifted: bool,
    observed: Option<Observed>,
    hidden_states: HashMap<u64, HiddenStates>,
    unwritten: Unwritten,
    /// Whether it has written anything since its latest head start, whose outputs are then gone.
    has_written: bool,
}

impl Mtp {
    /// `inputs` are those of its graph, each with the number of the model's output that fills it.
    pub fn new(backend: Box<dyn Backend>, inputs: Vec<(Value, usize)>, shifted: bool) -> Self {
        let (inputs, sources) = inputs.into_iter().unzip();
        let (observed, hidden_states, unwritten) = Default::default();
        Self {
            backend,
            inputs,
            sources,
            shifted,
            observed,
            hidden_states,
            unwritten,
            has_written: false,
        }
    }

    /// Whether it makes K/V of its own, from each token and the hidden state before that token.
    /// Otherwise it copies the model's, and guesses from the last position that the model has seen.
    fn runs_ahead(&self) -> bool {
        self.inputs[0].rows == Rows::Tokens
    }

    /// Waits for the outputs of the observed step, and shares them out among its sequences.
    fn receive(&mut self) -> Result<()> {
        let Some(mut observed) = self.observed.take() else { return Ok(()) };
        let (given, Observed { step, ids, most, .. }) = (observed.wait()?, observed);
        if !self.unwritten.takes(step.tokens.len(), most) {
            self.write()?;
        }
        let mut unread: Vec<_> = given.iter().map(Vec::as_slice).collect();
        let mut tokens = step.tokens.into_iter();
        for (span, sequence) in step.spans.into_iter().zip(ids) {
            let own = unread.iter_mut().zip(&self.inputs).map(|(unread, value)| {
                let own;
                (own, *unread) = unread.split_at(span.positions(value.rows).len() * value.width);
                own
            });
            let own: Vec<_> = own.collect();
            let tokens = tokens.by_ref().take(span.len).collect();
            self.take_in(Run { sequence, span, tokens, rows: vec![] }, &own);
        }
        Ok(())
    }

    /// `outputs` are the model's rows for `run`, for each of the proposer's inputs.
    fn take_in(&mut self, mut run: Run, outputs: &[&[f32]]) {
        let (ahead, width, span) = (self.runs_ahead(), self.inputs[0].width, &mut run.span);
        let mut gone = HiddenStates::new();
        let states = run.sequence.map_or(&mut gone, |id| self.hidden_states.entry(id).or_default());
        // A recurrent model goes back to this position if it rejects a guess.
        states.retain(|&position, _| position + 1 == span.position);
        let follows = !states.is_empty();
        // After a cached prefix there is none, which costs one poor key.
        let before = states.values().next().map_or(vec![0.0; width], |rows| rows[0].clone());
        for back in 1..=span.output_rows.max(ahead.into()) {
            let row = |(rows, value): (&&[f32], &Value)| {
                rows[rows.len() - back * value.width..][..value.width].to_vec()
            };
            let rows = outputs.iter().zip(&self.inputs).map(row).collect();
            states.insert(span.position + span.len - back, rows);
        }
        span.output_rows = 0;
        let hidden =
            if ahead { [&before, &outputs[0][..(span.len - 1) * width]].concat() } else { vec![] };
        run.rows = [hidden].into_iter().chain(outputs[1..].iter().map(|it| it.to_vec())).collect();
        if self.shifted {
            run.shift_back(follows);
        }
        if run.span.len > 0 {
            self.unwritten.push(run);
        }
    }

    /// Makes the K/V of all that it has received.
    fn write(&mut self) -> Result<()> {
        let Some((step, rows)) = self.unwritten.take() else { return Ok(()) };
        self.has_written = true;
        self.backend.forward(&step, &rows)
    }

    /// What gives guess number `round` of `sequence`, from `token`.
    fn guessing(&self, sequence: &Sequence, round: usize, token: Token) -> Run {
        let known = sequence.tokens.len();
        let own = known - 1 + round - usize::from(self.shifted);
        let position = if self.runs_ahead() { own } else { known - 2 };
        let span =
            sequence.with_rotary(Span { output_rows: 1, ..sequence.state.span(position, 1) });
        let rows = self.hidden_states[&sequence.id][&(known - 2)].clone();
        Run { sequence: Some(sequence.id), span, tokens: vec![token], rows }
    }

    /// Queues the step that gives the first guess of each of `drafting`, and that also makes the
    /// K/V of all that it has received. A step has room for `most` tokens.
    fn guess_first(&mut self, drafting: &[Wanted], most: usize) -> Result<()> {
        if !self.unwritten.takes(drafting.len(), most) {
            self.write()?;
        }
        for (sequence, _) in drafting {
            let latest = Token::Id(sequence.tokens.ids()[sequence.tokens.len() - 1]);
            self.unwritten.push(self.guessing(sequence, 0, latest));
        }
        self.write()
    }

    /// Queues a later round, which goes on from these `rows` and draws of the one before.
    fn guess_next(&mut self, drafting: &[Wanted], rows: &[usize], round: usize) -> Result<()> {
        let run = |(&row, (sequence, _)): (&usize, &Wanted)| {
            self.guessing(sequence, round, Token::Sampled(row as u32))
        };
        let Some((step, inputs)) = joined(rows.iter().zip(drafting).map(run)) else {
            return Ok(());
        };
        self.backend.forward_from(Picked { output: HIDDEN, rows }, &step, &inputs)
    }
}

impl Proposer for Mtp {
    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.backend)
    }

    fn observes(&self) -> bool {
        true
    }

    fn observe(&mut self, model: &mut Model, mut step: Step, ids: Vec<Option<u64>>) -> Result<()> {
        // It takes no given embeddings.
        for token in step.tokens.iter_mut().filter(|token| !matches!(token, Token::Id(_))) {
            *token = Token::Id(0);
        }
        let observed = Observed::new(model, &self.sources, step, ids)?;
        self.receive()?;
        self.observed = Some(observed);
        if self.unwritten.is_due() { self.write() } else { Ok(()) }
    }

    fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        mut wanted: Vec<Wanted>,
        head_start: Option<HeadStart>,
    ) -> Result<bool> {
        self.receive()?;
        let mut behind = self.unwritten.is_behind();
        wanted.retain_mut(|(sequence, count)| {
            let (known, states) = (sequence.tokens.len(), self.hidden_states.get(&sequence.id));
            states.is_some_and(|states| states.contains_key(&(known - 2)))
                && memory.reserve(&mut sequence.state, known + *count, true).is_some()
        });
        for (pool, from, to) in memory.copies.drain(..) {
            model.backend.copy_page(pool, from, to)?;
            self.copy_page(pool, from, to)?;
        }
        // The longest first, so that those who go on keep their rows.
        wanted.sort_by_key(|(_, count)| Reverse(*count));
        let Some(&(_, rounds)) = wanted.first() else { return Ok(behind) };
        let mut latest = Latest::in_order(wanted.len());
        if let Some(head_start) = head_start.filter(|_| !self.has_written) {
            wanted.iter().for_each(|(sequence, _)| self.unwritten.skip(sequence.id));
            (latest, behind) = (head_start.latest(&wanted), false);
        } else {
            self.guess_first(&wanted, model.limits.tokens)?;
        }
        for round in 0..rounds {
            self.backend.sample(&latest.draws(&wanted, round))?;
            let going = wanted.partition_point(|(_, count)| *count > round + 1);
            if going > 0 {
                self.guess_next(&wanted[..going], &latest.rows[..going], round + 1)?;
                let sampled = self.backend.collect()?;
                for ((sequence, _), &row) in wanted.iter_mut().zip(&latest.rows) {
                    sequence.draft.push(guess(&sampled[row], model));
                }
                wanted.truncate(going);
                latest = Latest::in_order(going);
            }
        }
        for ((sequence, _), row) in wanted.into_iter().zip(latest.rows) {
            sequence.expect_guesses(row, 1);
        }
        Ok(behind)
    }

    /// Each draw of the model goes with the hidden state that it was drawn from. The K/V before those
    /// was made for the drafts that are being checked.
    fn start_early(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        checked: &mut [&mut Sequence],
    ) -> Result<bool> {
        let Some(observed) = self.observed.as_ref().filter(|_| self.runs_ahead()) else {
            return Ok(false);
        };
        let drawn_from: Vec<_> = observed.step.output_rows().collect();
        let (mut step, mut rows) = (Step::default(), vec![]);
        for sequence in checked {
            let (whole, len) = (sequence.len(), sequence.unknown());
            if memory.reserve(&mut sequence.state, whole, false).is_none() {
                return Ok(false);
            }
            let span = sequence.state.span(whole - len - usize::from(self.shifted), len);
            step.spans.push(sequence.with_rotary(Span { output_rows: len, ..span }));
            step.tokens.extend(HeadStart::tokens(sequence));
            rows.extend(
                sequence.pending.iter().flat_map(|&first| &drawn_from[first as usize..][..len]),
            );
        }
        if !self.unwritten.takes(0, model.limits.tokens) {
            self.write()?;
        }
        let loan = model.backend.lend(Some(Picked { output: self.sources[0], rows: &rows }))?;
        if !loan.map_or(Ok(false), |loan| self.backend.borrow(loan, model.vocabulary))? {
            return Ok(false);
        }
        self.has_written = false;
        self.backend.forward(&step, &[vec![]]).map(|()| true)
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.receive()?;
        self.write()?;
        self.backend.copy_page(pool, from, to)
    }

    fn forget(&mut self, sequence: &Sequence, _: bool) {
        self.hidden_states.remove(&sequence.id);
        self.unwritten.forget(sequence.id);
        self.observed.iter_mut().for_each(|observed| observed.forget(sequence.id));
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.hidden_states.is_empty()
    }
}
