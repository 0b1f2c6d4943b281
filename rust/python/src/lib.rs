//! The Python extension: thin glue over the other crates, typed by `python/cuca/_native.pyi`.

pub mod backend;
pub mod devices;
pub mod engine;
pub mod errors;
pub mod footprint;
pub mod gguf;
pub mod graph;
pub mod interrupt;
pub mod runner;
pub mod spec;
pub mod stages;
pub mod tokenizer;

use pyo3::prelude::*;

/// Counts changes to the data that Python hands over. `cuca._runtime` refuses a module with another.
const GRAPH_SCHEMA: u32 = 2;

const FEATURES: [(&str, bool); 4] = [
    ("cuda", cfg!(feature = "cuda")),
    ("metal", cfg!(feature = "metal")),
    ("vulkan", cfg!(feature = "vulkan")),
    ("rocm", cfg!(feature = "rocm")),
];

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    errors::silence_panics();
    let features: Vec<_> = FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name).collect();
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("GRAPH_SCHEMA", GRAPH_SCHEMA)?;
    module.add("FEATURES", features)?;
    #[cfg(feature = "gpu")]
    module.add("BUILD", cuca_gpu::BUILD)?;
    #[cfg(not(feature = "gpu"))]
    module.add("BUILD", "")?;
    devices::register(module)?;
    engine::register(module)?;
    footprint::register(module)?;
    gguf::register(module)?;
    graph::register(module)?;
    runner::register(module)?;
    stages::register(module)?;
    tokenizer::register(module)?;
    Ok(())
}
