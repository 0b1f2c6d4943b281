//! A model whose layers are on *stages*, each of which may be working on another step.
//!
//! Every stage does every [`Job`], in the order that they were sent. So pages and slots are read
//! and written in the same order as on one device, however many steps are under way.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use cuca_graph::{Backend, Draw, Error, ExpertUses, Pool, Result, Sampled, Step};
use serde::{Deserialize, Serialize};

use crate::worker::{Awaited, Worker};

/// What every stage does.
#[derive(Default, Deserialize, Serialize)]
pub struct Job {
    /// Pages to copy first: the pool, from and to.
    copies: Vec<(Pool, u32, u32)>,
    step: Option<Step>,
}

/// What the last stage then gives, of the latest step.
#[derive(Deserialize, Serialize)]
pub enum Ask {
    Read(usize),
    /// With no draws, it only waits.
    Sample(Vec<Draw>),
}

#[derive(Default)]
pub struct Answer {
    /// The output that was read. From an earlier stage, each of the next one's inputs.
    pub rows: Vec<Vec<f32>>,
    pub sampled: Vec<Sampled>,
}

impl Job {
    fn start(&self, stage: &mut dyn Backend, inputs: &[Vec<f32>]) -> Result<()> {
        self.copies.iter().try_for_each(|&(pool, from, to)| stage.copy_page(pool, from, to))?;
        self.step.as_ref().map_or(Ok(()), |step| stage.forward(step, inputs))
    }

    /// On a stage before the last, whose graph has so many `outputs`.
    pub fn hand_on(
        &self,
        stage: &mut dyn Backend,
        inputs: &[Vec<f32>],
        outputs: usize,
    ) -> Result<Answer> {
        self.start(stage, inputs)?;
        let outputs = if self.step.is_some() { outputs } else { 0 };
        let rows = (0..outputs).map(|output| stage.read(output)).collect::<Result<_>>()?;
        Ok(Answer { rows, sampled: vec![] })
    }

    /// On the last stage.
    pub fn answer(
        &self,
        stage: &mut dyn Backend,
        inputs: &[Vec<f32>],
        ask: &Ask,
    ) -> Result<Answer> {
        self.start(stage, inputs)?;
        let mut answer = Answer::default();
        match ask {
            &Ask::Read(output) => answer.rows.push(stage.read(output)?),
            Ask::Sample(draws) if draws.is_empty() => stage.wait()?,
            Ask::Sample(draws) => {
                stage.sample(draws)?;
                answer.sampled = stage.collect()?;
            }
        }
        Ok(answer)
    }
}

/// The way to the stages and back.
pub trait Link {
    /// Returns at once. `inputs` are the first stage's.
    fn send(&mut self, job: Job, inputs: Vec<Vec<f32>>, ask: Ask);

    /// Waits for the answer to the oldest job. An error stands for all that were sent, and means
    /// that the stages remember nothing.
    fn receive(&mut self) -> Result<Answer>;

    /// As [`Backend::step_tokens`], for the slowest stage.
    fn step_tokens(&self, _depth: usize) -> Option<usize> {
        None
    }

    fn expert_uses(&self) -> ExpertUses {
        ExpertUses::default()
    }
}

/// Stages in this process: the GPUs of a split by layer.
pub(crate) struct Threads {
    /// Each with the number of its outputs.
    earlier: Vec<(Worker, usize)>,
    last: Worker,
    under_way: VecDeque<Awaited<Answer>>,
}

impl Threads {
    pub fn new(earlier: Vec<(Worker, usize)>, last: Worker) -> Self {
        Self { earlier, last, under_way: VecDeque::new() }
    }
}

/// A stage's inputs: the model's, or the answer of the stage before.
enum Inputs {
    Given(Vec<Vec<f32>>),
    Awaited(Awaited<Answer>),
}

impl Inputs {
    fn wait(self) -> Result<Vec<Vec<f32>>> {
        match self {
            Self::Given(rows) => Ok(rows),
            Self::Awaited(answer) => Ok(answer.wait()?.rows),
        }
    }
}

impl Link for Threads {
    fn send(&mut self, job: Job, inputs: Vec<Vec<f32>>, ask: Ask) {
        let (job, mut inputs) = (Arc::new(job), Inputs::Given(inputs));
        for (worker, outputs) in &self.earlier {
            let (job, outputs) = (job.clone(), *outputs);
            let handed = worker.submit(move |stage| job.hand_on(stage, &inputs.wait()?, outputs));
            inputs = Inputs::Awaited(handed);
        }
        let answer = self.last.submit(move |stage| job.answer(stage, &inputs.wait()?, &ask));
        self.under_way.push_back(answer);
    }

    fn receive(&mut self) -> Result<Answer> {
        self.under_way.pop_front().ok_or(Error::Internal("no job is under way".into()))?.wait()
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        let workers = self.earlier.iter().map(|(worker, _)| worker).chain([&self.last]);
        workers.filter_map(|worker| worker.step_tokens(depth)).min()
    }

    fn expert_uses(&self) -> ExpertUses {
        let workers = self.earlier.iter().map(|(worker, _)| worker).chain([&self.last]);
        workers.map(Worker::expert_uses).sum()
    }
}

/// Its calls differ from one device's. Each `forward` needs a `sample`, if only of no draws, and has
/// no [`Token::Sampled`](cuca_graph::Token). Several may be uncollected: `collect` gives the oldest.
pub struct Pipeline<L> {
    link: L,
    /// What is not sent yet.
    job: Job,
    inputs: Vec<Vec<f32>>,
    unanswered: usize,
    /// Of the uncollected draws, those that came in on the way to a later answer.
    drawn: VecDeque<Vec<Sampled>>,
}

impl<L: Link> Pipeline<L> {
    pub fn new(link: L) -> Self {
        Self { link, job: Job::default(), inputs: vec![], unanswered: 0, drawn: VecDeque::new() }
    }

    fn send(&mut self, ask: Ask) {
        self.link.send(take(&mut self.job), take(&mut self.inputs), ask);
        self.unanswered += 1;
    }

    fn receive(&mut self) -> Result<Answer> {
        self.unanswered -= 1;
        self.link.receive().inspect_err(|_| {
            (self.job, self.unanswered) = (Job::default(), 0);
            self.drawn.clear();
        })
    }

    /// Waits for all that is under way, and then for this.
    fn ask(&mut self, ask: Ask) -> Result<Answer> {
        self.send(ask);
        while self.unanswered > 1 {
            let earlier = self.receive()?;
            self.drawn.push_back(earlier.sampled);
        }
        self.receive()
    }
}

impl<L: Link> Backend for Pipeline<L> {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        (self.job.step, self.inputs) = (Some(step.clone()), inputs.to_vec());
        Ok(())
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        Ok(self.ask(Ask::Read(output))?.rows.pop().unwrap_or_default())
    }

    fn wait(&mut self) -> Result<()> {
        self.ask(Ask::Sample(vec![])).map(drop)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.send(Ask::Sample(draws.to_vec()));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.drawn.pop_front().map_or_else(|| Ok(self.receive()?.sampled), Ok)
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        self.link.step_tokens(depth)
    }

    fn expert_uses(&self) -> ExpertUses {
        self.link.expert_uses()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.job.copies.push((pool, from, to));
        Ok(())
    }
}
