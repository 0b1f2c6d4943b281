//! Pipelines. The property test runs on them too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use cuca_graph::{Backend, Error, Graph, Monitor, Pool, Result, Sampled, Stage, Step};

use super::*;
use crate::{Answer, Ask, Job, Link, Partition, Pipeline};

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
        self.scheduler.model.restarts = true;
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
            let full =
                depths.iter().filter(|&&depth| depth == stages + usize::from(reply == 1)).count();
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

/// An early stage. It counts the steps that it begins, and ends none until `other` has begun two.
struct Meeting {
    own: Arc<AtomicUsize>,
    other: Option<Arc<AtomicUsize>>,
}

impl Backend for Meeting {
    fn forward(&mut self, _: &Step, _: &[Vec<f32>]) -> Result<()> {
        self.own.fetch_add(1, Ordering::Relaxed);
        let start = Instant::now();
        while self.other.as_ref().is_some_and(|begun| begun.load(Ordering::Relaxed) < 2) {
            assert!(start.elapsed() < Duration::from_secs(60), "the stages work in turn");
            std::thread::yield_now();
        }
        Ok(())
    }

    fn read(&mut self, _: usize) -> Result<Vec<f32>> {
        unreachable!("it has no outputs")
    }

    fn sample(&mut self, _: &[Draw]) -> Result<()> {
        unreachable!("it is not the last")
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        unreachable!("it is not the last")
    }

    fn copy_page(&mut self, _: Pool, _: u32, _: u32) -> Result<()> {
        Ok(())
    }
}

fn partition(open: impl FnOnce(Monitor) -> Result<Box<dyn Backend>> + Send + 'static) -> Partition {
    let (values, weights, constants, caches, recurrences, nodes, inputs, outputs) =
        Default::default();
    let graph = Graph { values, weights, constants, caches, recurrences, nodes, inputs, outputs };
    Partition { graph, open: Box::new(|_, monitor| open(monitor)) }
}

#[test]
fn local_stages_work_at_once_and_end_with_the_first_that_fails() {
    let mut rig = Rig::new(PLAIN, ROOMY, false, Drafts::None);
    let (work, own) = (rig.work.clone(), Arc::<AtomicUsize>::default());
    let other = Some(own.clone());
    let partitions = vec![
        partition(|_| Ok(Box::new(Meeting { own, other: None }))),
        partition(|_| Ok(Box::new(Meeting { own: Arc::default(), other }))),
        partition(move |_| Ok(fake::model(PLAIN, ROOMY, false, &work).backend)),
    ];
    let Model { layout, vocabulary, .. } = rig.scheduler.model;
    let model = Model::open(partitions, ROOMY, vocabulary, true, &|_, _, _| Ok(())).unwrap();
    rig.scheduler.model = Model { layout, ..model };
    rig.run(&Random(1).tokens(500), greedy(20));

    let _ticket = rig.submit(generate(vec![fake::FAULT], greedy(2)));
    rig.receiver.try_iter().for_each(|message| assert!(rig.scheduler.handle(message)));
    let failure = (0..9).find_map(|_| rig.scheduler.step().err());
    assert_eq!(failure, Some(Error::Device("the device was lost".into())));
}

#[test]
fn the_load_of_a_local_stage_can_be_cancelled() {
    let endless = partition(|monitor| {
        loop {
            monitor(Stage::Upload, 0, 1)?;
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let opened = Model::open(vec![endless], ROOMY, 1, true, &|_, _, _| Err(Error::Cancelled));
    assert_eq!(opened.err(), Some(Error::Cancelled));
}
