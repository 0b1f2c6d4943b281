//! The proposer for multi-token prediction (MTP) and EAGLE-3: a small network that was trained on
//! the model's own hidden states, and guesses one token a step.
//!
//! It runs on rows that the model outputs, and keeps its K/V under the model's page numbers. So it
//! shares, copies and forgets prefixes with no pools of its own.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use cuca_graph::{Backend, Pool, Result, Row, Rows, Span, Step, Token, Value};

use super::Round;
use super::observed::{Observed, Source};
use super::proposer::{Proposer, Wanted};
use super::unwritten::{Run, Unwritten, forward, joined};
use crate::Model;
use crate::scheduler::Sequence;

/// Among the proposer's outputs, after the logits: the hidden state for its next guess.
const HIDDEN: usize = 1;

/// By position, for a sequence's latest tokens: a row of each of the proposer's inputs. One that was
/// lent is gone once its round is queued.
type HiddenStates = BTreeMap<usize, Vec<Row>>;

pub struct Mtp {
    backend: Box<dyn Backend>,
    /// The model's hidden state, then any keys and values.
    inputs: Vec<Value>,
    /// Which of the model's outputs each of those is.
    sources: Vec<Source>,
    /// Whether a token's K/V lies at the position before it, so that the first token has none.
    shifted: bool,
    observed: Option<Observed>,
    hidden_states: HashMap<u64, HiddenStates>,
    unwritten: Unwritten,
}

impl Mtp {
    /// `inputs` are those of its graph, each with the number of the model's output that fills it.
    pub fn new(backend: Box<dyn Backend>, inputs: Vec<(Value, usize)>, shifted: bool) -> Self {
        let (inputs, sources) =
            inputs.into_iter().map(|(it, output)| (it, (output, it.rows))).unzip();
        let (observed, hidden_states, unwritten) = Default::default();
        Self { backend, inputs, sources, shifted, observed, hidden_states, unwritten }
    }

    /// Whether it makes K/V of its own, from each token and the hidden state before that token.
    /// Otherwise it copies the model's, and guesses from the last position that the model has seen.
    fn runs_ahead(&self) -> bool {
        self.inputs[0].rows == Rows::Tokens
    }

    /// Waits for the outputs of the observed step.
    fn receive(&mut self) -> Result<()> {
        let Some(observed) = self.observed.take() else { return Ok(()) };
        let most = observed.most;
        self.take_in(observed.wait()?, most)
    }

    /// Takes in the rows of `wanted` from the step that is in flight, and says whether it could.
    fn borrow(&mut self, round: &mut Round, wanted: &[Wanted]) -> Result<bool> {
        let observed = self.observed.as_mut();
        let lent = observed.map(|it| it.lend(round, &mut *self.backend, wanted)).transpose()?;
        let Some(runs) = lent.flatten() else { return Ok(false) };
        self.take_in(runs, round.model.limits.tokens).map(|()| true)
    }

    /// `runs` are spans of one step of the model, which has room for `most` tokens.
    fn take_in(&mut self, runs: Vec<Run>, most: usize) -> Result<()> {
        if !self.unwritten.takes(runs.iter().map(|run| run.span.len).sum(), most) {
            self.write()?;
        }
        for mut run in runs {
            let before = self.remember(&run);
            let skips_first = match before {
                // After a cached prefix. A row of zeros costs one poor key.
                None => self.shifted,
                // The round that had it lent has made the K/V of the token after it.
                Some(Row::Lent { .. }) => self.runs_ahead(),
                Some(_) => false,
            };
            if self.runs_ahead() {
                let zeros = || Row::Host(vec![0.0; self.inputs[0].width].into());
                run.rows[0].pop();
                run.rows[0].insert(0, before.unwrap_or_else(zeros));
            } else {
                run.rows[0].clear();
            }
            run.span.output_rows = 0;
            run.skip(skips_first.into());
            if self.shifted {
                run.shift_back();
            }
            if run.span.len > 0 {
                self.unwritten.push(run);
            }
        }
        Ok(())
    }

    /// Keeps those of the model's rows for `run` that a guess may go on from. Gives the hidden state
    /// before it.
    fn remember(&mut self, Run { sequence, span, rows, .. }: &Run) -> Option<Row> {
        let count = span.output_rows.max(self.runs_ahead().into());
        let states = self.hidden_states.entry((*sequence)?).or_default();
        // A recurrent model may go back to this position if it rejects a guess.
        states.retain(|&position, _| position + 1 == span.position);
        let before = states.values().next().map(|rows| rows[0].clone());
        for back in 1..=count {
            let own = rows.iter().map(|rows| rows[rows.len() - back].clone());
            states.insert(span.position + span.len - back, own.collect());
        }
        before
    }

