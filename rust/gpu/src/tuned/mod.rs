//! The tuned backend: our own CubeCL kernels, replayed as graphs for decoding.

#[cfg(feature = "cuda")]
mod ahead;
mod hardware;
mod kernels;
mod launch;
mod layout;
mod memory;
mod offload;
mod relay;
mod replay;
mod resident;
mod sampler;
mod streaming;
mod table;
mod weights;

use cubecl::prelude::Client;
use cuca_graph::{
    Backend, Draw, Graph, KernelTime, Limits, Monitor, Pool, Result, Sampled, Step, Token,
};

use crate::drivers::Waiter;
use crate::waiting::block_on;
use crate::{Card, Host};
use hardware::Hardware;
use launch::{Purpose, copy_quads};
use memory::{Memory, failed};
use offload::{Offload, Seat, own_state, seats};
use replay::Replay;
use resident::{Resident, page_bytes};
use sampler::Sampler;
use table::StepShape;
use weights::Uploader;

pub struct Tuned {
    replays: Vec<Replay>,
    sampler: Sampler,
    offload: Option<Offload>,
    on: Resident,
    /// The latest step's own shape, and the one that it ran as.
    latest: (StepShape, StepShape),
}

fn load_and_compile(
    graph: Graph,
    seats: &[Seat],
    limits: Limits,
    hardware: Hardware,
    memory: Memory,
    monitor: Monitor,
) -> Result<Resident> {
    let load = |graph, ready: &dyn Fn() -> bool| {
        let upload = |weights: Uploader| weights.upload(monitor);
        let on = Resident::load(graph, seats, limits, hardware, memory.clone(), upload)?;
        replay::rehearse(&on, monitor, ready)?;
        Ok(on)
    };
    #[cfg(feature = "cuda")]
    if crate::drivers::cuda::is_cuda(&memory.client) {
        let model = (graph.clone(), seats, limits, hardware);
        return ahead::compiling(&memory.client, model, |ready| load(graph, ready));
    }
    load(graph, &|| true)
}

impl Tuned {
    pub fn new(
        client: Client,
        card: &Card,
        waiter: Option<Waiter>,
        graph: Graph,
        host: Option<Host>,
        limits: Limits,
        monitor: Monitor,
    ) -> Result<Self> {
        let hardware = Hardware::of(&client, card)?;
        let memory = Memory { client, largest_buffer: hardware.largest_buffer };
        let seats = seats(&graph, host.map_or(&[], |host| host.nodes))?;
        let cpu =
            host.map(|host| (host.open)(own_state(&graph, &seats, Seat::Host))).transpose()?;
        let graph = if cpu.is_some() { own_state(&graph, &seats, Seat::Device) } else { graph };
        let on = load_and_compile(graph, &seats, limits, hardware, memory, monitor)?;
        let (replays, empty) = (replay::record_all(&on)?, StepShape::of(&Step::default()));
        let offload = cpu.map(|cpu| Offload::new(&on, cpu, monitor)).transpose()?;
        let mut sampler = Sampler::new(waiter);
        sampler.warm_up(&on)?;
        Ok(Self { replays, sampler, offload, on, latest: (empty, empty) })
    }

    /// Looks up and sends the rows of the embedding tables that stay in the file.
    fn gather(&mut self, step: &Step) -> Result<()> {
        let on = &self.on;
        for (table, rows) in on.hosted.values() {
            let table = &on.graph.weights[*table];
            let ids = step.tokens.iter().map(|token| match *token {
                Token::Id(id) => Ok(id),
                Token::Sampled(draw) => self.sampler.token(on, draw),
            });
            let ids = ids.collect::<Result<Vec<_>>>()?;
            let mut words = vec![0u32; ids.len() * table.cols];
            let fill = |ids: &[u32], words: &mut [u32]| {
                for (&id, row) in ids.iter().zip(words.chunks_exact_mut(table.cols)) {
                    table.dequantize_row(id as usize, bytemuck::cast_slice_mut(row));
                }
            };
            let share = ids.len().div_ceil(8).max(16);
            std::thread::scope(|scope| {
                let mut shares = ids.chunks(share).zip(words.chunks_mut(share * table.cols));
                let own = shares.next();
                shares.for_each(|(ids, words)| drop(scope.spawn(move || fill(ids, words))));
                own.into_iter().for_each(|(ids, words)| fill(ids, words));
            });
            on.memory.write(rows, 0, words);
        }
        Ok(())
    }
}

impl Backend for Tuned {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        self.gather(step)?;
        let on = &self.on;
        for (&value, rows) in on.graph.inputs.iter().zip(inputs) {
            on.write_value(value, rows);
        }
        let own = StepShape::of(step);
        let replay = self.replays.iter().find(|replay| replay.holds(&own));
        let shape = replay.map_or(own, |replay| replay.shape);
        self.latest = (own, shape);
        on.memory.write(&on.table, 0, shape.encode(step));
        match (&mut self.offload, replay) {
            (Some(offload), _) => offload.forward(on, step, self.latest, replay),
            (None, Some(replay)) => (0..on.stretches.len()).try_for_each(|all| replay.run(all)),
            (None, None) => launch::run(on, shape, Purpose::Run, &on.seated(|_| true)),
        }
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        Ok(self.on.read_values(&[self.on.graph.outputs[output]], self.latest)?.remove(0))
    }

    fn wait(&mut self) -> Result<()> {
        block_on(self.on.memory.client.sync()).map_err(failed)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.sampler.queue(&self.on, draws)
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(self.sampler.results(&self.on)?.to_vec())
    }

    fn queues_ahead(&self) -> bool {
        self.on.hosted.is_empty() && self.offload.is_none()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let on = &self.on;
        for (cache, buffers) in on
            .graph
            .caches
            .iter()
            .zip(&on.caches)
            .filter(|(cache, _)| cache.pool() == pool && cache.heads > 0)
        {
            let quads = page_bytes(cache) / 16;
            let [from, to] = [from, to].map(|page| page as usize * quads);
            for handle in buffers {
                // SAFETY: both pages are in the pool.
                unsafe { copy_quads(&on.memory.client, handle, from, to, quads) };
            }
        }
        self.offload.as_mut().map_or(Ok(()), |offload| offload.copy_page(pool, from, to))
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        replay::profile(&self.on, self.latest.1)
    }
}
