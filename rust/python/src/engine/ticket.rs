//! A request's results, and the two ways to wait for them: blocking, or through a socket.

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use cuca_engine::Finish;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Local;
use crate::errors::raise;

#[cfg(unix)]
type Socket = std::os::unix::net::UnixStream;
#[cfg(windows)]
type Socket = std::net::TcpStream;

struct Ringing {
    socket: Socket,
    keys: Mutex<Vec<u64>>,
}

/// Wakes one event loop, with a byte on a socket for any number of keys.
#[pyclass(frozen)]
pub struct Bell(Arc<Ringing>);

#[pymethods]
impl Bell {
    #[new]
    fn new(socket: &Bound<'_, PyAny>) -> PyResult<Self> {
        let number = socket.call_method0("detach")?.extract()?;
        // SAFETY: `detach` gave up the descriptor, so this is its only owner.
        #[cfg(unix)]
        let socket = unsafe { <Socket as std::os::fd::FromRawFd>::from_raw_fd(number) };
        // SAFETY: as above.
        #[cfg(windows)]
        let socket =
            unsafe { <Socket as std::os::windows::io::FromRawSocket>::from_raw_socket(number) };
        socket.set_nonblocking(true)?;
        Ok(Self(Arc::new(Ringing { socket, keys: Mutex::default() })))
    }

    fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.keys.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Ringing {
    fn ring(&self, key: u64) {
        let mut keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner);
        keys.push(key);
        let first = keys.len() == 1;
        drop(keys);
        if first {
            // It fails only if the loop is gone, or has bytes to read already.
            let _ = (&self.socket).write_all(&[0]);
        }
    }
}

#[pyclass(frozen)]
pub struct Ticket(pub(super) Local<cuca_engine::Ticket>);

#[derive(IntoPyObject)]
struct Update<'py> {
    tokens: Vec<u32>,
    logprobs: Vec<Vec<(u32, f32)>>,
    rows: Bound<'py, PyBytes>,
    gathered: bool,
    cached_tokens: usize,
    drafts: (usize, usize),
    timings: [f64; 3],
    finish: Option<&'static str>,
    error: Option<PyErr>,
}

#[pymethods]
impl Ticket {
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Update<'py>> {
        let update = self.0.get()?.take();
        let (finish, error) = match update.outcome {
            None => (None, None),
            Some(Ok(Finish::Stop)) => (Some("stop"), None),
            Some(Ok(Finish::Length)) => (Some("length"), None),
            Some(Ok(Finish::Cancelled)) => (Some("cancelled"), None),
            Some(Err(error)) => (Some("cancelled"), Some(raise(error))),
        };
        let rows = update.rows.as_slice();
        // SAFETY: the same memory, for no longer than `rows`; any f32 is four valid bytes.
        let rows = unsafe { std::slice::from_raw_parts(rows.as_ptr().cast(), size_of_val(rows)) };
        Ok(Update {
            rows: PyBytes::new(py, rows),
            tokens: update.tokens,
            logprobs: update.logprobs,
            gathered: update.gathered,
            cached_tokens: update.cached_tokens,
            drafts: update.drafts,
            timings: update.timings.map(|time| time.as_secs_f64()),
            finish,
            error,
        })
    }

    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let signal = self.0.get()?.signal();
        Ok(py.detach(|| signal.wait(Duration::from_secs_f64(timeout))))
    }

    fn has_news(&self) -> PyResult<bool> {
        Ok(self.0.get()?.signal().is_raised())
    }

    fn watch(&self, bell: &Bell, key: u64) -> PyResult<bool> {
        let bell = bell.0.clone();
        Ok(self.0.get()?.signal().watch(move || bell.ring(key)))
    }

    fn cancel(&self) {
        self.0.here().inspect(|ticket| ticket.cancel());
    }
}
