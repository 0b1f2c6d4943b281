//! The load spec of `python/cuca/_lower/spec.py`, and the model that it opens.

use std::sync::Arc;

use cuca_engine::{Block, Drafter, Loaded, Model, Mtp, Pipeline, Settings};
use cuca_graph::{Backend, Error, Limits, Monitor, Port, Result};
use pyo3::prelude::*;

use crate::backend::Target;
use crate::gguf::Gguf;
use crate::graph::{Graph, read};
use crate::stages::{Relay, Relayed};
use crate::tokenizer::{Tokenizer, Words};

// The spec goes to the engine's thread, so it holds what Python's objects wrap, and not them.

fn graph(object: &Bound<'_, PyAny>) -> PyResult<cuca_graph::Graph> {
    Ok(object.cast::<Graph>()?.get().graph.clone())
}

fn words(object: &Bound<'_, PyAny>) -> PyResult<Words> {
    Ok(object.cast::<Tokenizer>()?.get().words())
}

fn files(objects: &Bound<'_, PyAny>) -> PyResult<Vec<Arc<cuca_gguf::Gguf>>> {
    objects.try_iter()?.map(|object| Ok(object?.cast::<Gguf>()?.get().file.clone())).collect()
}

fn relayed(object: &Bound<'_, PyAny>) -> PyResult<Option<Relayed>> {
    Ok(if object.is_none() { None } else { object.cast::<Relay>()?.get().link() })
}

#[derive(FromPyObject)]
struct Partition {
    #[pyo3(from_py_with = graph)]
    graph: cuca_graph::Graph,
    #[pyo3(from_py_with = read)]
    target: Target,
}

#[derive(FromPyObject)]
struct ModelSpec {
    partitions: Vec<Partition>,
    #[pyo3(from_py_with = read)]
    limits: Limits,
    vocabulary: usize,
    pipelined: bool,
    #[pyo3(from_py_with = relayed)]
    relay: Option<Relayed>,
}

#[derive(FromPyObject)]
struct TrainedDrafter {
    partition: Partition,
    #[pyo3(from_py_with = read)]
    limits: Limits,
    shifted: bool,
    block: Option<(u32, usize)>,
}

#[derive(FromPyObject)]
pub struct LoadSpec {
    model: ModelSpec,
    adapter_masks: Vec<Vec<f32>>,
    #[pyo3(from_py_with = words)]
    tokenizer: Words,
    #[pyo3(from_py_with = files)]
    files: Vec<Arc<cuca_gguf::Gguf>>,
    max_queue: Option<usize>,
    draft_tokens: usize,
    adaptive_drafts: bool,
    draft_model: Option<ModelSpec>,
    mtp: Option<TrainedDrafter>,
}

impl ModelSpec {
    fn open(self, monitor: Monitor) -> Result<Model> {
        let Self { partitions, limits, vocabulary, pipelined, mut relay } = self;
        let stages = relay.as_ref().map(|relay| relay.stages);
        let partitions = partitions.into_iter().map(|Partition { graph, target }| {
            let link = relay.take();
            let open = move |graph, monitor: Monitor| -> Result<Box<dyn Backend>> {
                match link {
                    Some(link) => Ok(Box::new(Pipeline::new(link))),
                    None => target.open(graph, limits, monitor),
                }
            };
            cuca_engine::Partition { graph, open: Box::new(open) }
        });
        let model = Model::open(partitions.collect(), limits, vocabulary, pipelined, monitor)?;
        Ok(Model { stages: stages.or(model.stages), restarts: stages.is_some(), ..model })
    }
}

impl TrainedDrafter {
    /// `outputs` are the model's.
    fn open(self, outputs: &[Port], monitor: Monitor) -> Result<Drafter> {
        let Partition { graph, target } = self.partition;
        let source = |name: &str| {
            let found = outputs.iter().position(|output| output.name == name);
            found.ok_or_else(|| Error::Internal(format!("the model has no output `{name}`")))
        };
        let input = |port: &Port| Ok((graph.values[port.value], source(&port.name)?));
        let inputs = graph.inputs.iter().map(input).collect::<Result<_>>()?;
        let backend = target.open(graph, self.limits, monitor)?;
        Ok(match self.block {
            Some((mask, size)) => {
                Drafter::Block(Block::new(backend, source("hidden")?, mask, size))
            }
            None => Drafter::Mtp(Mtp::new(backend, inputs, self.shifted)),
        })
    }
}

impl LoadSpec {
    pub fn settings(&self) -> Settings {
        let Self { max_queue, draft_tokens, adaptive_drafts, .. } = *self;
        Settings { max_queue, draft_tokens, adaptive_drafts }
    }

    /// Call it on the thread that will use the model.
    pub fn open(self, monitor: Monitor) -> Result<Loaded> {
        let outputs =
            self.model.partitions.last().map_or(vec![], |last| last.graph.outputs.clone());
        let model = Model { masks: self.adapter_masks, ..self.model.open(monitor)? };
        let drafter = match (self.mtp, self.draft_model) {
            (Some(trained), _) => trained.open(&outputs, monitor)?,
            (_, Some(spec)) => Drafter::Model(spec.open(monitor)?),
            _ => Drafter::Ngram,
        };
        let files = self.files;
        let check_files =
            Box::new(move || files.iter().try_for_each(|file| file.check_unchanged()));
        Ok(Loaded { model, drafter, vocabulary: Arc::new(self.tokenizer), check_files })
    }
}
