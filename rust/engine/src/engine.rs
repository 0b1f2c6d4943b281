//! The worker thread, and the handle through which other threads reach it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use cuca_graph::{Error, Monitor, Result, Stage};

use crate::client::Tally;
use crate::request::Bounds;
use crate::scheduler::{Scheduler, Sequence};
use crate::ticket::connect;
use crate::{Client, Drafter, Layout, Model, Request, Signal, Ticket, Vocabulary, lock};

/// How long the idle thread polls before it sleeps: the next request often follows at once.
const LINGER: Duration = Duration::from_micros(300);
/// Compiling kernels and grammars recurses deeply.
pub(crate) const STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// Requests that may wait.
    pub max_queue: Option<usize>,
    /// The longest draft; 0 is no speculative decoding.
    pub draft_tokens: usize,
    /// Whether drafts are made only as far as they save time.
    pub adaptive_drafts: bool,
}

pub struct Loaded {
    pub model: Model,
    pub drafter: Drafter,
    pub vocabulary: Arc<dyn Vocabulary>,
    /// Fails once a file that the weights come from has changed. It is called in every step.
    pub check_files: Box<dyn Fn() -> Result<()>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Running, or paused for a slow reader.
    pub active: usize,
    pub queued: usize,
    /// In the pages of running requests. The prefix cache has the rest.
    pub kv_tokens_used: usize,
    pub kv_tokens: usize,
    pub drafted: u64,
    pub accepted: u64,
    pub experts: cuca_graph::ExpertUses,
    /// How many can be active as things stand.
    pub capacity: usize,
}

/// How a load is going.
#[derive(Default)]
pub struct Loading {
    /// The latest figures of each stage that has moved.
    pub progress: Vec<(Stage, u64, u64)>,
    pub outcome: Option<Result<()>>,
}

pub(crate) enum Message {
    Submit(Box<Sequence>),
    Cancel(Client, u64),
    Resume(u64),
    Close,
}

pub(crate) struct Shared {
    sender: Sender<Message>,
    /// Requests that have neither ended nor been cancelled.
    pub open: Mutex<Tally>,
    pub stats: Mutex<Stats>,
    loading: Mutex<Loading>,
    load_signal: Signal,
    bounds: OnceLock<Bounds>,
    /// What open requests end with, once the engine is closed or has failed.
    ended: OnceLock<Error>,
    exited: (Mutex<bool>, Condvar),
}

impl Shared {
    pub fn new() -> (Arc<Self>, Receiver<Message>) {
        let (sender, receiver) = channel();
        let shared = Self {
            sender,
            open: Mutex::default(),
            stats: Mutex::default(),
            loading: Mutex::default(),
            load_signal: Signal::default(),
            bounds: OnceLock::new(),
            ended: OnceLock::new(),
            exited: Default::default(),
        };
        (Arc::new(shared), receiver)
    }

    /// A request sent to a thread that has gone is dropped, which ends it.
    pub fn send(&self, message: Message) {
        let _ = self.sender.send(message);
    }

    pub fn why_ended(&self) -> Error {
        let unknown = || Error::Internal("the engine failed while it held the request".into());
        self.ended.get().cloned().unwrap_or_else(unknown)
    }

    fn report(&self, stage: Stage, done: u64, total: u64) -> Result<()> {
        let mut loading = lock(&self.loading);
        loading.progress.retain(|earlier| earlier.0 != stage);
        loading.progress.push((stage, done, total));
        self.load_signal.raise();
        self.ended.get().map_or(Ok(()), |_| Err(Error::Cancelled))
    }

    fn end_load(&self, outcome: Result<()>) {
        lock(&self.loading).outcome.get_or_insert(outcome);
        self.load_signal.raise();
    }
}

/// Dropping it closes the engine, without waiting.
pub struct Engine {
    shared: Arc<Shared>,
    max_queue: Option<usize>,
    next_id: AtomicU64,
}

impl Engine {
    /// Starts the thread, which first runs `load`.
    pub fn start(
        settings: Settings,
        load: impl FnOnce(Monitor) -> Result<Loaded> + Send + 'static,
    ) -> Result<Self> {
        let (shared, receiver) = Shared::new();
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("cuca-engine".into()).stack_size(STACK_BYTES);
        let spawned = thread.spawn(move || work(&theirs, receiver, settings, load));
        spawned.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
        Ok(Self { shared, max_queue: settings.max_queue, next_id: AtomicU64::new(0) })
    }

    /// Waits up to `timeout` for news of the load.
    pub fn loading(&self, timeout: Duration) -> Loading {
        self.shared.load_signal.wait(timeout);
        self.shared.load_signal.lower();
        let mut loading = lock(&self.shared.loading);
        Loading {
            progress: std::mem::take(&mut loading.progress),
            outcome: loading.outcome.clone(),
        }
    }

