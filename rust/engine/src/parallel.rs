//! Tensor parallelism: backends that each hold a part of every layer, and run each step together.

use std::sync::Arc;

use cuca_graph::{Backend, Draw, Member, Pool, Result, Sampled, Step, Token};

use crate::worker::{Awaited, Worker};

/// The backends sum their results among themselves. Only the main one has the model's inputs, its
/// embeddings and its head.
pub struct Parallel {
    /// Dropped first, which frees any of the others that waits for it.
    main: Box<dyn Backend>,
    others: Vec<Worker>,
}

impl Parallel {
    pub fn new(main: Box<dyn Backend>, others: Vec<Worker>) -> Result<Self> {
        let mut members = Member::group(1 + others.len());
        let joined = others.iter().zip(members.split_off(1));
        let joined = joined.map(|(other, member)| other.submit(|it| it.join(member))).collect();
        let mut parallel = Self { main, others };
        all_of(parallel.main.join(members.remove(0)), joined).map(|()| parallel)
    }

    fn on_others(
        &self,
        work: impl Fn(&mut dyn Backend) -> Result<()> + Clone + Send + 'static,
    ) -> Vec<Awaited<()>> {
        self.others.iter().map(|other| other.submit(work.clone())).collect()
    }
}

/// Where the main backend has failed, another that failed before it is the cause. The rest may be
/// waiting for the main one, so they are not awaited.
fn all_of(main: Result<()>, others: Vec<Awaited<()>>) -> Result<()> {
    match main {
        Ok(()) => others.into_iter().try_for_each(Awaited::wait),
        Err(error) => Err(others.into_iter().find_map(Awaited::failure).unwrap_or(error)),
    }
}

impl Backend for Parallel {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        let mut theirs = step.clone();
        for token in theirs.tokens.iter_mut().filter(|it| matches!(it, Token::Sampled(_))) {
            *token = Token::Id(0);
        }
        let theirs = Arc::new(theirs);
        let others = self.on_others(move |other| other.forward(&theirs, &[]));
        all_of(self.main.forward(step, inputs), others)
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.main.read(output)
    }

    fn wait(&mut self) -> Result<()> {
        let others = self.on_others(|other| other.wait());
        all_of(self.main.wait(), others)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.main.sample(draws)
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.main.collect()
    }

    fn queues_ahead(&self) -> bool {
        self.main.queues_ahead()
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        let others = self.others.iter().filter_map(|other| other.step_tokens(depth));
        others.chain(self.main.step_tokens(depth)).min()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let others = self.on_others(move |other| other.copy_page(pool, from, to));
        all_of(self.main.copy_page(pool, from, to), others)
    }
}
