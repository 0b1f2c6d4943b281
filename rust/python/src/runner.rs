//! `_native.Runner`: one backend, driven call by call. Tests and `cuca verify` compare them with it.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use cuca_graph::sampling::Adjustment;
use cuca_graph::{
    AXES, Backend, Draw, Embeddings, Error, Filter, Kept, Limits, Pool, Result, Sampled, Slots,
    Span, Step, Token,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use serde::Deserialize;

use crate::backend::Target;
use crate::errors::{guard, raise};
use crate::graph::{Graph, floats, parse, read};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SpanDescription {
    /// `-1 - n` stands for what draw `n` of the latest `sample` chose.
    tokens: Vec<i32>,
    position: usize,
    output_rows: usize,
    pages: Vec<u32>,
    windowed_pages: Vec<u32>,
    slot_from: Option<u32>,
    slot_to: u32,
    long_rope: bool,
    rotary: Vec<[u32; AXES]>,
    both_ways: bool,
    before: Vec<Option<u32>>,
    seeded: bool,
    deferred: bool,
    /// Embeddings, each with the index of the token whose place it takes.
    given: Vec<(usize, Vec<f32>)>,
}

fn step(spans: Vec<SpanDescription>) -> Step {
    let token = |&id: &i32| if id < 0 { Token::Sampled(!id as u32) } else { Token::Id(id as u32) };
    let (mut tokens, mut embeddings) = (vec![], Embeddings::default());
    for span in &spans {
        let first = tokens.len();
        tokens.extend(span.tokens.iter().map(token));
        for (index, row) in &span.given {
            embeddings.width = row.len();
            tokens[first + index] = Token::Given(embeddings.rows() as u32);
            embeddings.values.extend(row);
        }
    }
    let spans = spans.into_iter().map(|span| Span {
        position: span.position,
        len: span.tokens.len(),
        output_rows: span.output_rows,
        pages: span.pages,
        windowed_pages: span.windowed_pages,
        slots: Slots { from: span.slot_from, to: span.slot_to },
        long_rope: span.long_rope,
        rotary: span.rotary,
        both_ways: span.both_ways,
        before: span.before,
        seeded: span.seeded,
        deferred: span.deferred,
        ..Default::default()
    });
    Step { tokens, spans: spans.collect(), embeddings }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DrawDescription {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    key: [u32; 2],
    /// Token, penalty and bias.
    adjustments: Vec<(u32, f32, f32)>,
    allowed: Option<Vec<u32>>,
    logprobs: Option<usize>,
    /// With any, they take the place of the first four fields.
    filters: Vec<Filter>,
    given: Option<u32>,
}

impl DrawDescription {
    fn draw(self, vocabulary: usize) -> Result<Draw> {
        let Self { temperature, top_k, top_p, min_p, key, logprobs, given, .. } = self;
        let Self { adjustments, allowed, filters, .. } = self;
        let adjusted = adjustments.iter().map(|entry| &entry.0);
        let mut tokens = adjusted.chain(allowed.iter().flatten()).chain(&given);
        if let Some(token) = tokens.find(|&&token| token as usize >= vocabulary) {
            return Err(Error::Config(format!("a draw names the token {token}")));
        }
        let adjustments = adjustments.into_iter();
        let adjustments =
            adjustments.map(|(token, penalty, bias)| Adjustment { token, penalty, bias }).collect();
        let mask = allowed.map(|allowed| {
            let mut words = vec![0u32; vocabulary.div_ceil(32)];
            allowed.iter().for_each(|&token| words[token as usize / 32] |= 1 << (token % 32));
            Arc::from(words)
        });
        let plain = Draw { temperature, top_k, top_p, min_p, key, ..Draw::default() };
        let filtered = if filters.is_empty() { plain } else { Draw::new(&filters, key) };
        Ok(Draw { adjustments, mask, logprobs, given, ..filtered })
    }
}

fn draws(json: &str, vocabulary: usize) -> PyResult<Vec<Draw>> {
    let descriptions = parse::<Vec<DrawDescription>>(json)?.into_iter();
    descriptions.map(|draw| draw.draw(vocabulary).map_err(raise)).collect()
}

/// The token, and the log-probabilities that were asked for.
type Choice = (Option<u32>, Vec<(u32, f32)>);

fn choice(sampled: Sampled) -> Choice {
    (sampled.token, sampled.logprobs)
}

type Job = Box<dyn FnOnce(&mut dyn Backend) + Send>;

#[pyclass(frozen)]
pub struct Runner {
    /// Columns of the first output, which draws are made from.
    vocabulary: usize,
    worker: Mutex<Option<(mpsc::Sender<Job>, JoinHandle<()>)>>,
}

fn closed() -> Error {
    Error::Closed("the runner is closed".into())
}

impl Runner {
    /// Does `work` on the backend's thread, and waits without the GIL.
    pub fn call<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut dyn Backend) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let wait = || {
            let (reply, answer) = mpsc::channel();
            let job: Job = Box::new(move |backend| {
                let _ = reply.send(Error::catch(Error::Internal, || work(backend)));
            });
            let worker = self.worker.lock().map_err(|_| closed())?;
            worker.as_ref().and_then(|worker| worker.0.send(job).ok()).ok_or_else(closed)?;
            answer.recv().map_err(|_| closed())?
        };
        py.detach(wait).map_err(raise)
    }

    fn stop(&self) {
        if let Some((jobs, thread)) = self.worker.lock().ok().and_then(|mut worker| worker.take()) {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.stop();
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        py: Python<'_>,
        graph: &Graph,
        limits: &Bound<'_, PyAny>,
        target: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (limits, target): (Limits, Target) = (read(limits)?, read(target)?);
        let (jobs, queue) = mpsc::channel::<Job>();
        let (report, opened) = mpsc::channel();
        let own = graph.graph.clone();
        let serve = move || match Error::catch(Error::Device, || {
            target.open(own, limits, &|_, _, _| Ok(()))
        }) {
            Ok(mut backend) => {
                let _ = report.send(Ok(()));
                queue.into_iter().for_each(|job| job(&mut *backend));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        // Kernel compilers recurse deeply.
        let builder = thread::Builder::new().name("cuca-runner".into()).stack_size(64 << 20);
        let worker = Mutex::new(Some((jobs, builder.spawn(serve)?)));
        let logits = graph.graph.outputs.first();
        let vocabulary = logits.map_or(0, |port| graph.graph.values[port.value].width);
        let runner = Self { vocabulary, worker };
        py.detach(move || opened.recv().map_err(|_| closed())?).map_err(raise)?;
        Ok(runner)
    }

    fn forward(&self, py: Python<'_>, spans: &str, inputs: Vec<PyBackedBytes>) -> PyResult<()> {
        let step = step(parse(spans)?);
        let inputs: Vec<_> = inputs.iter().map(|bytes| floats(bytes)).collect();
        self.call(py, move |backend| backend.forward(&step, &inputs))
    }

    fn read<'py>(&self, py: Python<'py>, output: usize) -> PyResult<Bound<'py, PyBytes>> {
        let rows = self.call(py, move |backend| backend.read(output))?;
        let bytes: Vec<u8> = rows.iter().flat_map(|float| float.to_ne_bytes()).collect();
        Ok(PyBytes::new(py, &bytes))
    }

    fn sample(&self, py: Python<'_>, draws: &str) -> PyResult<()> {
        let draws = self::draws(draws, self.vocabulary)?;
        self.call(py, move |backend| backend.sample(&draws))
    }

    fn collect(&self, py: Python<'_>) -> PyResult<Vec<Choice>> {
        Ok(self.call(py, |backend| backend.collect())?.into_iter().map(choice).collect())
    }

    /// Each deferred span to keep is its first output row and its guesses.
    fn keep(&self, py: Python<'_>, spans: Vec<(usize, Vec<u32>)>) -> PyResult<()> {
        let kept: Vec<_> = spans.into_iter().map(|(row, guesses)| Kept { row, guesses }).collect();
        self.call(py, move |backend| backend.keep(&kept))
    }

    fn copy_page(&self, py: Python<'_>, windowed: bool, source: u32, to: u32) -> PyResult<()> {
        let pool = if windowed { Pool::Windowed } else { Pool::Full };
        self.call(py, move |backend| backend.copy_page(pool, source, to))
    }

    /// The hits and the misses of the cache of experts.
    fn expert_uses(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        self.call(py, |backend| Ok(backend.expert_uses())).map(|uses| (uses.hits, uses.misses))
    }

    /// The latest step's kernels and their times, as JSON.
    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        let times = self.call(py, |backend| backend.profile())?;
        guard(|| serde_json::to_string(&times).map_err(|error| Error::Internal(error.to_string())))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.stop());
    }
}

/// The host's own sampler, on one row of `vocabulary` logits for each draw.
#[pyfunction]
fn sample_on_host(logits: &[u8], vocabulary: usize, draws: &str) -> PyResult<Vec<Choice>> {
    let (logits, draws) = (floats(logits), self::draws(draws, vocabulary)?);
    guard(|| {
        let rows = logits.chunks_exact(vocabulary).zip(&draws);
        Ok(rows.map(|(row, draw)| choice(draw.run(row))).collect())
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(sample_on_host, module)?)?;
    module.add_class::<Runner>()
}
