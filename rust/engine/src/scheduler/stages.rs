//! What only a [`Pipeline`](crate::Pipeline) needs: steps that keep all its stages busy, and a new
//! start when one is lost.

use cuca_graph::{Error, Result};

use super::Scheduler;
use crate::kv::Memory;

/// What a step costs beyond its tokens, such as reading the weights, is about this fraction of a whole one.
const OVERHEAD: usize = 32;
/// A chunk is a multiple of this fraction of a whole step, which products have no remainder of.
const PARTS: usize = 4;

impl Scheduler {
    /// The most sequences that decode in one step, so that each stage has a group of them.
    pub(super) fn group_size(&mut self) -> usize {
        match self.model.stages {
            Some(stages) if !self.speculation.needs_tokens(&self.model, &self.running) => {
                self.running.len().div_ceil(stages)
            }
            _ => usize::MAX,
        }
    }

    /// How many steps may be under way when the next is sent. One more chunk of a prompt waits at the
    /// first stage, which then need not wait for news from the last. A further group of decoding
    /// sequences would only make each group smaller.
    pub(super) fn pipeline_lead(&self) -> Option<usize> {
        let draws = self.in_flight.iter().any(|batch| !batch.parts.is_empty());
        Some(self.model.stages? - usize::from(draws))
    }

    /// The tokens of a step, if it is to have fewer than it could. Filling and draining the pipeline
    /// takes `stages - 1` chunks' time, and each chunk has an overhead: this makes their sum least.
    pub(super) fn chunk_tokens(&self) -> Option<usize> {
        let stages = self.model.stages.filter(|&stages| stages > 1)?;
        let reading = self.running.iter().filter(|sequence| sequence.backlog() > 1);
        let prompts: usize = reading.map(|sequence| sequence.len()).sum();
        let whole = self.model.limits.tokens;
        let best = (prompts.saturating_mul(whole) / (OVERHEAD * (stages - 1))).isqrt();
        (prompts > 0).then(|| best.max(1).next_multiple_of(whole.div_ceil(PARTS)))
    }

    /// After a time with nothing to do. A stage that was lost meanwhile then costs no request.
    pub(super) fn check_stages(&mut self) -> Result<()> {
        let resumes = self.running.is_empty() && !self.waiting.is_empty();
        if !self.model.restarts || !resumes {
            return Ok(());
        }
        self.model.backend.wait().or_else(|error| self.survive(error))
    }

    /// A lost stage ends the sequences that run, and empties the prefix cache. The link brings the
    /// stage back for those that come next. Any other error is handed on.
    pub(super) fn survive(&mut self, error: Error) -> Result<()> {
        if !self.model.restarts || !matches!(error, Error::Device(_)) {
            return Err(error);
        }
        self.in_flight.clear();
        for index in (0..self.running.len()).rev() {
            self.finish(index, Err(error.clone()));
        }
        self.memory = Memory::new(self.model.layout, &self.model.limits);
        Ok(())
    }
}