    /// Makes the K/V of all that it has received.
    fn write(&mut self) -> Result<()> {
        let Some((step, rows)) = self.unwritten.take() else { return Ok(()) };
        forward(&mut *self.backend, step, &rows, &[])
    }

    /// What gives the next guess of `sequence`, from `token`.
    fn guessing(&self, round: &Round, sequence: &Sequence, token: Token) -> Run {
        let whole = sequence.len();
        let own = whole - 1 + sequence.draft.len() - usize::from(self.shifted);
        let span = sequence.state.span(if self.runs_ahead() { own } else { whole - 2 }, 1);
        let span = round.follow(sequence, sequence.with_rotary(Span { output_rows: 1, ..span }), 0);
        let rows = self.hidden_states[&sequence.id][&(whole - 2)].iter().map(|it| vec![it.clone()]);
        Run { sequence: Some(sequence.id), span, tokens: vec![token], rows: rows.collect() }
    }

    /// Queues the step that gives the first guess of each of `drafting`, and that also makes the
    /// K/V of all that it has received.
    fn guess_first(&mut self, round: &Round, drafting: &[Wanted]) -> Result<()> {
        if !self.unwritten.takes(drafting.len(), round.model.limits.tokens) {
            self.write()?;
        }
        for (sequence, _) in drafting {
            self.unwritten.push(self.guessing(round, sequence, round.latest(sequence)));
        }
        self.write()
    }

    /// Queues a later step. It goes on from the first rows of the one before, and from their draws,
    /// which are numbered from `first` on.
    fn guess_next(&mut self, round: &Round, drafting: &[Wanted], first: u32) -> Result<()> {
        let runs = drafting.iter().zip(first..);
        let runs = runs.map(|((it, _), draw)| self.guessing(round, it, Token::Sampled(draw)));
        let Some((step, mut inputs)) = joined(runs) else { return Ok(()) };
        inputs[0] = if self.backend.accepts_guesses() {
            (0..drafting.len()).map(|row| Row::Own { output: HIDDEN, row }).collect()
        } else {
            let floats = self.backend.read(HIDDEN)?;
            let rows = floats.chunks_exact(self.inputs[0].width).take(drafting.len());
            rows.map(|row| Row::Host(row.into())).collect()
        };
        forward(&mut *self.backend, step, &inputs, &[])
    }
}

impl Proposer for Mtp {
    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.backend)
    }

    fn observes(&self) -> bool {
        true
    }

    fn observe(&mut self, model: &Model, mut step: Step, ids: Vec<Option<u64>>) -> Result<()> {
        // It takes no given embeddings.
        for token in step.tokens.iter_mut().filter(|token| !matches!(token, Token::Id(_))) {
            *token = Token::Id(0);
        }
        self.receive()?;
        self.observed = Some(Observed::new(model, &self.sources, step, ids));
        if self.unwritten.is_due() { self.write() } else { Ok(()) }
    }

    fn observed(&mut self) -> Option<&mut Observed> {
        self.observed.as_mut()
    }

    fn propose(&mut self, round: &mut Round, mut wanted: Vec<Wanted>) -> Result<bool> {
        if !round.ahead {
            self.receive()?;
            wanted.retain(|(sequence, _)| {
                let states = self.hidden_states.get(&sequence.id);
                let rows = states.and_then(|states| states.get(&(sequence.len() - 2)));
                rows.is_some_and(|rows| matches!(rows[0], Row::Host(_)))
            });
        }
        round.reserve(self, &mut wanted)?;
        if round.ahead && !self.borrow(round, &wanted)? {
            return Ok(false);
        }
        let behind = self.unwritten.is_behind();
        // The longest first, so that those who go on keep their rows.
        wanted.sort_by_key(|(_, count)| Reverse(*count));
        if !wanted.is_empty() {
            self.guess_first(round, &wanted)?;
        }
        while !wanted.is_empty() {
            let first = round.draw(&mut *self.backend, &mut wanted, |_| 1)?;
            wanted.retain(|(sequence, count)| sequence.draft.len() < *count);
            self.guess_next(round, &wanted, first)?;
        }
        Ok(behind)
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.receive()?;
        self.write()?;
        self.backend.copy_page(pool, from, to)
    }

    fn forget(&mut self, sequence: &Sequence, _: bool) {
        self.hidden_states.remove(&sequence.id);
        self.unwritten.forget(sequence.id);
    }

    #[cfg(test)]
    fn is_clear(&mut self) -> bool {
        self.hidden_states.is_empty()
    }
}
