//! Compiles every kernel at load, and captures the small steps as graphs.

use std::cell::RefCell;
use std::sync::PoisonError;
use std::time::Duration;

use cubecl::client::Graph;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use cuca_graph::{KernelTime, Monitor, PAGE, Result, Span, Stage, Step, Token};

use super::pace;
use super::resident::Resident;
use super::shapes::captured_shapes;
use super::table::StepShape;
use crate::cubecl_ext::scalars::add_spare_scalars;
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{failed, refused_or_failed};
use crate::device::{Answer, RECORDING};
use crate::ops::{Purpose, run, run_node};
use crate::weights::offload::Placement;

pub struct CapturedGraph {
    pub shape: StepShape,
    /// For each stretch, one for each of its submissions: none if it is not on the device.
    graphs: Vec<Vec<Graph>>,
    /// What they use of the scratch memory, which may since have grown into other buffers.
    _scratch: Vec<Handle>,
}

fn capture(model: &Resident, shape: StepShape, purpose: Purpose, nodes: &[usize]) -> Result<Graph> {
    let _alone = RECORDING.lock().unwrap_or_else(PoisonError::into_inner);
    let client = &model.memory.client;
    let record = |finish: fn(&Client) -> Answer<()>| {
        client.graph_prepare().map_err(failed)?;
        let launched = run(model, shape, Purpose::Compile, nodes)
            .and_then(|()| client.start_capture().map_err(failed))
            .and_then(|()| run(model, shape, purpose, nodes))
            .and_then(|()| finish(client).map_err(failed));
        launched.and(client.stop_capture().map_err(failed))
    };
    // Overlapping only saves time. A graph that it failed on may be half changed, so is not kept.
    #[cfg(feature = "cuda")]
    if let Ok(graph) = record(crate::cubecl_ext::dependent_launch::overlap_kernels) {
        return Ok(graph);
    }
    record(|_| Ok(()))
}

impl CapturedGraph {
    fn of(model: &Resident, shape: StepShape, graphs: Vec<Vec<Graph>>) -> Self {
        Self { shape, graphs, _scratch: model.scratch.borrow().values().cloned().collect() }
    }

    fn record(model: &Resident, shape: StepShape) -> Result<Self> {
        model.memory.write(&model.table, 0, shape.encode(&Step::default()));
        let graphs = model.stretches.iter().map(|stretch| {
            let nodes: Vec<_> = stretch.nodes.clone().collect();
            let runs = pace::submissions(model, shape, &nodes).into_iter();
            runs.filter(|_| stretch.is_queued(model, shape))
                .map(|nodes| capture(model, shape, Purpose::Run, nodes))
                .collect()
        });
        Ok(Self::of(model, shape, graphs.collect::<Result<_>>()?))
    }

    pub fn run(&self, model: &Resident, stretch: usize) -> Result<()> {
        // SAFETY: `Resident` and `_scratch` keep every buffer alive, and one thread does all the
        // launches and transfers.
        let replay = |graph: &Graph| unsafe { graph.replay() }.map_err(failed);
        pace::submit_each(model, &self.graphs[stretch], replay)
    }
}

/// One sequence's first `len` tokens, on page 0 and slot 0.
pub fn warm_up_step(len: usize, output_rows: usize) -> Step {
    let pages = vec![0; len.div_ceil(PAGE)];
    let span = Span { len, output_rows, windowed_pages: pages.clone(), pages, ..Span::default() };
    Step { tokens: vec![Token::Id(0); len], spans: vec![span], ..Step::default() }
}

fn settle(model: &Resident) -> Result<()> {
    let written =
        model.values.iter().chain(model.caches.values().flatten()).chain(&model.recurrences.states);
    block_on(model.memory.client.sync_buffers(written)).map_err(refused_or_failed)
}

