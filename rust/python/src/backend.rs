//! Where a graph runs, and the backend that runs it there.

use std::path::PathBuf;

use cuca_graph::{Backend, Checked, Error, Graph, Limits, Monitor, Result};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    /// As `str(LocalDevice)`.
    pub device: String,
    #[serde(default)]
    pub kernels: Kernels,
    /// For the CPU. By default, its physical cores.
    pub threads: Option<usize>,
    /// A GPU's compiled kernels are kept under it; without one, only in memory.
    pub cache_dir: Option<PathBuf>,
    /// The nodes that a GPU leaves to the CPU.
    #[serde(default)]
    pub host_nodes: Vec<usize>,
    /// The bytes of GPU memory for a cache of those nodes' experts.
    #[serde(default)]
    pub expert_cache: usize,
    /// The most bytes of those nodes' weights that may be pinned.
    #[serde(default)]
    pub pinned: usize,
    /// A GPU's `cuca_gpu::Tuning`.
    #[serde(default)]
    pub tuning: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Kernels {
    #[default]
    Tuned,
    Burn,
}

impl Target {
    /// Call it on the thread that will use the backend.
    pub fn open(&self, graph: Graph, limits: Limits, monitor: Monitor) -> Result<Box<dyn Backend>> {
        let open = |graph| self.open_unchecked(graph, limits, monitor);
        Ok(Box::new(Checked::open(graph, limits, open)?))
    }

    fn open_unchecked(
        &self,
        graph: Graph,
        limits: Limits,
        monitor: Monitor,
    ) -> Result<Box<dyn Backend>> {
        if self.device != "cpu" {
            return self.open_gpu(graph, limits, monitor);
        }
        if self.kernels == Kernels::Burn {
            return Err(Error::Config(
                "kernels=\"burn\" is for GPUs: the CPU has one set of kernels".into(),
            ));
        }
        Ok(self.open_cpu(graph, limits)?)
    }

    fn open_cpu(&self, graph: Graph, limits: Limits) -> Result<Box<cuca_cpu::Cpu>> {
        let threads = self.threads.unwrap_or_else(cuca_cpu::default_threads);
        cuca_cpu::Cpu::new(graph, limits, threads).map(Box::new)
    }

    #[cfg(feature = "gpu")]
    fn open_gpu(&self, graph: Graph, limits: Limits, monitor: Monitor) -> Result<Box<dyn Backend>> {
        let options = cuca_gpu::Options {
            device: self.device.clone(),
            eager: self.kernels == Kernels::Burn,
            cache_dir: self.cache_dir.clone(),
            tuning: serde_json::from_value(self.tuning.clone().into())
                .map_err(|why| Error::Config(format!("bad tuning: {why}")))?,
        };
        let open = |graph| Ok(self.open_cpu(graph, limits)? as _);
        let host = cuca_gpu::Host {
            nodes: &self.host_nodes,
            expert_cache: self.expert_cache,
            pinned: self.pinned,
            open: &open,
        };
        cuca_gpu::load(
            graph,
            Some(host).filter(|host| !host.nodes.is_empty()),
            limits,
            &options,
            monitor,
        )
    }

    #[cfg(not(feature = "gpu"))]
    fn open_gpu(&self, _: Graph, _: Limits, _: Monitor) -> Result<Box<dyn Backend>> {
        Err(Error::Device(format!(
            "device `{}` cannot be used: this build of the engine has no GPU feature",
            self.device
        )))
    }
}
