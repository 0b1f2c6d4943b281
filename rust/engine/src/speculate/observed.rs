//! The model's latest step, for a proposer that runs on its hidden states. A round that is queued
//! behind the step has those lent. Any that are left are read, and no step waits for that.

use cuca_graph::{Backend, Later, Result, Row, Rows, Span, Step};

use super::Round;
use super::proposer::Wanted;
use super::unwritten::Run;
use crate::Model;

/// One of the model's outputs, and the rows that it has.
pub type Source = (usize, Rows);

pub struct Observed {
    /// The spans that are not taken yet. Each has the rows of each source, as if they were lent.
    runs: Vec<Run>,
    /// Each source's output, and its number of rows.
    outputs: Vec<(usize, usize)>,
    reads: Vec<Later>,
    /// The most tokens that any step may have.
    pub most: usize,
}

impl Observed {
    /// `step` is the latest of `model`. `ids` are those of its spans' sequences that still run.
    pub fn new(model: &Model, sources: &[Source], step: Step, ids: Vec<Option<u64>>) -> Self {
        let mut outputs: Vec<_> = sources.iter().map(|&(output, _)| (output, 0)).collect();
        let mut tokens = step.tokens.into_iter();
        let runs = step.spans.into_iter().zip(ids).map(|(span, sequence)| {
            let rows = outputs.iter_mut().enumerate().map(|(output, (_, end))| {
                let first = std::mem::replace(end, *end + span.positions(sources[output].1).len());
                (first..*end).map(|row| Row::Lent { output, row }).collect()
            });
            let (rows, tokens) = (rows.collect(), tokens.by_ref().take(span.len).collect());
            Run { sequence, span: Span { deferred: false, ..span }, tokens, rows }
        });
        Self { runs: runs.collect(), outputs, reads: vec![], most: model.limits.tokens }
    }

    pub fn has(&self, id: u64) -> bool {
        self.runs.iter().any(|run| run.sequence == Some(id))
    }

    /// Takes out the spans of `wanted`, which are in the order of their ids, if the `proposer` can
    /// borrow their rows.
    pub fn lend(
        &mut self,
        round: &mut Round,
        proposer: &mut dyn Backend,
        wanted: &[Wanted],
    ) -> Result<Option<Vec<Run>>> {
        let outputs: Vec<_> = self.outputs.iter().map(|(output, _)| *output).collect();
        let lent = !wanted.is_empty() && round.lend(proposer, &outputs, round.model.vocabulary)?;
        let is_wanted = |id| wanted.binary_search_by_key(&id, |(it, _)| it.id).is_ok();
        Ok(lent
            .then(|| self.runs.extract_if(.., |it| it.sequence.is_some_and(is_wanted)).collect()))
    }

    /// Queues the read of what is left, once. It must come before the model's next step.
    pub fn read(&mut self, model: &mut Model) -> Result<()> {
        if self.reads.is_empty() && !self.runs.is_empty() {
            let reads = self.outputs.iter().map(|&(output, _)| model.backend.read_later(output));
            self.reads = reads.collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Waits for that read, and gives the spans with the host's rows.
    pub fn wait(mut self) -> Result<Vec<Run>> {
        let read = self.reads.into_iter().map(|later| later()).collect::<Result<Vec<_>>>()?;
        for place in self.runs.iter_mut().flat_map(|run| run.rows.iter_mut().flatten()) {
            if let Row::Lent { output, row } = *place {
                let width = read[output].len() / self.outputs[output].1;
                *place = Row::Host(read[output][row * width..][..width].into());
            }
        }
        Ok(self.runs)
    }

    pub fn forget(&mut self, id: u64) {
        self.runs.iter_mut().for_each(|run| run.forget(id));
    }
}
