//! Streams, used again.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cubecl_environment::stream::StreamId;

/// CubeCL would give each model's thread a new stream, and it frees neither a stream nor its
/// read-back buffers. So a closed model's stream goes to the next one.
pub fn idle_streams() -> MutexGuard<'static, Vec<StreamId>> {
    static IDLE: Mutex<Vec<StreamId>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}
