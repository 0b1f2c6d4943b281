//! `_native.Graph`: Python's description of a graph, joined to its tensors and checked.

use std::collections::HashMap;
use std::sync::Arc;

use cuca_graph::{Band, Bytes, Cache, Error, Format, Node, Port, RowSelection, Value, Weight};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::errors::{guard, raise};
use crate::gguf::Gguf;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    values: Vec<Value>,
    weights: Vec<WeightDescription>,
    caches: Vec<Cache>,
    recurrences: Vec<usize>,
    nodes: Vec<Node>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WeightDescription {
    tensor: String,
    format: String,
    rows: usize,
    cols: usize,
    selection: RowSelection,
    #[serde(default)]
    band: Option<Band>,
    #[serde(default)]
    scales: Vec<f32>,
    on_host: bool,
}

impl Description {
    /// The graph, not yet checked. Its weights have their shapes, but no contents.
    pub fn outline(self, constants: Vec<Vec<f32>>) -> PyResult<cuca_graph::Graph> {
        let Self { values, weights, caches, recurrences, nodes, inputs, outputs } = self;
        let weights = weights.into_iter().map(|weight| {
            Ok(Weight {
                format: format(&weight.format)?,
                bytes: Bytes::new(Arc::new([0u8; 0]), 0..0),
                codebook: Arc::default(),
                name: weight.tensor,
                rows: weight.rows,
                cols: weight.cols,
                selection: weight.selection,
                band: weight.band,
                scales: weight.scales.into(),
                on_host: weight.on_host,
            })
        });
        let weights = weights.collect::<PyResult<_>>()?;
        Ok(cuca_graph::Graph {
            values,
            weights,
            constants,
            caches,
            recurrences,
            nodes,
            inputs,
            outputs,
        })
    }
}

#[pyclass(frozen)]
pub struct Graph {
    pub graph: cuca_graph::Graph,
}

#[pymethods]
impl Graph {
    /// `source` is a `Gguf`, or any object whose `raw(name)` gives a tensor's bytes, or another
    /// source and the tensor's name there. `codebooks` go by their format's name.
    #[new]
    fn new(
        source: &Bound<'_, PyAny>,
        description: &Bound<'_, PyAny>,
        constants: Vec<PyBackedBytes>,
        codebooks: HashMap<String, Vec<i8>>,
    ) -> PyResult<Self> {
        let constants = constants.iter().map(|bytes| floats(bytes)).collect();
        let mut graph = read::<Description>(description)?.outline(constants)?;
        let codebooks: HashMap<_, Arc<[i8]>> =
            codebooks.into_iter().map(|(name, entries)| (name, entries.into())).collect();
        for weight in &mut graph.weights {
            weight.bytes = tensor_bytes(source, &weight.name)?;
            weight.codebook = codebooks.get(weight.format.name).cloned().unwrap_or_default();
        }
        guard(|| graph.check())?;
        Ok(Self { graph })
    }
}

pub fn parse<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json)
        .map_err(|why| raise(Error::Config(format!("bad description: {why}"))))
}

/// Python's dictionaries, lists and numbers as a Rust type.
pub fn read<T: DeserializeOwned>(data: &Bound<'_, PyAny>) -> PyResult<T> {
    pythonize::depythonize(data)
        .map_err(|why| raise(Error::Config(format!("bad description: {why}"))))
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect()
}

fn format(name: &str) -> PyResult<&'static Format> {
    Format::by_name(name).ok_or_else(|| raise(Error::ModelFile(format!("unknown format `{name}`"))))
}

fn tensor_bytes(source: &Bound<'_, PyAny>, name: &str) -> PyResult<Bytes> {
    if let Ok(gguf) = source.cast::<Gguf>() {
        let bytes = gguf.get().file.tensor(name).map(|tensor| tensor.bytes.clone());
        return bytes.ok_or_else(|| raise(Error::ModelFile(format!("no tensor `{name}`"))));
    }
    let raw = source.call_method1("raw", (name,))?;
    if let Ok((other, name)) = raw.extract::<(Bound<'_, PyAny>, String)>() {
        return tensor_bytes(&other, &name);
    }
    let bytes = raw.extract::<PyBackedBytes>()?.to_vec();
    let range = 0..bytes.len();
    Ok(Bytes::new(Arc::new(bytes), range))
}

/// Each weight format's weights in a block, bytes in a block and codebook length, by name.
#[pyfunction]
fn formats() -> HashMap<&'static str, (usize, usize, usize)> {
    let rows = cuca_graph::format::FORMATS.iter();
    rows.map(|format| (format.name, (format.block, format.bytes, format.codebook_len()))).collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(formats, module)?)?;
    module.add_class::<Graph>()
}
