//! A step's second part: the forward pass, and what is read or drawn from its output rows.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use cuca_graph::{Backend, Draw, Kept, Result};

use super::draws::Job;
use super::sequence::{Purpose, not_finite};
use super::{Batch, Scheduler, Sequence};
use crate::Finish;

/// About the most work that is queued on a device unawaited, and so the wait of a cancellation.
const BURST: Duration = Duration::from_millis(100);

/// Lets prefill chunks, which have no output to wait for, queue up back to back for about [`BURST`].
#[derive(Default)]
pub struct Burst {
    /// When the first of the unawaited chunks was queued, and how many there are.
    queued: Option<(Instant, u32)>,
    chunk_time: Option<Duration>,
}

impl Burst {
    fn add(&mut self, started: Instant, backend: &mut dyn Backend) -> Result<()> {
        let (first, count) = self.queued.get_or_insert((started, 0));
        *count += 1;
        if self.chunk_time.is_none_or(|time| time * *count >= BURST) || *count >= 16 {
            backend.wait()?;
            self.chunk_time = Some(first.elapsed() / *count);
            self.queued = None;
        }
        Ok(())
    }
}

impl Scheduler {
    pub(super) fn run(&mut self, mut batch: Batch) -> Result<()> {
        let started = Instant::now();
        self.forward(&batch)?;
        // The step before, if the device ran ahead: this one's draws depend on its tokens.
        // In a pipeline they never do, and it waits here only if it has nothing to send.
        let staged = self.model.stages.is_some();
        let drawn = if !staged || batch.parts.is_empty() { self.commit()? } else { vec![] };
        let guesses = self.speculation.receive(&self.model, &mut self.running)?;
        if batch.parts.is_empty() {
            return Ok(());
        }
        let step = std::mem::take(&mut batch.step);
        let ids = batch.parts.iter().map(|part| self.index(part.id).map(|_| part.id)).collect();
        self.speculation.observe(&self.model, step, ids, &drawn, &guesses)?;
        if staged || batch.parts.iter().any(|part| part.rows > 0) {
            self.burst.queued = None;
            self.read(&batch)?;
            self.sample(batch)
        } else {
            self.burst.add(started, &mut *self.model.backend)
        }
    }

    fn forward(&mut self, batch: &Batch) -> Result<()> {
        for (pool, from, to) in self.memory.copies.drain(..) {
            self.model.backend.copy_page(pool, from, to)?;
            self.speculation.copy_page(pool, from, to)?;
        }
        if batch.parts.is_empty() {
            return Ok(());
        }
        let inputs = if batch.masks.is_empty() { &[] } else { std::slice::from_ref(&batch.masks) };
        self.model.backend.forward(&batch.step, inputs)?;
        // A prompt that has come further may be shared by the sequence that did not fit.
        self.blocked &= !batch.mixed;
        for (part, span) in batch.parts.iter().zip(&batch.step.spans) {
            let Some(index) = self.index(part.id) else { continue };
            let Sequence { tokens, state, draft, checkpoints, prompt_len, shares, .. } =
                &mut self.running[index];
            self.memory.advance(state, span, !draft.is_empty());
            if !*shares || span.position >= *prompt_len {
                continue;
            }
            // Others can use a prompt as soon as it is computed.
            if checkpoints.contains(&state.len) {
                self.memory.checkpoint(tokens, state);
            } else {
                self.memory.cache_pages(tokens, state, state.len.min(*prompt_len));
            }
            for &len in checkpoints.iter().filter(|&&len| len < state.len) {
                self.memory.keep(tokens, len, state.long_rope);
            }
        }
        Ok(())
    }

    /// Hands over the rows of the sequences that read an output.
    fn read(&mut self, batch: &Batch) -> Result<()> {
        let mut outputs = HashMap::new();
        for part in batch.parts.iter().filter(|part| part.rows > 0) {
            let Some(index) = self.index(part.id) else { continue };
            let Purpose::Read(output) = self.running[index].purpose else { continue };
            let (wanted, width) = self.model.layout.output(output)?;
            if let Entry::Vacant(unread) = outputs.entry(wanted) {
                unread.insert(self.model.backend.read(wanted)?);
                self.check_files()?;
            }
            let rows = &outputs[&wanted][part.row * width..][..part.rows * width];
            if rows.iter().fold(false, |bad, value| bad | !value.is_finite()) {
                self.finish(index, Err(not_finite()));
                continue;
            }
            let sequence = &mut self.running[index];
            sequence.outlet.push_rows(rows);
            sequence.unread += part.rows;
            if sequence.unread == sequence.tokens.len() {
                self.finish(index, Ok(Finish::Stop));
            }
        }
        Ok(())
    }

    /// Grammars' masks are computed here, while a GPU is still busy with the forward pass.
    fn sample(&mut self, mut batch: Batch) -> Result<()> {
        let jobs = self.running.iter_mut().filter_map(|sequence| {
            let part = batch.parts.binary_search_by_key(&sequence.id, |part| part.id).ok()?;
            let rows = batch.parts[part].rows;
            (rows > 0).then_some(Job { sequence, rows, draws: Ok(vec![]) })
        });
        let mut jobs: Vec<_> = jobs.collect();
        self.drawing.fill(&mut jobs, &*self.vocabulary);
        let made: Vec<_> = jobs.into_iter().map(|job| job.draws).collect();
        let (mut made, mut draws) = (made.into_iter(), vec![]);
        batch.parts.retain(|part| {
            let index = self.index(part.id).filter(|_| part.rows > 0);
            match index.and_then(|index| Some((index, made.next()?))) {
                Some((index, Ok(own))) if !own.is_empty() => {
                    let sequence = &mut self.running[index];
                    sequence.pending = sequence.generates().then_some(part.row as u32);
                    sequence.checking = std::mem::take(&mut sequence.draft);
                    sequence.keepable = sequence.state.is_deferred().then_some(own.len() - 1);
                    draws.extend(own);
                }
                Some((index, Err(error))) => self.finish(index, Err(error)),
                _ => {}
            }
            let drawn = draws.len() > part.row;
            draws.resize_with(part.row + part.rows, Draw::default);
            drawn
        });
        if batch.parts.is_empty() {
            draws.clear();
        }
        if !draws.is_empty() || self.model.stages.is_some() {
            self.model.backend.sample(&draws)?;
            self.in_flight.push_back(batch);
        }
        self.keep_accepted()
    }

    /// Has the device take recurrent state through the guesses that the latest draws accept.
    fn keep_accepted(&mut self) -> Result<()> {
        let mut kept = vec![];
        for sequence in self.running.iter_mut().filter(|it| it.state.is_deferred()) {
            let guesses = sequence.acceptable();
            kept.extend(sequence.pending.map(|row| Kept { row: row as usize, guesses }));
            self.memory.keep_deferred(&mut sequence.state);
        }
        if kept.is_empty() { Ok(()) } else { self.model.backend.keep(&kept) }
    }
}
