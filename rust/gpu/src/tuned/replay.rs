//! Compiles every kernel at load, and records the small steps as graphs to replay.

use std::cell::RefCell;
use std::sync::PoisonError;
use std::time::Duration;

use cubecl::client::Graph;
use cubecl::server::Handle;
use cuca_graph::{KernelTime, Limits, Monitor, PAGE, Result, Span, Stage, Step, Token};

use super::launch::{Purpose, copy_quads, run, run_node};
use super::memory::failed;
use super::offload::Seat;
use super::resident::Resident;
use super::table::StepShape;
use crate::drivers::{RECORDING, SUBMITTED_LAUNCHES};
use crate::waiting::block_on;

/// A step of no more tokens, all of them picked, is padded to one of these sizes and replayed.
const BUCKETS: [usize; 6] = [1, 2, 4, 8, 16, 32];
/// Contexts up to which attention is launched differently.
const DEPTHS: [usize; 3] = [128, 256, 512];

pub struct Replay {
    pub shape: StepShape,
    /// One for each stretch that is on the device.
    graphs: Vec<Option<Graph>>,
    /// What they use of the scratch memory, which may since have grown into other buffers.
    _scratch: Vec<Handle>,
}

fn capture(on: &Resident, shape: StepShape, purpose: Purpose, nodes: &[usize]) -> Result<Graph> {
    let _alone = RECORDING.write().unwrap_or_else(PoisonError::into_inner);
    let client = &on.memory.client;
    client.graph_prepare().map_err(failed)?;
    let warm = run(on, shape, Purpose::Compile, nodes);
    let launched = warm
        .and_then(|()| client.start_capture().map_err(failed))
        .and_then(|()| run(on, shape, purpose, nodes));
    #[cfg(feature = "cuda")]
    let launched =
        launched.and_then(|()| crate::drivers::overlap::overlap_kernels(client).map_err(failed));
    let graph = client.stop_capture().map_err(failed);
    launched.and(graph)
}

/// Call after recording, on Vulkan and Metal, before any launch that is not replayed.
///
/// CubeCL 0.11.3 keeps launches' scalars in a cache of 512 buffers, and a graph pins those that it
/// uses. With few left unpinned, one is evicted and overwritten while a launch that reads it still
/// waits for its submission: that launch computes garbage, or never ends. The cache may outgrow its
/// limit during a capture, so an abandoned one adds more spare entries than a submission can use.
fn add_spare_scalars(on: &Resident) -> Result<()> {
    let client = &on.memory.client;
    if !client.name().starts_with("wgpu") {
        return Ok(());
    }
    client.graph_prepare().map_err(failed)?;
    for spare in 0..2 * SUBMITTED_LAUNCHES {
        // SAFETY: it copies nothing.
        unsafe { copy_quads(client, &on.nothing, spare, 0, 0) };
    }
    // To stop a capture that never started is an error, and the only way to abandon it.
    drop(client.stop_capture());
    Ok(())
}

impl Replay {
    fn of(on: &Resident, shape: StepShape, graphs: Vec<Option<Graph>>) -> Self {
        Self { shape, graphs, _scratch: on.scratch.borrow().values().cloned().collect() }
    }

    fn record(on: &Resident, shape: StepShape) -> Result<Self> {
        on.memory.write(&on.table, 0, shape.encode(&Step::default()));
        let graphs = on.stretches.iter().map(|stretch| {
            let nodes: Vec<_> = stretch.nodes.clone().collect();
            (stretch.seat == Seat::Device)
                .then(|| capture(on, shape, Purpose::Run, &nodes))
                .transpose()
        });
        Ok(Self::of(on, shape, graphs.collect::<Result<_>>()?))
    }

    pub fn holds(&self, step: &StepShape) -> bool {
        let own = &self.shape;
        step.picks_all()
            && step.tokens <= own.tokens
            && step.longest <= own.longest
            && step.depth <= own.depth
    }

    pub fn run(&self, stretch: usize) -> Result<()> {
        let Some(graph) = &self.graphs[stretch] else { return Ok(()) };
        // SAFETY: `Resident` and `_scratch` keep every buffer alive, and one thread does all the
        // launches and transfers.
        unsafe { graph.replay() }.map_err(failed)
    }
}

