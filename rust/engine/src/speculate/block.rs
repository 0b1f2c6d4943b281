//! The block proposer, for DFlash: one step of a small network fills in a run of mask tokens.
//!
//! Its K/V for the text so far is made from the model's hidden states, which it takes as given
//! embeddings. It keeps them under the model's page numbers, so it needs no pools of its own. Hidden
//! states wait for the next draft, so that both cost one reading of its weights.

use std::iter::repeat_n;

use cuca_graph::{Backend, Pool, Result, Rows, Span, Step, Token};

use super::observed::Observed;
use super::proposer::{Proposer, TRAINED_CHANCE, Wanted};
use super::unwritten::{Run, Unwritten, forward};
use super::{Outlook, Round};
use crate::Model;
use crate::scheduler::Sequence;

pub struct Block {
    /// Its windowed pool is as large as the full one, and has the same tables.
    backend: Box<dyn Backend>,
    /// Which of the model's outputs has the hidden states.
    source: usize,
    mask: u32,
    /// The most tokens in a block: the latest one, then a mask for each guess.
    size: usize,
    observed: Option<Observed>,
    /// Each given token there stands for the next of the rows.
    unwritten: Unwritten,
}

impl Block {
    pub fn new(backend: Box<dyn Backend>, source: usize, mask: u32, size: usize) -> Self {
        Self { backend, source, mask, size, observed: None, unwritten: Unwritten::default() }
    }

    /// Waits for the hidden states of the observed step.
    fn receive(&mut self) -> Result<()> {
        let Some(observed) = self.observed.take() else { return Ok(()) };
        let most = observed.most;
        self.take_in(observed.wait()?, most)
    }

    /// `runs` are spans of one step of the model, which has room for `most` tokens.
    fn take_in(&mut self, runs: Vec<Run>, most: usize) -> Result<()> {
        if !self.unwritten.takes(runs.iter().map(|run| run.span.len).sum(), most) {
            self.write()?;
        }
        for run in runs {
            let tokens = vec![Token::Given(0); run.span.len];
            let span = Span { output_rows: 0, both_ways: false, ..run.span };
            self.unwritten.push(Run { span, tokens, ..run });
        }
        Ok(())
    }

    /// Queues all that it has received, with any blocks that follow it.
    fn write(&mut self) -> Result<()> {
        let Some((mut step, rows)) = self.unwritten.take() else { return Ok(()) };
        let given = step.tokens.iter_mut().filter(|token| matches!(token, Token::Given(_)));
        given.zip(0..).for_each(|(token, row)| *token = Token::Given(row));
        step.spans.iter_mut().for_each(|span| span.windowed_pages.clone_from(&span.pages));
        forward(&mut *self.backend, step, &[], &rows[0])
    }
}

impl Proposer for Block {
    fn outlook(&mut self, _: &Sequence, most: usize) -> Outlook {
        Outlook { chance: TRAINED_CHANCE, most: most.min(self.size - 1) }
    }

    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.backend)
    }

    fn observed(&mut self) -> Option<&mut Observed> {
        self.observed.as_mut()
    }

    fn observes(&self) -> bool {
        true
    }

    fn observe(&mut self, model: &Model, step: Step, ids: Vec<Option<u64>>) -> Result<()> {
        self.receive()?;
        self.observed = Some(Observed::new(model, &[(self.source, Rows::Tokens)], step, ids));
        if self.unwritten.is_due() { self.write() } else { Ok(()) }
    }

    fn propose(&mut self, round: &mut Round, mut wanted: Vec<Wanted>) -> Result<bool> {
        let most = round.model.limits.tokens;
        round.reserve(self, &mut wanted)?;
        if !round.ahead {
            self.receive()?;
        } else {
            let observed = self.observed.as_mut();
            let lent =
                observed.map(|it| it.lend(round, &mut *self.backend, &wanted)).transpose()?;
            let Some(runs) = lent.flatten() else { return Ok(false) };
            self.take_in(runs, most)?;
        }
        let behind = self.unwritten.is_behind();
        if !self.unwritten.takes(wanted.iter().map(|(_, count)| 1 + count).sum(), most) {
            self.write()?;
        }
        for (sequence, count) in &wanted {
            let masks = repeat_n(Token::Id(self.mask), *count);
            let tokens = [round.latest(sequence)].into_iter().chain(masks).collect();
            // The given rows before it see the block too, but their K/V does not depend on that.
            let span = sequence.state.span(sequence.len() - 1, 1 + count);
            let span = sequence.with_rotary(Span { output_rows: *count, both_ways: true, ..span });
            let (span, rows) = (round.follow(sequence, span, 0), vec![vec![]]);
            self.unwritten.push(Run { sequence: Some(sequence.id), span, tokens, rows });
        }
        if !wanted.is_empty() {
            self.write()?;
            round.draw(&mut *self.backend, &mut wanted, |(_, count)| *count)?;
        }
        Ok(behind)
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        if pool == Pool::Windowed {
            return Ok(());
        }
        self.receive()?;
        self.write()?;
        self.backend.copy_page(Pool::Full, from, to)?;
        self.backend.copy_page(Pool::Windowed, from, to)
    }

    fn forget(&mut self, sequence: &Sequence, _: bool) {
        self.unwritten.forget(sequence.id);
    }
}
