//! The GPU backend, and the only user of burn and CubeCL.

mod cache;
mod drivers;
mod eager;
mod session;
mod source;

use std::path::PathBuf;

use cuca_graph::{Backend, Error, Graph, Limits, Monitor, Result};

pub use drivers::{Card, Kind, Survey, survey};
use session::Session;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// As `str(LocalDevice)`: `cuda:0`, `vulkan`, `metal:integrated:1`.
    pub device: String,
    /// Run burn's stock operations in place of the tuned kernels.
    pub eager: bool,
    /// Compiled kernels are kept under it; without one, only in memory.
    pub cache_dir: Option<PathBuf>,
}

/// Makes a graph ready on a GPU. Call it on the thread that will use the backend.
pub fn load(
    graph: Graph,
    limits: Limits,
    options: &Options,
    monitor: Monitor,
) -> Result<Box<dyn Backend>> {
    Session::start(options, |device| {
        if options.eager {
            return Ok(Box::new(eager::Eager::new(device, graph, limits, monitor)?));
        }
        Err(Error::Device("this build has no tuned kernels: pass kernels=\"burn\"".into()))
    })
}