/// The shapes that get a replay, with the one to prefer first.
fn replayed_shapes(limits: &Limits) -> Vec<StepShape> {
    let mut shapes = vec![];
    let buckets = BUCKETS.into_iter().filter(|&tokens| tokens <= limits.picked);
    for (tokens, fewer) in buckets.zip([0].into_iter().chain(BUCKETS)) {
        let shape =
            StepShape { tokens, picked: tokens, spans: tokens, longest: 1, depth: limits.context };
        let depths = DEPTHS.into_iter().skip(if tokens == 1 { 0 } else { 2 });
        let depths = depths.filter(|&depth| depth < limits.context).chain([limits.context]);
        let all = depths.map(|depth| StepShape { depth, ..shape });
        if fewer < limits.sequences {
            shapes.extend(all.clone());
        }
        if tokens > 1 {
            shapes.extend(all.map(|shape| StepShape { longest: tokens, ..shape }));
        }
    }
    shapes
}

/// One sequence's first `len` tokens, on page 0 and slot 0.
pub fn rehearsal(len: usize, picked: usize) -> Step {
    let pages = vec![0; len.div_ceil(PAGE)];
    let span = Span { len, picked, windowed_pages: pages.clone(), pages, ..Span::default() };
    Step { tokens: vec![Token::Id(0); len], spans: vec![span] }
}

fn settle(on: &Resident) -> Result<()> {
    let written = on.values.iter().chain(on.caches.iter().flatten()).chain(&on.recurrences);
    block_on(on.memory.client.sync_buffers(written)).map_err(failed)
}

/// Meets every kernel and scratch size that a step can need, largest first, once `ready` holds.
pub fn rehearse(on: &Resident, monitor: Monitor, ready: impl Fn() -> bool) -> Result<()> {
    let (limits, indexes) = (&on.limits, on.seated(|seat| seat != Seat::Host));
    let nodes = indexes.len();
    let sizes = (0..=limits.tokens.next_power_of_two().ilog2())
        .rev()
        .map(|power| limits.tokens.min(1 << power));
    let rehearsals = sizes
        .map(|len| rehearsal(len, limits.picked.min(len)))
        .chain([rehearsal(limits.tokens.min(2), 1)]);
    let mut passes: Vec<_> = rehearsals
        .map(|step| (StepShape { depth: limits.context, ..StepShape::of(&step) }, step))
        .collect();
    passes.extend(replayed_shapes(limits).into_iter().map(|shape| (shape, Step::default())));
    let total = (passes.len() * nodes) as u64;
    while !ready() {
        monitor(Stage::Compile, 0, total)?;
        std::thread::sleep(Duration::from_millis(20));
    }
    for (number, (shape, step)) in passes.iter().enumerate() {
        on.memory.write(&on.table, 0, shape.encode(step));
        for (node, &index) in indexes.iter().enumerate() {
            run_node(on, *shape, Purpose::Compile, index)?;
            // New kernels turn up in the first layers. Waiting for them keeps cancelling quick.
            if node < 16 || node + 1 == nodes {
                on.memory.client.flush().map_err(failed)?;
                monitor(Stage::Compile, (number * nodes + node + 1) as u64, total)?;
            }
        }
        settle(on)?;
    }
    Ok(())
}

/// Call after [`rehearse`].
pub fn record_all(on: &Resident) -> Result<Vec<Replay>> {
    on.memory.client.memory_cleanup().map_err(failed)?;
    let replays = replayed_shapes(&on.limits).into_iter().map(|shape| Replay::record(on, shape));
    let replays = replays.collect::<Result<_>>()?;
    add_spare_scalars(on)?;
    Ok(replays)
}

/// Times each kind of launch by replaying it alone, through all layers. `shape` is in the table.
pub fn profile(on: &Resident, shape: StepShape) -> Result<Vec<KernelTime>> {
    let (launches, mut times) = (RefCell::default(), Vec::<KernelTime>::new());
    let nodes = on.seated(|seat| seat == Seat::Device);
    run(on, shape, Purpose::List(&launches), &nodes)?;
    for launch in launches.take() {
        let known = times.iter().position(|time| time.name == launch.label).unwrap_or_else(|| {
            times.push(KernelTime { name: launch.label, launches: 0, seconds: 0.0, bytes: 0 });
            times.len() - 1
        });
        times[known].launches += 1;
        times[known].bytes += launch.bytes as u64;
    }
    for time in &mut times {
        let replay = Replay::of(
            on,
            shape,
            vec![Some(capture(on, shape, Purpose::Only(&time.name), &nodes)?)],
        );
        add_spare_scalars(on)?;
        let seconds = |repeats: usize| {
            run(on, shape, Purpose::Run, &nodes)?;
            settle(on)?;
            let start = std::time::Instant::now();
            (0..repeats).try_for_each(|_| replay.run(0))?;
            block_on(on.memory.client.sync()).map_err(failed)?;
            Ok(start.elapsed().as_secs_f64() / repeats as f64)
        };
        // Enough repeats that the one wait is lost among them.
        time.seconds = seconds(((0.01 / seconds(1)?) as usize).clamp(2, 200))?;
    }
    Ok(times)
}
