//! `_native.Gguf`: a mapped model file.

use std::path::PathBuf;
use std::sync::Arc;

use cuca_gguf::Value;
use cuca_graph::Error;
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
    #[pyo3(signature = (path, *, adapter = false))]
    fn new(py: Python<'_>, path: PathBuf, adapter: bool) -> PyResult<Self> {
        let open = if adapter { cuca_gguf::Gguf::open_adapter } else { cuca_gguf::Gguf::open };
        Ok(Self { file: Arc::new(py.detach(|| guard(|| open(&path)))?) })
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let entries = PyDict::new(py);
        for (key, value) in self.file.metadata().iter() {
            if !(key.starts_with("tokenizer.ggml.") && matches!(value, Value::Array(_))) {
                entries.set_item(key, to_python(py, value)?)?;
            }
        }
        Ok(entries)
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let entries = PyDict::new(py);
        for (name, tensor) in self.file.tensors() {
            entries.set_item(name, (tensor.format.name, PyTuple::new(py, &tensor.shape)?))?;
        }
        Ok(entries)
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
    module.add_class::<Gguf>()
}
