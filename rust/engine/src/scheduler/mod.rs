//! The engine's loop. Each step has three parts:
//! 1. *schedule*: admit waiting sequences, and share out the step's tokens among those that run;
//! 2. *run*: queue the forward pass, and the draws from its logits;
//! 3. *commit*: give the drawn tokens to their sequences, and end those that are done.
//!
//! A GPU runs one step ahead: a step is committed only after the next one's forward pass is queued.
//! A pipeline has a step under way for each of its stages.

mod admission;
mod commit;
mod draws;
mod flow;
mod queue;
mod run;
mod schedule;
mod sequence;
mod stages;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use cuca_graph::{PAGE, Result, Step};

use self::draws::Drawing;
pub use self::flow::{Flow, quiet_time};
use self::queue::Queue;
use self::run::Burst;
pub use self::sequence::Sequence;
use crate::engine::Shared;
use crate::kv::{FULL, Memory, WINDOWED};
use crate::speculate::{Lap, Speculation};
use crate::{Loaded, Model, Settings, Stats, Vocabulary, lock};

/// A sequence's output rows in a step.
struct Part {
    id: u64,
    row: usize,
    rows: usize,
}

/// What one step computes.
struct Batch {
    step: Step,
    /// One for each span.
    parts: Vec<Part>,
    /// A row of the model's masks for each token.
    masks: Vec<f32>,
    /// Whether it holds more than decoding, so that its time says nothing about drafts.
    mixed: bool,
    /// When its scheduling began, and the tokens that it got.
    began: Instant,
    tokens: usize,
    /// What is known of it before it has run.
    lap: Lap,
}

impl Batch {
    fn new() -> Self {
        let (step, parts, masks, lap) = Default::default();
        Self { step, parts, masks, mixed: false, began: Instant::now(), tokens: 0, lap }
    }
}

pub struct Scheduler {
    /// Dropped before the model, whose outputs it may be reading.
    pub speculation: Speculation,
    pub model: Model,
    pub memory: Memory,
    pub shared: Arc<Shared>,
    vocabulary: Arc<dyn Vocabulary>,
    check_files: Box<dyn Fn() -> Result<()>>,
    /// In the order of their ids.
    running: Vec<Sequence>,
    waiting: Queue,
    /// Streams whose readers have fallen behind, by id.
    paused: BTreeMap<u64, Sequence>,
    /// Those whose callers are yet to be told.
    finished: Vec<Sequence>,
    /// The next that waits did not fit, and nothing has changed since.
    blocked: bool,
    /// The steps whose draws are not yet committed, the oldest first.
    in_flight: VecDeque<Batch>,
    burst: Burst,
    flow: Flow,
    drawing: Drawing,
}

impl Scheduler {
    pub fn new(loaded: Loaded, settings: Settings, shared: Arc<Shared>) -> Self {
        let Loaded { model, drafter, vocabulary, check_files } = loaded;
        Self {
            memory: Memory::new(model.layout, &model.limits),
            speculation: Speculation::new(drafter, settings),
            model,
            shared,
            vocabulary,
            check_files,
            running: vec![],
            waiting: Queue::default(),
            paused: BTreeMap::new(),
            finished: vec![],
            blocked: false,
            in_flight: VecDeque::new(),
            burst: Burst::default(),
            flow: Flow::default(),
            drawing: Drawing::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// An error is the backend's or a file's, and the model's state is unknown after it.
    pub fn step(&mut self) -> Result<()> {
        self.check_stages()?;
        self.advance().or_else(|error| self.survive(error))?;
        self.publish();
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        let batch = self.schedule()?;
        self.run(batch)?;
        let lead = self.lead();
        while self.in_flight.len() > lead {
            self.commit()?;
        }
        Ok(())
    }

    /// How many steps' tokens may still be unknown when the next is queued.
    fn lead(&mut self) -> usize {
        let ahead = usize::from(self.model.backend.queues_ahead());
        let most = self.pipeline_lead().unwrap_or(ahead).min(self.in_flight.len());
        if most == 0 || self.speculation.needs_tokens(&self.model, &self.running) {
            0
        } else {
            most
        }
    }

    /// Fails if a file that the weights come from has changed. Results reach a caller only after it.
    pub fn check_files(&self) -> Result<()> {
        (self.check_files)()
    }

    /// Where a sequence is among those that run.
    fn index(&self, id: u64) -> Option<usize> {
        self.running.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    /// Updates the figures, and only then tells callers that their requests have ended.
    pub fn publish(&mut self) {
        let pool = if self.model.layout.paged { FULL } else { WINDOWED };
        let states = self.running.iter().map(|sequence| &sequence.state);
        let capacity = if self.blocked { self.running.len() } else { self.capacity() };
        self.finished.iter().for_each(|sequence| sequence.outlet.dismiss());
        *lock(&self.shared.stats) = Stats {
            active: self.running.len() + self.paused.len(),
            queued: 0,
            kv_tokens_used: self.memory.distinct(pool, states) * PAGE,
            kv_tokens: self.memory.pools[pool].size() * PAGE,
            drafted: self.speculation.drafted,
            accepted: self.speculation.accepted,
            experts: self.model.backend.expert_uses(),
            capacity: self.paused.len() + capacity,
        };
        self.finished.clear();
    }
}
