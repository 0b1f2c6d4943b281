//! Long work without the GIL, which Python can still pause or stop.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use cuca_gguf::Poll;
use cuca_graph::{Error, Result};
use pyo3::prelude::*;

use crate::errors::guard;

/// Each call of the hook may wait some milliseconds for the GIL.
const INTERVAL: Duration = Duration::from_millis(25);

/// Runs `work` without the GIL. When it polls, about every [`INTERVAL`], signal handlers run and
/// `hook` is called. What either raises ends the work, and is raised here.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    hook: Option<Py<PyAny>>,
    work: impl FnOnce(Poll) -> Result<T> + Send,
) -> PyResult<T> {
    let call = |py: Python<'_>| {
        py.check_signals()?;
        hook.as_ref().map_or(Ok(()), |hook| hook.call0(py).map(drop))
    };
    py.detach(|| {
        let (last, raised) = (Cell::new(Instant::now()), RefCell::new(None));
        let poll = || {
            if last.get().elapsed() >= INTERVAL {
                // An interpreter that is shutting down wants no result.
                let called = Python::try_attach(call).ok_or(Error::Cancelled)?;
                called.map_err(|error| raised.replace(Some(error))).or(Err(Error::Cancelled))?;
                last.set(Instant::now());
            }
            Ok(())
        };
        let result = guard(|| work(&poll));
        raised.take().map_or(result, Err)
    })
}
