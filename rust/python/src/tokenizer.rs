//! `_native.Tokenizer`, which `cuca.Tokenizer` wraps. All that takes time runs without the GIL.

use std::sync::Arc;

use cuca_engine::Vocabulary;
use cuca_gguf::{Kind, Poll};
use cuca_graph::{Error, Result};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};

use crate::errors::guard;
use crate::gguf::Gguf;
use crate::interrupt::interruptible;

#[pyclass(frozen)]
pub struct Tokenizer {
    pub tokenizer: Arc<cuca_gguf::Tokenizer>,
}

pub struct Words(Arc<cuca_gguf::Tokenizer>);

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

/// `cuca.tokenizer.PromptBounds`.
#[derive(FromPyObject)]
struct PromptBounds {
    most_tokens: usize,
    context_length: usize,
    hook: Py<PyAny>,
}

impl Tokenizer {
    pub fn words(&self) -> Words {
        Words(self.tokenizer.clone())
    }
}

/// Too many ids are refused here, before each has become a Python object of ten times its size.
fn bounded(
    py: Python<'_>,
    tokenizer: &cuca_gguf::Tokenizer,
    bounds: Option<PromptBounds>,
    encode: impl FnOnce(Poll) -> Result<Vec<u32>> + Send,
) -> PyResult<Vec<u32>> {
    let Some(PromptBounds { most_tokens, context_length, hook }) = bounds else {
        return interruptible(py, None, encode);
    };
    interruptible(py, Some(hook), |poll| match encode(poll)? {
        ids if ids.len() <= most_tokens => Ok(ids),
        ids => {
            // The prompt would have got a BOS next.
            let lacks_bos = tokenizer.adds_bos() && ids.first().copied() != tokenizer.bos();
            Err(Error::ContextLength {
                prompt_tokens: ids.len() + usize::from(lacks_bos),
                context_length,
            })
        }
    })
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

    fn encode(
        &self,
        py: Python<'_>,
        text: &str,
        special: bool,
        bounds: Option<PromptBounds>,
    ) -> PyResult<Vec<u32>> {
        bounded(py, &self.tokenizer, bounds, |poll| self.tokenizer.encode(text, special, poll))
    }

    fn encode_parts(
        &self,
        py: Python<'_>,
        parts: Vec<(PyBackedStr, bool)>,
        bounds: Option<PromptBounds>,
    ) -> PyResult<Vec<u32>> {
        let parts: Vec<_> = parts.iter().map(|(text, trusted)| (&**text, *trusted)).collect();
        bounded(py, &self.tokenizer, bounds, |poll| self.tokenizer.encode_parts(&parts, poll))
    }

    fn encode_many(
        &self,
        py: Python<'_>,
        texts: Vec<PyBackedBytes>,
        keep: usize,
        hook: Option<Py<PyAny>>,
    ) -> PyResult<Vec<(usize, Vec<u8>)>> {
        let texts: Vec<_> = texts.iter().map(|text| String::from_utf8_lossy(text)).collect();
        let texts: Vec<_> = texts.iter().map(|text| &**text).collect();
        let packed = |ids: Vec<u32>| ids.into_iter().flat_map(u32::to_ne_bytes).collect();
        interruptible(py, hook, |poll| {
            let encoded = self.tokenizer.encode_many(&texts, keep, poll)?;
            Ok(encoded.into_iter().map(|(count, ids)| (count, packed(ids))).collect())
        })
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>, special: bool) -> Vec<u8> {
        py.detach(|| self.tokenizer.decode(&ids, special))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Tokenizer>()
}