/// Meets every kernel and scratch size that a step can need, largest first, once `ready` holds.
pub fn warm_up(model: &Resident, monitor: Monitor, ready: impl Fn() -> bool) -> Result<()> {
    let (limits, indexes) = (&model.limits, model.placed(|placement| placement != Placement::Host));
    let nodes = indexes.len();
    let sizes = (0..=limits.tokens.next_power_of_two().ilog2())
        .rev()
        .map(|power| limits.tokens.min(1 << power));
    let steps = sizes
        .map(|len| warm_up_step(len, limits.output_rows.min(len)))
        .chain([warm_up_step(limits.tokens.min(2), 1)]);
    let mut passes: Vec<_> = steps
        .map(|step| (StepShape { depth: limits.context, ..StepShape::of(&step) }, step))
        .collect();
    // Up to this depth, sparse attention takes the kernels of dense attention.
    if let Some(depth) = model.graph.dense_depth().filter(|&depth| depth < limits.context) {
        let shallow = passes.clone().into_iter();
        passes.extend(shallow.map(|(shape, step)| (StepShape { depth, ..shape }, step)));
    }
    passes.extend(captured_shapes(model).into_iter().map(|shape| (shape, Step::default())));
    let total = (passes.len() * nodes) as u64;
    while !ready() {
        monitor(Stage::Compile, 0, total)?;
        std::thread::sleep(Duration::from_millis(20));
    }
    crate::ops::journal::warm_up(model);
    for (number, (shape, step)) in passes.iter().enumerate() {
        model.memory.write(&model.table, 0, shape.encode(step));
        for (node, &index) in indexes.iter().enumerate() {
            run_node(model, *shape, Purpose::Compile, index)?;
            // New kernels turn up in the first layers. Waiting for them keeps cancelling quick.
            if node < 16 || node + 1 == nodes {
                model.memory.client.flush().map_err(refused_or_failed)?;
                monitor(Stage::Compile, (number * nodes + node + 1) as u64, total)?;
            }
        }
        settle(model)?;
    }
    Ok(())
}

/// Call after [`warm_up`].
pub fn record_all(model: &Resident) -> Result<Vec<CapturedGraph>> {
    model.memory.client.memory_cleanup().map_err(failed)?;
    let captured =
        captured_shapes(model).into_iter().map(|shape| CapturedGraph::record(model, shape));
    let captured = captured.collect::<Result<_>>()?;
    add_spare_scalars(model)?;
    Ok(captured)
}

/// Times each kind of launch by replaying it alone, through all layers. `shape` is in the table.
pub fn profile(model: &Resident, shape: StepShape) -> Result<Vec<KernelTime>> {
    let (launches, mut times) = (RefCell::default(), Vec::<KernelTime>::new());
    let nodes = model.placed(|placement| placement == Placement::Device);
    run(model, shape, Purpose::List(&launches), &nodes)?;
    for launch in launches.take() {
        let known = times.iter().position(|time| time.name == launch.label).unwrap_or_else(|| {
            times.push(KernelTime { name: launch.label, launches: 0, seconds: 0.0, bytes: 0 });
            times.len() - 1
        });
        times[known].launches += 1;
        times[known].bytes += launch.bytes as u64;
    }
    for time in &mut times {
        let captured = CapturedGraph::of(
            model,
            shape,
            vec![vec![capture(model, shape, Purpose::Only(&time.name), &nodes)?]],
        );
        add_spare_scalars(model)?;
        let seconds = |repeats: usize| {
            let runs = pace::submissions(model, shape, &nodes);
            pace::submit_each(model, &runs, |nodes| run(model, shape, Purpose::Run, nodes))?;
            block_on(model.memory.client.sync()).map_err(failed)?;
            let start = std::time::Instant::now();
            (0..repeats).try_for_each(|_| captured.run(model, 0))?;
            block_on(model.memory.client.sync()).map_err(failed)?;
            Ok(start.elapsed().as_secs_f64() / repeats as f64)
        };
        // Enough repeats that the one wait is lost among them.
        time.seconds = seconds(((0.01 / seconds(1)?) as usize).clamp(2, 200))?;
    }
    Ok(times)
}
