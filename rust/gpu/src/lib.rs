//! The GPU backend, and the only user of burn and CubeCL.

mod cache;
mod drivers;
mod eager;
mod session;
mod source;

use std::path::PathBuf;

use cubecl::prelude::Client;
use cuca_graph::{Backend, Graph, Limits, Monitor, Result};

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
    if let Some(card) = options.device.strip_prefix("source:") {
        return tuned(source::client(card, options.cache_dir.as_deref())?, graph, limits, monitor);
    }
    Session::start(options, |device| match options.eager {
        true => Ok(Box::new(eager::Eager::new(device, graph, limits, monitor)?)),
        false => tuned(device.client(), graph, limits, monitor),
    })
}

fn tuned(_: Client, _: Graph, _: Limits, _: Monitor) -> Result<Box<dyn Backend>> {
    Err(cuca_graph::Error::Device("this build has no tuned kernels: pass kernels=\"burn\"".into()))
}
