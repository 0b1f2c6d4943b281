//! The tuned backend: our own CubeCL kernels, replayed as graphs for decoding.

mod hardware;
mod kernels;
mod launch;
mod layout;
mod memory;
mod relay;
mod replay;
mod resident;
mod sampler;
mod table;
mod weights;

use cubecl::future::block_on;
use cubecl::prelude::Client;
use cuca_graph::{
    Backend, Draw, Graph, KernelTime, Limits, Monitor, Pool, Result, Rows, Sampled, Step, Token,
};

use crate::Card;
use crate::drivers::Waiter;
use hardware::Hardware;
use kernels::elementwise::copy_within;
use launch::{Purpose, buffer, grid, units};
use memory::{Memory, failed, part, stride};
use replay::Replay;
use resident::{Resident, page_bytes};
use sampler::Sampler;
use table::StepShape;

pub struct Tuned {
    replays: Vec<Replay>,
    sampler: Sampler,
    on: Resident,
    /// The latest step's own shape, and the one that it ran as.
    latest: (StepShape, StepShape),
}

impl Tuned {
    pub fn new(
        client: Client,
        card: &Card,
        waiter: Option<Waiter>,
        graph: Graph,
        limits: Limits,
        monitor: Monitor,
    ) -> Result<Self> {
        let hardware = Hardware::of(&client, card)?;
        let memory = Memory { client, largest_buffer: hardware.largest_buffer };
        let on = Resident::load(graph, limits, hardware, memory, monitor)?;
        let empty = StepShape::of(&Step::default());
        let mut tuned = Self {
            replays: replay::warm_up(&on, monitor)?,
            sampler: Sampler::new(waiter),
            on,
            latest: (empty, empty),
        };
        let outputs = &tuned.on.graph.outputs;
        if outputs.len() == 1
            && tuned.on.graph.values[outputs[0]].rows == Rows::Picked
            && !hardware.software
        {
            tuned.sample(&[Draw {
                adjustments: vec![cuca_graph::sampling::Adjustment {
                    token: 0,
                    penalty: 1.0,
                    bias: 0.0,
                }],
                ..Draw::default()
            }])?;
            tuned.collect()?;
        }
        Ok(tuned)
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
            let width = on.graph.values[value].width;
            let mut words = vec![0; rows.len() / width * stride(width)];
            for (to, from) in words.chunks_exact_mut(stride(width)).zip(rows.chunks_exact(width)) {
                to[..width].copy_from_slice(bytemuck::cast_slice(from));
            }
            on.memory.write(&on.values[value], 0, words);
        }
        let own = StepShape::of(step);
        let replay = self.replays.iter().find(|replay| replay.holds(&own));
        let shape = replay.map_or(own, |replay| replay.shape);
        self.latest = (own, shape);
        on.memory.write(&on.table, 0, shape.encode(step));
        replay.map_or_else(|| launch::run(on, shape, Purpose::Run), Replay::run)
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        let id = self.on.graph.outputs[output];
        let (rows, width) =
            (self.latest.0.count(self.on.graph.values[id].rows), self.on.graph.values[id].width);
        if rows == 0 {
            return Ok(vec![]);
        }
        let bytes =
            self.on.memory.client.read_one(part(&self.on.values[id], 0, 4 * rows * stride(width)));
        let (bytes, mut floats) = (bytes.map_err(failed)?, Vec::with_capacity(rows * width));
        for row in bytemuck::cast_slice::<u8, f32>(&bytes).chunks_exact(stride(width)) {
            floats.extend_from_slice(&row[..width]);
        }
        Ok(floats)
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
        self.on.hosted.is_empty()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let on = &self.on;
        for (cache, buffers) in
            on.graph.caches.iter().zip(&on.caches).filter(|(cache, _)| cache.pool() == pool)
        {
            let quads = page_bytes(cache) / 16;
            for handle in buffers {
                // SAFETY: both pages are in the pool, and the kernel stops at a page's end.
                unsafe {
                    let (cubes, [from, to]) = (
                        grid([quads.div_ceil(128), 1, 1]),
                        [from, to].map(|page| page as usize * quads),
                    );
                    copy_within::launch_unchecked(
                        &on.memory.client,
                        cubes,
                        units(128),
                        buffer(handle),
                        from,
                        to,
                        quads,
                    );
                }
            }
        }
        Ok(())
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        replay::profile(&self.on, self.latest.1)
    }
}
