//! Rust errors and panics as the classes of `cuca.errors`.

use cuca_graph::{Error, Result};
use pyo3::prelude::*;

pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| exception(py, &error).map_or_else(|failure| failure, PyErr::from_value))
}

/// Runs `work` so that a panic in it is a `CucaError`, and not PyO3's `PanicException`.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    Error::catch(Error::Internal, work).map_err(raise)
}

/// A caught panic's message reaches the caller in an error, so the hook need not print it. The hook
/// belongs to this library's own copy of `std`: other extensions keep theirs.
pub fn silence_panics() {
    if std::env::var_os("CUCA_SHOW_PANICS").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let errors = py.import("cuca.errors")?;
    let class = match *error {
        Error::OutOfMemory { ref message, needed, available } => {
            return errors.call_method1("OutOfMemoryError", (message.as_str(), needed, available));
        }
        Error::ContextLength { prompt_tokens, context_length } => {
            return errors.call_method1("ContextLengthError", (prompt_tokens, context_length));
        }
        Error::Config(_) => "ConfigError",
        Error::ModelFile(_) => "ModelFileError",
        Error::Device(_) => "DeviceError",
        Error::Kernel(_) => "KernelError",
        Error::Busy(_) => "BusyError",
        Error::Closed(_) | Error::Cancelled => "ClosedError",
        Error::Internal(_) => "CucaError",
    };
    errors.call_method1(class, (error.to_string(),))
}