    pub fn check_open(&self) -> Result<()> {
        match self.shared.ended.get() {
            None => Ok(()),
            Some(closed @ Error::Closed(_)) => Err(closed.clone()),
            Some(cause) => Err(Error::Closed(format!(
                "the model was closed by a failure, and must be loaded again: {cause}"
            ))),
        }
    }

    pub fn submit(&self, request: Request) -> Result<Ticket> {
        self.check_open()?;
        let not_loaded = || Error::Internal("the model is not loaded yet".into());
        let bounds = self.shared.bounds.get().ok_or_else(not_loaded)?;
        request.check(bounds)?;
        let queue = self.max_queue.unwrap_or(usize::MAX);
        let room = queue.saturating_add(lock(&self.shared.stats).capacity);
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let busy = || Error::Busy(format!("the model is busy, and max_queue ({queue}) is reached"));
        let (ticket, outlet) = connect(id, &request, room, &self.shared).ok_or_else(busy)?;
        self.shared.send(Message::Submit(Box::new(Sequence::new(id, request, bounds, outlet))));
        Ok(ticket)
    }

    /// Once the model is loaded.
    pub fn layout(&self) -> Option<Layout> {
        self.shared.bounds.get().map(|bounds| bounds.layout)
    }

    pub fn stats(&self) -> Stats {
        let stats = *lock(&self.shared.stats);
        let queued = lock(&self.shared.open).total().saturating_sub(stats.active);
        Stats { queued, ..stats }
    }

    /// Ends a load or all requests, within a step.
    pub fn close(&self) {
        self.shared.ended.get_or_init(|| Error::Closed("the model is closed".into()));
        self.shared.send(Message::Close);
    }

    /// Whether the thread has given its memory back within `timeout`.
    pub fn join(&self, timeout: Duration) -> bool {
        let (exited, changed) = &self.shared.exited;
        let waited = changed.wait_timeout_while(lock(exited), timeout, |exited| !*exited);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

fn work(
    shared: &Arc<Shared>,
    receiver: Receiver<Message>,
    settings: Settings,
    load: impl FnOnce(Monitor) -> Result<Loaded>,
) {
    let panicked = |message| Error::Internal(format!("the engine failed: {message}"));
    // Kept outside the closure, so that a panic's cause is recorded before requests are dropped.
    let mut kept = None;
    let result = Error::catch(panicked, || {
        let loaded = load(&|stage, done, total| shared.report(stage, done, total))?;
        let scheduler = kept.insert(Scheduler::new(loaded, settings, shared.clone()));
        scheduler.check_files()?;
        shared.bounds.get_or_init(|| scheduler.model.bounds());
        scheduler.publish();
        shared.end_load(Ok(()));
        serve(scheduler, &receiver)
    });
    if let Err(error) = result {
        // A file that has changed explains whatever else went wrong.
        let changed = kept.as_ref().and_then(|scheduler| scheduler.check_files().err());
        shared.ended.get_or_init(|| changed.unwrap_or(error));
    }
    let mut stats = lock(&shared.stats);
    (stats.active, stats.kv_tokens_used) = (0, 0);
    drop(stats);
    // A failed device may panic again as it is dropped; there is nothing more to report then.
    let _ = Error::catch(panicked, || {
        drop((receiver, kept));
        Ok(())
    });
    trim_heap();
    shared.end_load(Err(shared.why_ended()));
    *lock(&shared.exited.0) = true;
    shared.exited.1.notify_all();
}

/// glibc keeps what was freed for later use, which after a model is far more than is likely to be.
fn trim_heap() {
    // SAFETY: it has no preconditions, and touches only free memory.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

fn serve(scheduler: &mut Scheduler, receiver: &Receiver<Message>) -> Result<()> {
    loop {
        let first = scheduler.is_idle().then(|| await_message(receiver));
        for message in first.into_iter().chain(receiver.try_iter()) {
            if !scheduler.handle(message) {
                return Ok(());
            }
        }
        scheduler.step()?;
    }
}

fn await_message(receiver: &Receiver<Message>) -> Message {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        if let Ok(message) = receiver.try_recv() {
            return message;
        }
        std::thread::yield_now();
    }
    receiver.recv().unwrap_or(Message::Close)
}

impl Scheduler {
    /// False if it is time to close.
    pub(crate) fn handle(&mut self, message: Message) -> bool {
        match message {
            Message::Submit(sequence) => self.submit(*sequence),
            Message::Cancel(client, id) => self.cancel(&client, id),
            Message::Resume(id) => self.resume(id),
            Message::Close => return false,
        }
        true
    }
}
