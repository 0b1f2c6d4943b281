//! The loop that owns a model: scheduling, page pools, the prefix cache, drafting and grammars.
//!
//! It runs on one thread of its own and holds no Python object. Callers [`Engine::submit`] a
//! [`Request`] and read its [`Ticket`].

mod admission;
mod chain;
mod draft;
mod drafter;
mod engine;
mod follower;
mod grammar;
mod memory;
mod pool;
mod prefix;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod signal;
#[cfg(test)]
mod tests;
mod ticket;

pub use chain::{Layout, Model};
pub use engine::{Engine, Loaded, Loading, Settings, Stats};
pub use follower::Follower;
pub use grammar::{Grammar, Grammars};
pub use request::{Generation, Reading, Request, Sampling, Vocabulary};
pub use signal::Signal;
pub use ticket::{Finish, Ticket, Update};

/// What our locks guard is whole at every point, so a panic elsewhere does not spoil it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
