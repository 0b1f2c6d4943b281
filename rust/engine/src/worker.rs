//! A backend on a thread of its own, so that several devices can be kept busy at once.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use cuca_graph::{Backend, Error, ExpertUses, Monitor, Result, receive_promptly};

use crate::engine::STACK_BYTES;
use crate::lock;

/// Makes a backend, on the thread that will use it.
pub type Opener = Box<dyn FnOnce(Monitor) -> Result<Box<dyn Backend>> + Send>;

/// Whether it went well.
type Task = Box<dyn FnOnce(&mut dyn Backend) -> bool + Send>;

/// It does its tasks in order. After one has failed it drops the backend, and does no more.
pub struct Worker {
    tasks: Option<Sender<Task>>,
    thread: Option<JoinHandle<()>>,
    /// [`Backend::step_tokens`], at each power of two.
    pace: Vec<Option<usize>>,
    /// As of its latest task.
    uses: Arc<Mutex<ExpertUses>>,
}

/// The result of a task, once it is done.
pub struct Awaited<T>(Receiver<Result<T>>);

impl<T> Awaited<T> {
    pub fn wait(self) -> Result<T> {
        let ended = || Err(Error::Device("a GPU of the split has failed earlier".into()));
        receive_promptly(&self.0).unwrap_or_else(ended)
    }

    /// Its error, if it has failed already.
    pub fn failure(self) -> Option<Error> {
        self.0.try_recv().ok()?.err()
    }
}

impl Worker {
    /// Returns once the backend is open. `monitor` is called on this thread.
    pub fn start(open: Opener, monitor: Monitor) -> Result<Self> {
        let ((tasks, queue), (progress, news), (report, opened)) =
            (channel::<Task>(), channel(), channel());
        let refusal = Arc::new(OnceLock::<Error>::new());
        let refused = refusal.clone();
        let serve = move || {
            let relay = move |stage, done, total| {
                let _ = progress.send((stage, done, total));
                refused.get().cloned().map_or(Ok(()), Err)
            };
            let outcome = Error::catch(Error::Device, || open(&relay));
            drop(relay);
            let mut backend = match outcome {
                Ok(backend) => backend,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _ = report.send(Ok((0..31).map(|power| backend.step_tokens(1 << power)).collect()));
            while receive_promptly(&queue).is_some_and(|task| task(&mut *backend)) {}
        };
        let thread = thread::Builder::new().name("cuca-device".into()).stack_size(STACK_BYTES);
        let unstarted = |error| Error::Internal(format!("cannot start a thread: {error}"));
        let thread = thread.spawn(serve).map_err(unstarted)?;
        let mut worker =
            Self { tasks: Some(tasks), thread: Some(thread), pace: vec![], uses: Arc::default() };
        for (stage, done, total) in news {
            if let Err(error) = monitor(stage, done, total) {
                refusal.get_or_init(|| error);
            }
        }
        worker.pace = Awaited(opened).wait()?;
        refusal.get().cloned().map_or(Ok(worker), Err)
    }

    /// Returns at once.
    pub fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Backend) -> Result<T> + Send + 'static,
    ) -> Awaited<T> {
        let ((sender, receiver), uses) = (channel(), self.uses.clone());
        let task: Task = Box::new(move |backend| {
            let result = Error::catch(Error::Internal, || work(backend));
            *lock(&uses) = backend.expert_uses();
            let went_well = result.is_ok();
            let _ = sender.send(result);
            went_well
        });
        // A task that cannot be sent is dropped, which ends the wait for it.
        let _ = self.tasks.as_ref().map(|tasks| tasks.send(task));
        Awaited(receiver)
    }

    pub fn expert_uses(&self) -> ExpertUses {
        *lock(&self.uses)
    }

    /// As [`Backend::step_tokens`], for the next power of two.
    pub fn step_tokens(&self, depth: usize) -> Option<usize> {
        *self.pace.get(depth.next_power_of_two().ilog2() as usize)?
    }
}

impl Drop for Worker {
    /// Waits until the device has its memory back.
    fn drop(&mut self) {
        self.tasks = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
