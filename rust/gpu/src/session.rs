//! A backend's stay on a device: start-up, panics as errors, and giving the memory back.

use cubecl::Device;
use cubecl::future::block_on;
use cubecl::prelude::Client;
use cuca_graph::{Backend, Draw, Error, KernelTime, Pool, Result, Sampled, Step};

use crate::{Card, Options, cache, drivers};

pub struct Session {
    backend: Box<dyn Backend>,
    /// Declared last, so that it is dropped after the backend's buffers.
    tenancy: Tenancy,
}

struct Tenancy {
    name: String,
    client: Client,
}

impl Session {
    pub fn start(
        options: &Options,
        build: impl FnOnce(&Device, &Card) -> Result<Box<dyn Backend>>,
    ) -> Result<Box<dyn Backend>> {
        let name = &options.device;
        let choice = drivers::choose(name)?;
        let _selected = cache::select(options.cache_dir.as_deref(), &choice);
        let tenancy = Tenancy { name: name.clone(), client: choice.connect()? };
        let backend =
            guard(name, || build(&choice.device, &choice.card)).map_err(|error| match error {
                Error::OutOfMemory { message, needed, available: None } => {
                    Error::OutOfMemory { message, needed, available: choice.card.free_memory }
                }
                error => error,
            })?;
        cache::seal();
        Ok(Box::new(Self { backend, tenancy }))
    }
}

/// CubeCL reports some of a driver's failures by panicking.
fn guard<T>(device: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    Error::catch(|cause| Error::Device(format!("device `{device}` failed: {cause}")), work)
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        // CubeCL pools what is freed. The first wait ends the work that still holds buffers, and
        // the second is where wgpu destroys them. A lost device has nothing to give back.
        let _ = guard(&self.name, || {
            let _ = block_on(self.client.sync());
            let _ = self.client.memory_cleanup();
            let _ = block_on(self.client.sync());
            Ok(())
        });
        cache::seal();
    }
}

#[deny(clippy::missing_trait_methods)]
impl Backend for Session {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        guard(&self.tenancy.name, || self.backend.forward(step, inputs))
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        guard(&self.tenancy.name, || self.backend.read(output))
    }

    fn wait(&mut self) -> Result<()> {
        guard(&self.tenancy.name, || self.backend.wait())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        guard(&self.tenancy.name, || self.backend.sample(draws))
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        guard(&self.tenancy.name, || self.backend.collect())
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        guard(&self.tenancy.name, || self.backend.profile())
    }

    fn queues_ahead(&self) -> bool {
        self.backend.queues_ahead()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        guard(&self.tenancy.name, || self.backend.copy_page(pool, from, to))
    }
}
