//! Pipelines. The property test runs on them too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use cuca_graph::{Backend, Error, Result};

use super::*;
use crate::{Answer, Ask, Job, Link, Pipeline};

#[derive(Default)]
pub struct Wire {
    jobs: VecDeque<(Job, Vec<Vec<f32>>, Ask)>,
    /// How many jobs were under way at each wait.
    depths: Vec<usize>,
    /// What takes the stage's place at the next wait, which then fails.
    restarted: Option<Box<dyn Backend>>,
}

/// It does a job as late as it can.
struct Lazy(Box<dyn Backend>, Rc<RefCell<Wire>>);

impl Link for Lazy {
    fn send(&mut self, job: Job, inputs: Vec<Vec<f32>>, ask: Ask) {
        self.1.borrow_mut().jobs.push_back((job, inputs, ask));
    }

    fn receive(&mut self) -> Result<Answer> {
        let wire = &mut *self.1.borrow_mut();
        if let Some(stage) = wire.restarted.take() {
            self.0 = stage;
            wire.jobs.clear();
            return Err(Error::Device("lost".into()));
        }
        wire.depths.push(wire.jobs.len());
        let (job, inputs, ask) = wire.jobs.pop_front().unwrap();
        job.answer(&mut *self.0, &inputs, &ask)
    }
}

impl Rig {
    fn new_stage(&self) -> Box<dyn Backend> {
        let Model { layout, limits, .. } = self.scheduler.model;
        fake::model(layout, limits, false, &self.work).backend
    }

    pub fn put_on_stages(&mut self, stages: usize) -> Rc<RefCell<Wire>> {
        let wire = Rc::<RefCell<Wire>>::default();
        let pipeline = Pipeline::new(Lazy(self.new_stage(), wire.clone()));
        self.scheduler.model.backend = Box::new(pipeline);
        self.scheduler.model.stages = Some(stages);
        wire
    }
}

#[test]
fn chunks_and_groups_fill_every_stage() {
    // One long prompt, then many short ones with long replies.
    for (requests, prompt, reply) in [(1, 1000, 1), (4, 3, 100)] {
        for stages in [2, 4] {
            let mut rig = Rig::new(PLAIN, ROOMY, false, Drafts::None);
            let wire = rig.put_on_stages(stages);
            let submit = |seed| rig.submit(generate(Random(seed).tokens(prompt), greedy(reply)));
            let _tickets: Vec<_> = (0..requests).map(submit).collect();
            rig.settle();
            let depths = &wire.borrow().depths;
            let full = depths.iter().filter(|&&depth| depth == stages).count();
            assert!(full + 2 * stages >= depths.len() && full > 10, "{depths:?}");
        }
    }
}

#[test]
fn a_lost_stage_ends_only_the_requests_that_run() {
    for layout in LAYOUTS {
        let mut rig = Rig::new(layout, ROOMY, false, Drafts::None);
        let (wire, prompt) = (rig.put_on_stages(2), Random(1).tokens(150));
        let ticket = rig.submit(generate(prompt.clone(), greedy(200)));
        (0..30).for_each(|_| rig.step());
        wire.borrow_mut().restarted = Some(rig.new_stage());
        rig.settle();
        assert_eq!(ticket.take().outcome, Some(Err(Error::Device("lost".into()))));
        assert_eq!(rig.run(&prompt, greedy(5)).cached_tokens, 0);
        wire.borrow_mut().restarted = Some(rig.new_stage());
        assert_eq!(rig.run(&prompt, greedy(5)).cached_tokens, 0);
    }
}
