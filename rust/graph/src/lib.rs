//! What the engine and every backend share: the graph, the weight formats, the step and the trait.

mod backend;
mod check;
mod error;
pub mod format;
mod graph;
mod op;
mod rope;
pub mod sampling;
mod sharing;
mod step;
mod weight;

pub use backend::{Backend, KernelTime, Limits, Monitor, Piecewise, Stage};
pub use error::{Error, Result};
pub use format::Format;
pub use graph::*;
pub use op::*;
pub use sampling::{Draw, Sampled};
pub use sharing::Sharing;
pub use step::{PAGE, Pool, Slots, Span, Step, Token};
pub use weight::{Bytes, RowSelection, Weight};
