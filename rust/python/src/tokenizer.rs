//! `_native.Tokenizer`, which `cuca.Tokenizer` wraps. All that takes time runs without the GIL.

use std::sync::Arc;

use cuca_gguf::Kind;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::errors::guard;
use crate::gguf::Gguf;

#[pyclass(frozen)]
pub struct Tokenizer {
    pub tokenizer: Arc<cuca_gguf::Tokenizer>,
}

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, gguf: &Gguf) -> PyResult<Self> {
        let tokenizer = py.detach(|| guard(|| cuca_gguf::Tokenizer::new(&gguf.file)))?;
        Ok(Self { tokenizer: Arc::new(tokenizer) })
    }

    #[getter]
    fn size(&self) -> usize {
        self.tokenizer.size()
    }

    #[getter]
    fn bos(&self) -> Option<u32> {
        self.tokenizer.bos()
    }

    #[getter]
    fn eos(&self) -> Option<u32> {
        self.tokenizer.eos()
    }

    #[getter]
    fn adds_bos(&self) -> bool {
        self.tokenizer.adds_bos()
    }

    #[getter]
    fn adds_eos(&self) -> bool {
        self.tokenizer.adds_eos()
    }

    #[getter]
    fn ends(&self) -> Vec<u32> {
        self.tokenizer.ends().to_vec()
    }

    fn bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.bytes(id)
    }

    fn is_control(&self, id: u32) -> bool {
        self.tokenizer.kind(id) == Kind::Control
    }

    fn markers(&self) -> Vec<u32> {
        (0..self.tokenizer.size() as u32).filter(|&id| self.tokenizer.is_marker(id)).collect()
    }

    fn encode(&self, py: Python<'_>, text: &str, special: bool) -> PyResult<Vec<u32>> {
        py.detach(|| guard(|| self.tokenizer.encode(text, special)))
    }

    fn encode_parts(&self, py: Python<'_>, parts: Vec<(PyBackedStr, bool)>) -> PyResult<Vec<u32>> {
        let parts: Vec<_> = parts.iter().map(|(text, trusted)| (&**text, *trusted)).collect();
        py.detach(|| guard(|| self.tokenizer.encode_parts(&parts)))
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>, special: bool) -> Vec<u8> {
        py.detach(|| self.tokenizer.decode(&ids, special))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Tokenizer>()
}
