//! `_native.Engine` and its grammars. The engine's thread never sees a Python object.

mod media;
mod ticket;

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::time::Duration;

use cuca_engine::{
    Client, Generation, Output, Placed, Reading, Request, Sampling, Scoring, Task, Vocabulary,
};
use cuca_gguf::Kind;
use cuca_graph::{Error, Stage};
use pyo3::prelude::*;

use crate::errors::{guard, raise};
use crate::interrupt::interruptible;
use crate::spec::LoadSpec;
use crate::tokenizer::Tokenizer;
use media::{Media, Patches};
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

/// `cuca._engine.options.Options`, read by attribute.
#[derive(FromPyObject)]
struct Options {
    max_tokens: usize,
    logprobs: Option<usize>,
    adapter: usize,
    client: Vec<String>,
    scope: Option<String>,
    #[pyo3(from_py_with = crate::graph::read)]
    sampling: Sampling,
}

/// The fields of `cuca.Stats`.
#[derive(IntoPyObject)]
struct Stats {
    active: usize,
    queued: usize,
    kv_tokens_used: usize,
    kv_tokens: usize,
    drafted: u64,
    accepted: u64,
    expert_hits: u64,
    expert_misses: u64,
}

type Progress = Vec<(&'static str, u64, u64)>;

#[pyclass(frozen)]
struct Engine(Local<cuca_engine::Engine>);

#[pymethods]
impl Engine {
    #[new]
    fn new(spec: LoadSpec) -> PyResult<Self> {
        let settings = spec.settings();
        let start = || cuca_engine::Engine::start(settings, |monitor| spec.open(monitor));
        Ok(Self(Local::new(guard(start)?)))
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
        checkpoints: Vec<usize>,
        media: Vec<(usize, PyRef<'_, Media>)>,
    ) -> PyResult<Ticket> {
        let Options { max_tokens, logprobs, adapter, .. } = options;
        let sampling = Sampling { seed, ..options.sampling };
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
            scope: options.scope,
            checkpoints,
        };
        self.submit(
            tokens,
            media::placed(media),
            adapter,
            &options.client,
            Task::Generate(generation),
        )
    }

    fn score(&self, tokens: Vec<u32>, last: usize, options: Options) -> PyResult<Ticket> {
        let Options { logprobs, adapter, client, scope, .. } = options;
        let scoring = Scoring { last, alternatives: logprobs.unwrap_or(0), scope };
        self.submit(tokens, vec![], adapter, &client, Task::Score(scoring))
    }

    #[pyo3(signature = (tokens, last, output, adapter, client, second = None))]
    fn read(
        &self,
        tokens: &[u8],
        last: usize,
        output: &str,
        adapter: usize,
        client: Vec<String>,
        second: Option<usize>,
    ) -> PyResult<Ticket> {
        let output = Output::named(output).map_err(raise)?;
        let tokens = tokens.as_chunks().0.iter().map(|&id| u32::from_ne_bytes(id)).collect();
        self.submit(tokens, vec![], adapter, &client, Task::Read(Reading { output, last, second }))
    }

    fn project(&self, patches: &Patches, rows: usize, client: Vec<String>) -> PyResult<Ticket> {
        let media = vec![Placed { start: 0, media: patches.0.clone() }];
        let task = Task::Read(Reading { output: Output::Pooled, last: rows, second: None });
        self.submit(vec![0; patches.0.rows()], media, 0, &client, task)
    }

    fn keeps_every_prefix(&self) -> PyResult<bool> {
        Ok(self.0.get()?.layout().is_some_and(|it| !it.recurrent && it.window.is_none()))
    }

    fn width(&self, output: &str) -> PyResult<usize> {
        let layout = self.0.get()?.layout().unwrap_or_default();
        guard(|| Ok(layout.output(Output::named(output)?)?.1))
    }

    fn check_open(&self) -> PyResult<()> {
        self.0.get()?.check_open().map_err(raise)
    }

    fn stats(&self) -> PyResult<Stats> {
        let cuca_engine::Stats {
            active,
            queued,
            kv_tokens_used,
            kv_tokens,
            drafted,
            accepted,
            experts,
            ..
        } = self.0.get()?.stats();
        let (expert_hits, expert_misses) = (experts.hits, experts.misses);
        Ok(Stats {
            active,
            queued,
            kv_tokens_used,
            kv_tokens,
            drafted,
            accepted,
            expert_hits,
            expert_misses,
        })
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
    fn submit(
        &self,
        tokens: Vec<u32>,
        media: Vec<Placed>,
        adapter: usize,
        client: &[String],
        task: Task,
    ) -> PyResult<Ticket> {
        let (engine, client) = (self.0.get()?, Client::new(client).map_err(raise)?);
        let request = Request { tokens, media, adapter, client, task };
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
        let words = tokenizer.words();
        py.detach(|| guard(|| cuca_engine::Grammars::new(&words, width, &ends))).map(Self)
    }

    fn compile(&self, py: Python<'_>, lark: &str, hook: Py<PyAny>) -> PyResult<Grammar> {
        interruptible(py, Some(hook), |poll| self.0.compile(lark, poll)).map(Grammar)
    }
}

/// Enough of a vocabulary to compile with: its markers, and a byte for each of its first ids.
struct Outline(HashMap<u32, Vec<u8>>, [u8; 256]);

impl Vocabulary for Outline {
    fn size(&self) -> usize {
        usize::MAX
    }

    fn bytes(&self, token: u32) -> &[u8] {
        let byte = self.1.get(token as usize).map(std::slice::from_ref);
        self.0.get(&token).map(Vec::as_slice).or(byte).unwrap_or_default()
    }

    fn is_marker(&self, token: u32) -> bool {
        self.0.contains_key(&token)
    }
}

/// Compiles a grammar only to see what that costs. Whether it is valid is for the real compiler.
#[pyfunction]
fn try_grammar(
    py: Python<'_>,
    lark: &str,
    width: usize,
    markers: HashMap<u32, Vec<u8>>,
    ends: Vec<u32>,
    hook: Py<PyAny>,
) -> PyResult<()> {
    let outline = Outline(markers, std::array::from_fn(|byte| byte as u8));
    interruptible(py, Some(hook), |poll| {
        let _ = cuca_engine::Grammars::new(&outline, width, &ends)
            .and_then(|it| it.compile(lark, poll));
        Ok(())
    })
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
    module.add_function(wrap_pyfunction!(try_grammar, module)?)?;
    module.add_class::<Bell>()?;
    module.add_class::<Engine>()?;
    module.add_class::<Grammar>()?;
    module.add_class::<Grammars>()?;
    module.add_class::<Media>()?;
    module.add_class::<Patches>()?;
    module.add_class::<Ticket>()
}
