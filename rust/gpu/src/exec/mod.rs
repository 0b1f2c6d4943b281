//! The tuned backend: our own CubeCL kernels, replayed as graphs for decoding.

pub mod capture;
mod carry;
pub mod openings;
pub mod outputs;
pub mod pace;
#[cfg(any(feature = "cuda", feature = "vulkan"))]
mod precompile;
pub mod resident;
mod shapes;
pub mod table;

use std::borrow::Cow;

use cubecl::prelude::Client;
use cuca_graph::{
    Backend, Draw, Error, Graph, Guess, Kept, KernelTime, Later, Limits, Loan, Member, Monitor, Op,
    Pool, Result, Row, Sampled, Step, Storage, Token,
};

use crate::Host;
use crate::cubecl_ext::receipts::{Receipt, Receipts};
use crate::cubecl_ext::waiting::block_on;
use crate::device::Waiter;
use crate::device::hardware::Hardware;
use crate::device::memory::{Memory, failed};
use crate::exchange::Exchange;
use crate::ops::journal::Deferred;
use crate::ops::sample::accept::Checks;
use crate::ops::sample::{Sampler, borrow, lend};
use crate::ops::{Columns, Purpose, copy_quads};
use crate::weights::Uploader;
use crate::weights::offload::{Hosting, Offload, Placement, own_state, placements};
use capture::CapturedGraph;
use carry::{Carry, Feed};
use resident::Resident;
use table::StepShape;

pub struct Tuned {
    /// In a split by row.
    exchange: Option<Exchange>,
    captured: Vec<CapturedGraph>,
    sampler: Sampler,
    offload: Option<Offload>,
    model: Resident,
    whole_sequences: bool,
    /// The latest step's own shape, and the one that it ran as.
    latest: (StepShape, StepShape),
    deferred: Deferred,
    /// For the work that the latest draws depend on.
    receipt: Option<Receipt>,
    /// The rows of the latest loan that it took.
    lent: Vec<Columns>,
}

fn load_and_compile(
    graph: Graph,
    hosting: &Hosting,
    limits: Limits,
    hardware: Hardware,
    memory: Memory,
    monitor: Monitor,
) -> Result<Resident> {
    let load = |graph, ready: &dyn Fn() -> bool| {
        let upload = |weights: Uploader| weights.upload(monitor, hardware.unified);
        let model =
            Resident::load(graph, hosting, limits, hardware.clone(), memory.clone(), upload)?;
        capture::warm_up(&model, monitor, ready)?;
        Ok(model)
    };
    // A software driver compiles a kernel again when it first runs, so it would gain nothing.
    #[cfg(any(feature = "cuda", feature = "vulkan"))]
    if let Some(compile) = crate::cubecl_ext::compilers::for_device(&memory.client)
        && !hardware.software
    {
        let description = (graph.clone(), hosting, limits, hardware.clone());
        let compiler = (&memory.client, compile);
        return precompile::compiling(compiler, description, |ready| load(graph, ready));
    }
    load(graph, &|| true)
}

impl Tuned {
    pub fn new(
        client: Client,
        hardware: Hardware,
        waiter: Option<Waiter>,
        graph: Graph,
        host: Option<Host>,
        limits: Limits,
        monitor: Monitor,
    ) -> Result<Self> {
        let memory = Memory { client, largest_buffer: hardware.largest_buffer };
        let placements = placements(&graph, host.map_or(&[], |host| host.nodes))?;
        let cpu = host
            .map(|host| (host.open)(own_state(&graph, &placements, Placement::Host)))
            .transpose()?;
        let graph =
            if cpu.is_some() { own_state(&graph, &placements, Placement::Device) } else { graph };
        let hosting = Hosting { placements, expert_cache: host.map_or(0, |it| it.expert_cache) };
        let model = load_and_compile(graph, &hosting, limits, hardware, memory, monitor)?;
        let (captured, empty) = (capture::record_all(&model)?, StepShape::of(&Step::default()));
        let offload = cpu
            .map(|cpu| Offload::new(&model, cpu, host.map_or(0, |it| it.pinned), monitor))
            .transpose()?;
        let mut sampler = Sampler::new(waiter);
        sampler.warm_up(&model)?;
        if !model.hardware.software && (model.given.1 > 0 || !model.graph.inputs.is_empty()) {
            Carry::warm_up(&model);
        }
        let whole_sequences = model.graph.whole_sequences();
        Ok(Self {
            exchange: None,
            captured,
            sampler,
            offload,
            model,
            whole_sequences,
            latest: (empty, empty),
            deferred: Deferred::default(),
            receipt: None,
            lent: vec![],
        })
    }

    /// Fails if the device left any of its work undone.
    fn check_receipts(&self) -> Result<()> {
        self.model.receipts.iter().try_for_each(|receipts| receipts.request().check())
    }

    /// Looks up and sends the rows of the embedding tables that stay in the file.
    fn gather(&mut self, step: &Step) -> Result<()> {
        let model = &self.model;
        for (&node, (table, rows)) in &model.hosted {
            let table = &model.graph.weights[*table];
            let ids = step.tokens.iter().map(|token| match *token {
                Token::Id(id) => Ok(id),
                Token::Given(_) => Ok(0),
                Token::Sampled(draw) => self.sampler.token(model, draw),
            });
            let mut ids = ids.collect::<Result<Vec<_>>>()?;
            if let Op::Ngrams(op) = &model.graph.nodes[node].op {
                ids = op.rows(step, &ids);
            }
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
            model.memory.write(rows, 0, words);
        }
        Ok(())
    }

