//! A backend's stay on a device: start-up, panics as errors, and giving the memory back.

use std::time::Duration;

use cubecl::Device;
use cubecl::prelude::Client;
use cubecl_environment::stream::StreamId;
use cuca_graph::{
    Backend, Draw, Error, ExpertUses, Guess, KernelTime, Later, Loan, Member, Pool, Result, Row,
    Sampled, Step,
};

use crate::cubecl_ext::cache::{self, Cache};
use crate::cubecl_ext::streams::idle_streams;
use crate::cubecl_ext::waiting::block_on;
use crate::{Card, Options, device};

pub struct Session {
    backend: Box<dyn Backend>,
    /// Declared last, so that it is dropped after the backend's buffers.
    tenancy: Tenancy,
}

struct Tenancy {
    name: String,
    client: Client,
    stream: StreamId,
    cache: Option<Cache>,
}

impl Session {
    pub fn start(
        options: &Options,
        build: impl FnOnce(&Device, &Card, Option<device::Waiter>) -> Result<Box<dyn Backend>>,
    ) -> Result<Box<dyn Backend>> {
        let name = &options.device;
        let choice = device::choose(name)?;
        cache::configure();
        let cache = options.cache_dir.as_ref().and_then(|root| Cache::open(root, &choice));
        let (client, waiter) = choice.connect()?;
        let tenancy = Tenancy::new(name, client, cache);
        let backend = tenancy.run(|| build(&choice.device, &choice.card, waiter)).map_err(
            |error| match error {
                Error::OutOfMemory { message, needed, available: None } => {
                    Error::OutOfMemory { message, needed, available: choice.card.free_memory }
                }
                error => error,
            },
        )?;
        tenancy.cache.iter().for_each(Cache::save);
        Ok(Box::new(Self { backend, tenancy }))
    }
}

impl Tenancy {
    fn new(name: &str, client: Client, cache: Option<Cache>) -> Self {
        let stream = idle_streams().pop().unwrap_or_else(StreamId::allocate);
        Self { name: name.into(), client, stream, cache }
    }

    /// Works on this backend's stream. CubeCL reports some of a driver's failures by panicking.
    fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let failed = |cause| Error::Device(format!("device `{}` failed: {cause}", self.name));
        Error::catch(failed, || self.stream.executes(work))
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        // CubeCL pools what is freed. The first wait ends the work that still holds buffers, and
        // the second is where wgpu destroys them. A lost device has nothing to give back.
        let sound = self.run(|| {
            let _ = block_on(self.client.sync());
            // A clean-up is refused for as long as another model's load records a graph.
            let cleaned = (0..100).any(|attempt| {
                std::thread::sleep(Duration::from_millis(attempt.min(20)));
                self.client.memory_cleanup().is_ok()
            });
            Ok(cleaned & block_on(self.client.sync()).is_ok())
        });
        if sound == Ok(true) {
            idle_streams().push(self.stream);
        }
        self.cache.iter().for_each(Cache::save);
    }
}

#[deny(clippy::missing_trait_methods)]
impl Backend for Session {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        self.tenancy.run(|| self.backend.forward(step, inputs))
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.tenancy.run(|| self.backend.read(output))
    }

    fn read_later(&mut self, output: usize) -> Result<Later> {
        self.tenancy.run(|| self.backend.read_later(output))
    }

    fn forward_from(&mut self, step: &Step, inputs: &[Vec<Row>], given: &[Row]) -> Result<()> {
        self.tenancy.run(|| self.backend.forward_from(step, inputs, given))
    }

    fn wait(&mut self) -> Result<()> {
        self.tenancy.run(|| self.backend.wait())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.tenancy.run(|| self.backend.sample(draws))
    }

    fn guess(&mut self, guesses: &[Guess], first: usize) -> Result<()> {
        self.tenancy.run(|| self.backend.guess(guesses, first))
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.tenancy.run(|| self.backend.collect())
    }

    fn lend(&mut self, outputs: &[usize]) -> Result<Option<Loan>> {
        self.tenancy.run(|| self.backend.lend(outputs))
    }

    fn borrow(&mut self, loan: Loan, vocabulary: usize) -> Result<Option<u32>> {
        self.tenancy.run(|| self.backend.borrow(loan, vocabulary))
    }

    fn join(&mut self, member: Member) -> Result<()> {
        self.tenancy.run(|| self.backend.join(member))
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        self.tenancy.run(|| self.backend.profile())
    }

    fn queues_ahead(&self) -> bool {
        self.backend.queues_ahead()
    }

    fn accepts_guesses(&self) -> bool {
        self.backend.accepts_guesses()
    }

    fn keep(&mut self, kept: &[cuca_graph::Kept]) -> Result<()> {
        self.tenancy.run(|| self.backend.keep(kept))
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        self.backend.step_tokens(depth)
    }

    fn expert_uses(&self) -> ExpertUses {
        self.backend.expert_uses()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.tenancy.run(|| self.backend.copy_page(pool, from, to))
    }
}
