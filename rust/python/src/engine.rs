//! `_native.Engine` and its grammars. The engine's thread never sees a Python object.

mod ticket;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use cuca_engine::{
    Follower, Generation, Loaded, Model, Reading, Request, Sampling, Settings, Vocabulary,
};
use cuca_gguf::Kind;
use cuca_graph::{Error, Limits, Monitor, Stage};
use pyo3::prelude::*;

use crate::backend::Target;
use crate::errors::{guard, raise};
use crate::graph::{Graph, parse};
use crate::tokenizer::Tokenizer;
use ticket::{Bell, Ticket};

/// Something tied to a thread of the process that made it. A forked child has no such thread, and
/// may have inherited its locks held, so there it is neither used nor dropped.
struct Local<T> {
    process: u32,
    value: ManuallyDrop<T>,
}

impl<T> Local<T> {
    fn new(value: T) -> Self {
        Self { process: std::process::id(), value: ManuallyDrop::new(value) }
    }

    fn here(&self) -> Option<&T> {
        (self.process == std::process::id()).then_some(&self.value)
    }

    fn get(&self) -> PyResult<&T> {
        let advice = "the model was loaded before this process was forked, and cannot be used in \
                      it: load it in the child, or start children with the `spawn` method";
        self.here().ok_or_else(|| raise(Error::Closed(advice.into())))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.here().is_some() {
            // SAFETY: the value is dropped only here, and never used after.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

struct Words(Arc<cuca_gguf::Tokenizer>);

impl Vocabulary for Words {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn bytes(&self, token: u32) -> &[u8] {
        self.0.bytes(token)
    }

    fn is_marker(&self, token: u32) -> bool {
        self.0.is_marker(token)
    }
}

/// A model's runs (a graph and a target each), its limits, and how many ids it takes.
type Described<'py> = (Vec<(Bound<'py, Graph>, String)>, String, usize);

fn run((graph, target): &(Bound<'_, Graph>, String)) -> PyResult<(cuca_graph::Graph, Target)> {
    Ok((graph.get().graph.clone(), parse(target)?))
}

struct Blueprint {
    runs: Vec<(cuca_graph::Graph, Target)>,
    limits: Limits,
    vocabulary: usize,
}

impl Blueprint {
    fn new((runs, limits, vocabulary): Described<'_>) -> PyResult<Self> {
        let runs = runs.iter().map(run);
        Ok(Self { runs: runs.collect::<PyResult<_>>()?, limits: parse(&limits)?, vocabulary })
    }

    fn open(self, monitor: Monitor) -> cuca_graph::Result<Model> {
        let Self { runs, limits, vocabulary } = self;
        Model::open(runs, limits, vocabulary, |graph, target| target.open(graph, limits, monitor))
    }
}

/// `cuca._engine.options.Options`, read by attribute.
#[derive(FromPyObject)]
struct Options {
    max_tokens: usize,
    logprobs: Option<usize>,
    adapter: usize,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
}

type Progress = Vec<(&'static str, u64, u64)>;

#[pyclass(frozen)]
struct Engine(Local<cuca_engine::Engine>);

#[pymethods]
impl Engine {
    #[new]
    fn new(
        model: Described<'_>,
        masks: Vec<Vec<f32>>,
        drafter: Option<Described<'_>>,
        follower: Option<(Bound<'_, Graph>, String)>,
        tokenizer: &Tokenizer,
        max_queue: Option<usize>,
        draft_tokens: usize,
    ) -> PyResult<Self> {
        let (model, drafter) = (Blueprint::new(model)?, drafter.map(Blueprint::new).transpose()?);
        let follower = follower.as_ref().map(run).transpose()?;
        let vocabulary = Arc::new(Words(tokenizer.tokenizer.clone()));
        let load = move |monitor: Monitor| {
            let outputs = model.runs.last().map_or(0, |(graph, _)| graph.outputs.len());
            let model = Model { masks, ..model.open(monitor)? };
            let follower = follower.map(|(graph, target)| {
                let inputs: Vec<_> =
                    graph.inputs.iter().map(|port| graph.values[port.value]).collect();
                let backend = target.open(graph, model.limits, monitor)?;
                Ok(Follower { backend, first_output: outputs - inputs.len(), inputs })
            });
            let follower = follower.transpose()?;
            let drafter = drafter.map(|drafter| drafter.open(monitor)).transpose()?;
            Ok(Loaded { model, drafter, follower, vocabulary })
        };
        let settings = Settings { max_queue, draft_tokens };
        Ok(Self(Local::new(guard(|| cuca_engine::Engine::start(settings, load))?)))
    }

    fn loading(&self, py: Python<'_>, timeout: f64) -> PyResult<(Progress, bool)> {
        let engine = self.0.get()?;
        let loading = py.detach(|| engine.loading(Duration::from_secs_f64(timeout)));
        let name = |stage| if stage == Stage::Upload { "upload" } else { "compile" };
        let progress = loading.progress.iter().map(|&(stage, done, of)| (name(stage), done, of));
        let outcome = loading.outcome.transpose().map_err(raise)?;
        Ok((progress.collect(), outcome.is_some()))
    }

    #[expect(clippy::too_many_arguments)]
    fn generate(
        &self,
        tokens: Vec<u32>,
        options: Options,
        seed: u64,
        ends: Vec<u32>,
        stop: Vec<String>,
        grammar: Option<&Grammar>,
        stream: bool,
        checkpoint: Option<usize>,
    ) -> PyResult<Ticket> {
        let Options { max_tokens, logprobs, adapter, temperature, top_k, top_p, min_p, .. } =
            options;
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            seed,
            repetition_penalty: options.repetition_penalty,
            presence_penalty: options.presence_penalty,
            frequency_penalty: options.frequency_penalty,
            logit_bias: options.logit_bias,
        };
        let stop = stop.into_iter().map(String::into_bytes).collect();
        let grammar = grammar.map(|grammar| grammar.0.clone());
        let generation = Generation {
            max_tokens,
            sampling,
            ends,
            stop,
            logprobs,
            grammar,
            stream,
            checkpoint,
            adapter,
        };
        self.submit(Request::Generate(tokens, generation))
    }

    fn read(
        &self,
        tokens: Vec<u32>,
        last: usize,
        output: usize,
        adapter: usize,
    ) -> PyResult<Ticket> {
        self.submit(Request::Read(tokens, Reading { output, last, adapter }))
    }

    fn width(&self, output: usize) -> PyResult<usize> {
        Ok(self.0.get()?.width(output))
    }

    fn check_open(&self) -> PyResult<()> {
        self.0.get()?.check_open().map_err(raise)
    }

    fn stats(&self) -> PyResult<(usize, usize, usize, usize, u64, u64)> {
        let now = self.0.get()?.stats();
        Ok((now.active, now.queued, now.kv_tokens_used, now.kv_tokens, now.drafted, now.accepted))
    }

    fn close(&self) {
        self.0.here().inspect(|engine| engine.close());
    }

    fn join(&self, py: Python<'_>, timeout: f64) -> bool {
        let timeout = Duration::from_secs_f64(timeout);
        self.0.here().is_none_or(|engine| py.detach(|| engine.join(timeout)))
    }
}

impl Engine {
    fn submit(&self, request: Request) -> PyResult<Ticket> {
        let engine = self.0.get()?;
        Ok(Ticket(Local::new(guard(|| engine.submit(request))?)))
    }
}

#[pyclass(frozen)]
struct Grammars(cuca_engine::Grammars);

#[pyclass(frozen)]
struct Grammar(cuca_engine::Grammar);

#[pymethods]
impl Grammars {
    #[new]
    fn new(py: Python<'_>, tokenizer: &Tokenizer, width: usize, ends: Vec<u32>) -> PyResult<Self> {
        let words = Words(tokenizer.tokenizer.clone());
        py.detach(|| guard(|| cuca_engine::Grammars::new(&words, width, &ends))).map(Self)
    }

    fn compile(&self, py: Python<'_>, lark: &str) -> PyResult<Grammar> {
        py.detach(|| guard(|| self.0.compile(lark))).map(Grammar)
    }
}

/// The bytes of `tokens`, without those of control tokens other than `shown`.
#[pyfunction]
fn spell(tokenizer: &Tokenizer, tokens: Vec<u32>, shown: Vec<u32>) -> Vec<u8> {
    let words = &tokenizer.tokenizer;
    let kept = tokens.iter().filter(|id| words.kind(**id) != Kind::Control || shown.contains(id));
    kept.flat_map(|&id| words.bytes(id)).copied().collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(spell, module)?)?;
    module.add_class::<Bell>()?;
    module.add_class::<Engine>()?;
    module.add_class::<Grammar>()?;
    module.add_class::<Grammars>()?;
    module.add_class::<Ticket>()
}
