//! The CPU backend. A row's result depends on neither the batch, the chunk nor the thread count.

#[cfg(target_endian = "big")]
compile_error!("weights are read in place, as little-endian words");

mod backend;
mod cores;
mod level;
mod math;
mod matmul;
mod memory;
mod numa;
mod ops;
mod output;
mod pool;
mod simd;
mod values;

pub use backend::Cpu;
pub use cores::default_threads;
pub use level::{Level, simd_level};
