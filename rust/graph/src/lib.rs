//! What the engine and every backend share: the graph, the weight formats, the step and the trait.

pub mod as_bytes;
mod backend;
mod check;
mod checked;
mod error;
mod expert_cache;
mod filter;
mod footprint;
pub mod format;
mod graph;
mod group;
mod journal;
mod needs;
mod op;
pub mod pools;
mod routing;
pub mod sampling;
mod sharing;
mod step;
mod weight;

pub use backend::{
    Backend, KernelTime, Later, Limits, Loan, Monitor, Picked, Piecewise, Row, Stage,
};
pub use checked::Checked;
pub use error::{Error, Result};
pub use expert_cache::{CACHED_ROWS, ExpertUses};
pub use filter::{COLDEST, FARTHEST, Filter};
pub use footprint::{Footprint, PINNED_BYTES, Sizes};
pub use format::Format;
pub use graph::*;
pub use group::{Member, receive_promptly};
pub use journal::{Change, Kept, Outer};
pub use needs::{Matrices, Needs, Scratch, State};
pub use op::*;
pub use routing::Choice;
pub use sampling::{Draw, Guess, Sampled};
pub use sharing::Sharing;
pub use step::{AXES, Check, Embeddings, HISTORY, PAGE, Pool, Slots, Span, Step, Token};
pub use weight::{Band, Bytes, RowSelection, Weight};