    fn read_any_guesses(&mut self) -> Result<()> {
        if !self.sampler.has_guessed() {
            return Ok(());
        }
        self.receipt = self.model.receipts.as_ref().map(Receipts::request);
        self.sampler.read_guesses(&self.model)
    }

    /// Queues a step. Those of its inputs and embeddings that are not written yet are in rows.
    fn queue(&mut self, step: &Step, inputs: &[Vec<Row>], given: &[Row]) -> Result<()> {
        let mut step = Cow::Borrowed(step);
        if self.whole_sequences {
            step.to_mut().use_scratch_pages();
        }
        let step = &*step;
        self.gather(step)?;
        let model = &self.model;
        let feed = Feed { inputs, given, lent: &self.lent, ran: self.latest.1 };
        let own = StepShape::of(step);
        let holding = self.captured.iter().filter(|captured| captured.shape.holds(&own));
        let captured = holding.min_by_key(|captured| captured.shape.cascade != own.cascade);
        let shape = captured.map_or(own, |captured| captured.shape);
        self.latest = (own, shape);
        self.deferred = Deferred::of(step);
        let mut words = shape.encode(step);
        let checks = Checks::append(&mut words, shape, step);
        let carries = feed.send(model, step, checks, &mut words);
        model.memory.write(&model.table, 0, words);
        checks.run(model);
        carries.iter().for_each(|carry| carry.run(model));
        if let Some(exchange) = &mut self.exchange {
            // Only the main GPU of a split is ever read from.
            return exchange
                .forward(model, self.latest, captured)
                .and_then(|()| self.check_receipts());
        }
        match (&mut self.offload, captured) {
            (Some(offload), _) => offload.forward(model, step, self.latest, captured),
            (None, Some(captured)) => {
                (0..model.stretches.len()).try_for_each(|all| captured.run(model, all))
            }
            (None, None) => {
                let nodes = model.placed(|_| true);
                pace::submit_each(model, &pace::submissions(model, shape, &nodes), |nodes| {
                    crate::ops::run(model, shape, Purpose::Run, nodes)
                })
            }
        }
    }
}

impl Backend for Tuned {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        self.model.write_given(step);
        for (port, rows) in self.model.graph.inputs.iter().zip(inputs) {
            self.model.write_value(port.value, rows);
        }
        self.queue(step, &[], &[])
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.check_receipts()?;
        Ok(self
            .model
            .read_values(&[self.model.graph.outputs[output].value], self.latest)?
            .remove(0))
    }

    fn read_later(&mut self, output: usize) -> Result<Later> {
        Ok(outputs::read_later(&self.model, output, self.latest))
    }

    fn forward_from(&mut self, step: &Step, inputs: &[Vec<Row>], given: &[Row]) -> Result<()> {
        self.queue(step, inputs, given)
    }

    fn wait(&mut self) -> Result<()> {
        block_on(self.model.memory.client.sync()).map_err(failed)?;
        self.check_receipts()
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.receipt = self.model.receipts.as_ref().map(Receipts::request);
        self.sampler.queue(&self.model, draws)
    }

    fn guess(&mut self, guesses: &[Guess], first: usize) -> Result<()> {
        self.sampler.guess(&self.model, guesses, first)
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.read_any_guesses()?;
        let sampled = self.sampler.results(&self.model)?.to_vec();
        self.receipt.take().map_or(Ok(()), Receipt::check).map(|()| sampled)
    }

    fn lend(&mut self, outputs: &[usize]) -> Result<Option<Loan>> {
        self.read_any_guesses()?;
        Ok(self.sampler.choosing().map(|draws| lend(&self.model, draws, outputs, self.latest)))
    }

    fn borrow(&mut self, loan: Loan, vocabulary: usize) -> Result<Option<u32>> {
        let taken = self.queues_ahead().then(|| borrow(&self.model, loan, vocabulary));
        let Some(rows) = taken.flatten() else { return Ok(None) };
        self.lent = rows;
        Ok(Some(self.model.limits.output_rows as u32))
    }

    fn queues_ahead(&self) -> bool {
        let waits = self.exchange.as_ref().is_some_and(|exchange| exchange.waits);
        self.model.hosted.is_empty() && self.offload.is_none() && !waits
    }

    fn accepts_guesses(&self) -> bool {
        // Only the main GPU of a split has the draws.
        self.queues_ahead() && self.exchange.is_none()
    }

    fn keep(&mut self, kept: &[Kept]) -> Result<()> {
        self.deferred.keep(&self.model, kept);
        Ok(())
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        // Weights that are streamed cross the bus once a step, however short it is.
        pace::step_tokens(&self.model, depth).filter(|_| self.offload.is_none())
    }

    fn expert_uses(&self) -> cuca_graph::ExpertUses {
        self.offload.iter().map(Offload::expert_uses).sum()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let model = &self.model;
        let caches = model.graph.caches.iter().enumerate();
        for (id, cache) in caches.filter(|(_, cache)| cache.pool() == pool && cache.heads > 0) {
            for (handle, bytes) in model.caches[&Storage::Cached(id)].iter().zip(cache.page_bytes())
            {
                let quads = bytes / 16;
                let [from, to] = [from, to].map(|page| page as usize * quads);
                // SAFETY: both pages are in the pool.
                unsafe { copy_quads(&model.memory.client, handle, from, to, quads) };
            }
        }
        self.offload.as_mut().map_or(Ok(()), |offload| offload.copy_page(pool, from, to))
    }

    fn join(&mut self, member: Member) -> Result<()> {
        if self.offload.is_some() {
            return Err(Error::Config("a split by row takes no host nodes".into()));
        }
        self.exchange = Some(Exchange::open(&self.model.memory, member)?);
        Ok(())
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        capture::profile(&self.model, self.latest.1)
    }
}
