//! The model's latest step, for a proposer that runs on its hidden states. Those are read behind the
//! step, which need not wait for them. A round that is queued before they arrive has them lent.

use cuca_graph::{Backend, Later, Result, Row, Rows, Span, Step};

use super::Round;
use super::proposer::Wanted;
use super::unwritten::Run;
use crate::Model;
use crate::scheduler::Sequence;

/// One of the model's outputs, and the rows that it has.
pub type Source = (usize, Rows);

/// A span of the step. Its run's rows are those of each source.
pub struct Seen {
    pub run: Run,
    /// How many of its first tokens the proposer has K/V for already.
    pub written: usize,
}

pub struct Observed {
    /// With no rows yet.
    spans: Vec<Seen>,
    sources: Vec<Source>,
    outputs: Vec<Later>,
    /// The most tokens that any step may have.
    pub most: usize,
}

impl Observed {
    /// `step` is the latest of `model`. `ids` are those of its spans' sequences that still run.
    pub fn new(
        model: &mut Model,
        sources: Vec<Source>,
        step: Step,
        ids: Vec<Option<u64>>,
    ) -> Result<Self> {
        let outputs = sources.iter().map(|&(output, _)| model.backend.read_later(output));
        let (outputs, mut tokens) = (outputs.collect::<Result<_>>()?, step.tokens.into_iter());
        let spans = step.spans.into_iter().zip(ids).map(|(span, sequence)| {
            let tokens = tokens.by_ref().take(span.len).collect();
            let span = Span { deferred: false, ..span };
            Seen { run: Run { sequence, span, tokens, rows: vec![] }, written: 0 }
        });
        Ok(Self { spans: spans.collect(), sources, outputs, most: model.limits.tokens })
    }

    /// Whether it draws the next token of `sequence`.
    pub fn draws_for(&self, sequence: &Sequence) -> bool {
        let is_own = |seen: &Seen| seen.run.sequence == Some(sequence.id);
        sequence.pending.is_some() && self.spans.iter().any(is_own)
    }

    /// Waits for its rows.
    pub fn wait(mut self) -> Result<Vec<Seen>> {
        for (later, (_, kind)) in self.outputs.into_iter().zip(self.sources) {
            let (floats, count) = (later()?, |seen: &Seen| seen.run.span.positions(kind).len());
            let width = floats.len().checked_div(self.spans.iter().map(count).sum()).unwrap_or(1);
            let mut rows = floats.chunks_exact(width).map(|row| Row::Host(row.into()));
            for seen in &mut self.spans {
                let own = rows.by_ref().take(count(seen)).collect();
                seen.run.rows.push(own);
            }
        }
        Ok(self.spans)
    }

    /// Gives the span of each of `wanted`, with rows that are lent to the `proposer`, if it can reach
    /// them. Both are in the order of their ids. Those spans then count as written.
    pub fn lend(
        &mut self,
        round: &mut Round,
        proposer: &mut dyn Backend,
        wanted: &[Wanted],
    ) -> Result<Option<Vec<Run>>> {
        let outputs: Vec<_> = self.sources.iter().map(|(output, _)| *output).collect();
        if wanted.is_empty() || !round.lend(proposer, &outputs, round.model.vocabulary)? {
            return Ok(None);
        }
        let is_wanted = |id| wanted.binary_search_by_key(&id, |(it, _)| it.id).is_ok();
        let (mut runs, mut ends) = (vec![], vec![0; outputs.len()]);
        for Seen { run, written } in &mut self.spans {
            let rows = self.sources.iter().enumerate().map(|(output, (_, kind))| {
                let first = ends[output];
                ends[output] += run.span.positions(*kind).len();
                (first..ends[output]).map(|row| Row::Lent { output, row }).collect()
            });
            let rows = rows.collect();
            if run.sequence.is_some_and(is_wanted) {
                *written = run.span.len;
                runs.push(Run { rows, ..run.clone() });
            }
        }
        Ok(Some(runs))
    }

    pub fn forget(&mut self, id: u64) {
        self.spans.iter_mut().for_each(|seen| seen.run.forget(id));
    }
}
