//! `_native.Gguf`: a mapped model file.

use std::path::PathBuf;
use std::sync::Arc;

use cuca_gguf::{Header, Metadata, Role, Value};
use cuca_graph::{Error, Format};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};

use crate::errors::{guard, raise};

#[pyclass(frozen)]
pub struct Gguf {
    pub file: Arc<cuca_gguf::Gguf>,
}

#[pymethods]
impl Gguf {
    #[new]
    #[pyo3(signature = (path, *, adapter = false, projector = false))]
    fn new(py: Python<'_>, path: PathBuf, adapter: bool, projector: bool) -> PyResult<Self> {
        let role = match (adapter, projector) {
            (true, _) => Role::Adapter,
            (_, true) => Role::Projector,
            _ => Role::Model,
        };
        Ok(Self { file: Arc::new(py.detach(|| guard(|| cuca_gguf::Gguf::open(&path, role)))?) })
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metadata(py, self.file.metadata())
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        table(py, self.file.tensors().map(|(name, t)| (name, t.format, &t.shape[..])))
    }

    #[pyo3(signature = (name, codebook = None))]
    fn floats<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        codebook: Option<&[u8]>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let codebook: Vec<i8> = codebook.unwrap_or_default().iter().map(|&b| b as i8).collect();
        let refuse =
            |why: String| raise(Error::ModelFile(format!("{} {why}", self.file.path().display())));
        let tensor = self.file.tensor(name).ok_or_else(|| refuse(format!("has no `{name}`")))?;
        let format = tensor.format;
        if codebook.len() != format.codebook_len() {
            let (format, needed) = (format.name, format.codebook_len());
            return Err(refuse(format!(
                "stores `{name}` as {format}, which needs a codebook of {needed} values"
            )));
        }
        let cols = tensor.shape[tensor.shape.len() - 1];
        PyBytes::new_with(py, 4 * tensor.shape.iter().product::<usize>(), |out| {
            py.detach(|| {
                guard(|| {
                    let mut values = vec![0.0; cols];
                    let rows = tensor.bytes.chunks(format.row_bytes(cols));
                    for (row, out) in rows.zip(out.chunks_mut(4 * cols)) {
                        format.dequantize(row, &codebook, &mut values);
                        for (out, value) in out.chunks_mut(4).zip(&values) {
                            out.copy_from_slice(&value.to_ne_bytes());
                        }
                    }
                    Ok(())
                })
            })
        })
    }
}

/// The metadata and the tensor table of a file that is elsewhere, if `start` holds all of them.
#[pyfunction]
fn read_header<'py>(
    py: Python<'py>,
    name: PathBuf,
    start: &[u8],
    size: u64,
    projector: bool,
) -> PyResult<Option<(Bound<'py, PyDict>, Bound<'py, PyDict>)>> {
    let role = if projector { Role::Projector } else { Role::Model };
    let read = || guard(|| Header::from_start(&name, start.to_vec(), size, role));
    let Some(header) = py.detach(read)? else { return Ok(None) };
    let tensors = header.entries.iter().map(|e| (&e.name[..], e.format, &e.shape[..]));
    Ok(Some((metadata(py, &header.metadata)?, table(py, tensors)?)))
}

fn metadata<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    let entries = PyDict::new(py);
    for (key, value) in metadata.iter() {
        if !(key.starts_with("tokenizer.ggml.") && matches!(value, Value::Array(_))) {
            entries.set_item(key, to_python(py, value)?)?;
        }
    }
    Ok(entries)
}

fn table<'a, 'py>(
    py: Python<'py>,
    tensors: impl Iterator<Item = (&'a str, &'static Format, &'a [usize])>,
) -> PyResult<Bound<'py, PyDict>> {
    let entries = PyDict::new(py);
    for (name, format, shape) in tensors {
        entries.set_item(name, (format.name, PyTuple::new(py, shape)?))?;
    }
    Ok(entries)
}

fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Integer(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(array) => {
            let list = PyList::empty(py);
            array.values().try_for_each(|item| list.append(to_python(py, &item)?))?;
            Ok(list.into_any())
        }
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_header, module)?)?;
    module.add_class::<Gguf>()
}
