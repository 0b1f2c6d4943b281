use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

type Waker = Box<dyn FnOnce() + Send>;

/// Tells one reader that there is news. The reader lowers it before it looks.
#[derive(Default)]
pub struct Signal {
    state: Mutex<(bool, Option<Waker>)>,
    changed: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.0, true) {
            return;
        }
        let waker = state.1.take();
        drop(state);
        self.changed.notify_all();
        if let Some(wake) = waker {
            wake();
        }
    }

    pub fn lower(&self) {
        *lock(&self.state) = (false, None);
    }

    pub fn is_raised(&self) -> bool {
        lock(&self.state).0
    }

    /// Whether it is raised within `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !state.0);
        waited.unwrap_or_else(PoisonError::into_inner).0.0
    }

    /// Has `wake` called once when it is raised, unless it is already: then this returns true.
    pub fn watch(&self, wake: impl FnOnce() + Send + 'static) -> bool {
        let mut state = lock(&self.state);
        if !state.0 {
            state.1 = Some(Box::new(wake));
        }
        state.0
    }
}
