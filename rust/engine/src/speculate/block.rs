//! The block proposer, for DFlash: one step of a small network fills in a run of mask tokens.
//!
//! Its K/V for the text so far is made from the model's hidden states, which it takes as given
//! embeddings. It keeps them under the model's page numbers, so it needs no pools of its own. Hidden
//! states wait for the next draft, so that both cost one reading of its weights.

use std::iter::repeat_n;

use cuca_graph::{Backend, Embeddings, Pool, Result, Span, Step, Token};

use super::proposer::{Proposer, TRAINED_CHANCE, Wanted};
use super::unwritten::{Observed, Run, Unwritten};
use super::{HeadStart, Outlook};
use crate::Model;
use crate::kv::Memory;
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

    /// Waits for the hidden states of the observed step, and shares them out among its sequences.
    fn receive(&mut self) -> Result<()> {
        let Some(mut observed) = self.observed.take() else { return Ok(()) };
        let (hidden, tokens) = (observed.wait()?.concat(), observed.step.tokens.len());
        if !self.unwritten.takes(tokens, observed.most) {
            self.write()?;
        }
        let mut unread = hidden.chunks_exact(hidden.len() / tokens);
        for (span, sequence) in observed.step.spans.into_iter().zip(observed.ids) {
            let rows = vec![unread.by_ref().take(span.len).collect::<Vec<_>>().concat()];
            let tokens = vec![Token::Given(0); span.len];
            let span = Span { output_rows: 0, both_ways: false, ..span };
            self.unwritten.push(Run { sequence, span, tokens, rows });
        }
        Ok(())
    }

    /// Queues all that it has received, with any blocks that follow it.
    fn write(&mut self) -> Result<()> {
        let Some((mut step, mut rows)) = self.unwritten.take() else { return Ok(()) };
        let mut given = 0;
        for token in step.tokens.iter_mut().filter(|token| matches!(token, Token::Given(_))) {
            *token = Token::Given(given as u32);
            given += 1;
        }
        let values = rows.remove(0);
        step.embeddings = Embeddings { width: values.len() / given.max(1), values };
        step.spans.iter_mut().for_each(|span| span.windowed_pages.clone_from(&span.pages));
        self.backend.forward(&step, &[])
    }
}

impl Proposer for Block {
    fn outlook(&mut self, _: &Sequence, most: usize) -> Outlook {
        Outlook { chance: TRAINED_CHANCE, most: most.min(self.size - 1) }
    }

    fn backend(&mut self) -> Option<&mut dyn Backend> {
        Some(&mut *self.backend)
    }

    fn observes(&self) -> bool {
        true
    }

    fn observe(&mut self, model: &mut Model, step: Step, ids: Vec<Option<u64>>) -> Result<()> {
        let observed = Observed::new(model, &[self.source], step, ids)?;
        self.receive()?;
        self.observed = Some(observed);
        if self.unwritten.is_due() { self.write() } else { Ok(()) }
    }

    fn propose(
        &mut self,
        model: &mut Model,
        memory: &mut Memory,
        mut wanted: Vec<Wanted>,
        _: Option<HeadStart>,
    ) -> Result<bool> {
        self.receive()?;
        let behind = self.unwritten.is_behind();
        wanted.retain_mut(|(sequence, count)| {
            memory.reserve(&mut sequence.state, sequence.tokens.len() + *count, true).is_some()
        });
        for (pool, from, to) in memory.copies.drain(..) {
            model.backend.copy_page(pool, from, to)?;
            self.copy_page(pool, from, to)?;
        }
        let blocks = wanted.iter().map(|(_, count)| 1 + count).sum();
        if !self.unwritten.takes(blocks, model.limits.tokens) {
            self.write()?;
        }
        let mut draws = vec![];
        for (sequence, count) in wanted {
            let latest = sequence.tokens.len() - 1;
            let ids = [sequence.tokens.ids()[latest]].into_iter().chain(repeat_n(self.mask, count));
            // The given rows before it see the block too, but their K/V does not depend on that.
            let span = sequence.state.span(latest, 1 + count);
            let span = sequence.with_rotary(Span { output_rows: count, both_ways: true, ..span });
            let (tokens, rows) = (ids.map(Token::Id).collect(), vec![vec![]]);
            self.unwritten.push(Run { sequence: Some(sequence.id), span, tokens, rows });
            sequence.expect_guesses(draws.len(), count);
            draws.extend((0..count).map(|guessed| sequence.guessing_draw(guessed)));
        }
        if !draws.is_empty() {
            self.write()?;
            self.backend.sample(&draws)?;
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
        self.observed.iter_mut().for_each(|observed| observed.forget(sequence.id));
    }
}
