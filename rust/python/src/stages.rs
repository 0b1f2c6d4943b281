//! Both ends of a pipeline, whose jobs Python carries: `_native.Relay` beside the engine, and
//! `_native.run_stage` in each worker. They exchange plain Python data.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cuca_engine::{Answer, Ask, Job, Link};
use cuca_graph::as_bytes::AsBytes;
use cuca_graph::{Error, Result, Sampled};
use pyo3::prelude::*;
use pythonize::pythonize;
use serde::{Deserialize, Serialize};

use crate::errors::guard;
use crate::gguf::Gguf;
use crate::graph::read;
use crate::runner::Runner;

/// How long a closing engine waits for Python to end the workers.
const FAREWELL: Duration = Duration::from_secs(5);

/// What goes into a stage, or comes out of one.
#[derive(Deserialize, Serialize)]
struct Carried {
    rows: Vec<AsBytes<f32>>,
    sampled: Vec<Sampled>,
}

impl From<Answer> for Carried {
    fn from(Answer { rows, sampled }: Answer) -> Self {
        Self { rows: rows.into_iter().map(AsBytes).collect(), sampled }
    }
}

impl From<Carried> for Answer {
    fn from(Carried { rows, sampled }: Carried) -> Self {
        Self { rows: rows.into_iter().map(|rows| rows.0).collect(), sampled }
    }
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Order {
    Send { job: Job, inputs: Carried, ask: Ask },
    Receive,
    Close,
}

/// The engine's end of a [`Relay`].
pub struct Relayed {
    pub stages: usize,
    orders: Sender<Order>,
    answers: Receiver<Result<Answer>>,
}

impl Link for Relayed {
    // Where Python has stopped listening, `receive` finds its other channel closed too.
    fn send(&mut self, job: Job, rows: Vec<Vec<f32>>, ask: Ask) {
        let inputs = Answer { rows, sampled: vec![] }.into();
        let _ = self.orders.send(Order::Send { job, inputs, ask });
    }

    fn receive(&mut self) -> Result<Answer> {
        let _ = self.orders.send(Order::Receive);
        self.answers.recv().map_err(|_| Error::Closed("the model's stages have ended".into()))?
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        let _ = self.orders.send(Order::Close);
        let _ = self.answers.recv_timeout(FAREWELL);
    }
}

/// A thread of Python's takes the engine's orders from it, so that the engine needs no GIL.
#[pyclass(frozen)]
pub struct Relay {
    /// Until an engine takes it.
    link: Mutex<Option<Relayed>>,
    orders: Mutex<Receiver<Order>>,
    answers: Mutex<Option<Sender<Result<Answer>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Relay {
    pub fn link(&self) -> Option<Relayed> {
        lock(&self.link).take()
    }

    fn reply(&self, answer: Result<Answer>) {
        if let Some(answers) = &*lock(&self.answers) {
            let _ = answers.send(answer);
        }
    }
}

#[pymethods]
impl Relay {
    #[new]
    fn new(stages: usize) -> Self {
        let (orders, answers) = (channel(), channel());
        Self {
            link: Mutex::new(Some(Relayed { stages, orders: orders.0, answers: answers.1 })),
            orders: Mutex::new(orders.1),
            answers: Mutex::new(Some(answers.0)),
        }
    }

    fn order<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let order = py.detach(|| lock(&self.orders).recv().unwrap_or(Order::Close));
        Ok(pythonize(py, &order)?)
    }

    fn answer(&self, answer: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply(Ok(read::<Carried>(answer)?.into()));
        Ok(())
    }

    fn fail(&self, why: String) {
        self.reply(Err(Error::Device(why)));
    }

    fn close(&self) {
        lock(&self.answers).take();
    }
}

#[pyfunction]
fn run_stage<'py>(
    runner: &Runner,
    outputs: usize,
    files: Vec<PyRef<'py, Gguf>>,
    job: &Bound<'py, PyAny>,
    inputs: &Bound<'py, PyAny>,
    ask: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = job.py();
    let (job, ask): (Job, Option<Ask>) = (read(job)?, read(ask)?);
    let inputs = Answer::from(read::<Carried>(inputs)?).rows;
    let answer = runner.call(py, move |stage| match ask {
        Some(ask) => job.answer(stage, &inputs, &ask),
        None => job.hand_on(stage, &inputs, outputs),
    });
    // A file that has changed explains whatever else went wrong.
    guard(|| files.iter().try_for_each(|file| file.file.check_unchanged()))?;
    Ok(pythonize(py, &Carried::from(answer?))?)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_stage, module)?)?;
    module.add_class::<Relay>()
}
