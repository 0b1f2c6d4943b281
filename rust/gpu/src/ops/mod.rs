//! The operations: each one's CubeCL kernels, and the rules that launch them for one shape of step.
//!
//! One source serves every backend, but for the folders named `nvidia`. Kernels are specialised by
//! comptime values, and a lane past an edge reads a clamped index.
//!
//! Every launch here is unchecked. That is sound because `Graph::check` has matched each view to
//! its value, `Resident` sized each buffer for the limits that `Checked` holds each step to,
//! and `scratch` grows a buffer to the size that a launch names.

pub mod attention;
pub mod cached_experts;
pub mod common;
mod conv;
mod delta;
mod embed;
mod experts;
mod formula;
mod head_matmul;
pub mod journal;
mod map;
pub mod matmul;
mod norm;
mod pool;
pub mod sample;
mod scan;
mod select;

use std::cell::RefCell;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Epilogue, Node, Op, Result, Rows, View};

use crate::device::hardware::Hardware;
use crate::device::memory::stride;
use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::weights::Piece;
use crate::weights::expert_cache::Layer;
use crate::weights::offload::{Placement, Stretch};
use crate::weights::reader::MatrixLaunch;
use common::math::Curve;
use common::rows::{SinkKind, SinkLaunch, SourceLaunch, SourcesLaunch, TableLaunch};
use map::copy_within;
use matmul::prepare::Prepared;
use norm::Kind;

/// Units in a cube that has one for each column.
pub const ACROSS: usize = 128;

pub fn buffer(handle: &Handle) -> BufferArg {
    // SAFETY: no kernel reads a buffer's length; see the module's note on bounds.
    unsafe { BufferArg::from_raw_parts(handle.clone(), 0) }
}

pub fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}

pub fn grid([x, y, z]: [usize; 3]) -> CubeCount {
    CubeCount::Static(x as u32, y as u32, z as u32)
}

/// Copies `count` quads within a buffer.
///
/// # Safety
///
/// Both runs must lie in the buffer.
pub unsafe fn copy_quads(client: &Client, handle: &Handle, from: usize, to: usize, count: usize) {
    let cubes = grid([count.div_ceil(ACROSS).max(1), 1, 1]);
    // SAFETY: the kernel stops at `count`.
    unsafe {
        copy_within::launch_unchecked(client, cubes, units(ACROSS), buffer(handle), from, to, count)
    }
}

fn matrix(piece: &Piece) -> MatrixLaunch {
    let (quads, words) = (buffer(&piece.handle), buffer(&piece.handle));
    MatrixLaunch::new(quads, words, piece.bias_at, piece.layout, piece.scaled)
}

/// Columns of f32 rows in a buffer.
#[derive(Clone)]
pub struct Columns {
    pub handle: Handle,
    pub start: usize,
    pub width: usize,
    pub stride: usize,
}

impl Columns {
    fn whole(handle: Handle, width: usize) -> Self {
        Self { handle, start: 0, width, stride: stride(width) }
    }

    fn source(&self) -> SourceLaunch {
        SourceLaunch::new(buffer(&self.handle), self.start, self.stride)
    }
}

/// Where results go, and the epilogue that they pass through.
#[derive(Clone)]
pub struct Target {
    columns: Columns,
    epilogue: Epilogue,
    /// Where they go as well: see `matmul::handover`.
    handed: Option<Prepared>,
}

impl From<Columns> for Target {
    fn from(columns: Columns) -> Self {
        Self { columns, epilogue: Epilogue::default(), handed: None }
    }
}

/// One launch, for profiles.
pub struct Launch {
    /// The node's name without its layer's number, and the kernel's.
    pub label: String,
    /// Bytes of weights or K/V that it must read.
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Run,
    /// One cube of each launch, which is enough to compile it.
    Compile,
    /// Nothing runs; the launches are listed.
    List(&'a RefCell<Vec<Launch>>),
    /// Only the launches of this label run.
    Only(&'a str),
}

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    model: &'a Resident,
    client: &'a Client,
    hardware: &'a Hardware,
    shape: StepShape,
    purpose: Purpose<'a>,
    index: usize,
    node: &'a Node,
    /// The node's rows, and how many the step has.
    rows: Rows,
    count: usize,
}

/// Where a view is. A pick of every row is not run: its result is its operand.
pub fn locate(model: &Resident, shape: &StepShape, view: View) -> Columns {
    match model.picks.get(&view.value).filter(|_| shape.outputs_all()) {
        Some(x) => {
            locate(model, shape, View { value: x.value, start: x.start + view.start, ..view })
        }
        None => Columns {
            handle: model.values[view.value].clone(),
            start: view.start,
            width: view.width,
            stride: stride(model.graph.values[view.value].width),
        },
    }
}

/// Experts that go through the cache begin with the node before them, and end with the node after.
pub fn run_node(model: &Resident, shape: StepShape, purpose: Purpose, index: usize) -> Result<()> {
    let pass = |index| Pass::new(model, shape, purpose, index);
    let cached = |index| Some((Layer::cached(model, shape, index)?, pass(index)));
    if let Some((layer, before)) = index.checked_sub(1).and_then(cached) {
        before.mix_cached(layer);
    }
    match cached(index) {
        Some((layer, own)) => own.multiply_cached(layer)?,
        None => run_op(pass(index))?,
    }
    if let Some((layer, after)) = cached(index + 1) {
        after.look_up_experts(layer);
    }
    Ok(())
}

fn run_op(pass: Pass) -> Result<()> {
    let (Pass { model, shape, node, count, .. }, out) = (pass, pass.target());
    let picks_all = shape.outputs_all() && model.picks.contains_key(&node.out);
    if count == 0 || picks_all || pass.is_left_to_neighbour() {
        return Ok(());
    }
    match &node.op {
        Op::Embed { .. } | Op::Ngrams(_) => pass.embed(&out),
        Op::Given { x, start, added } => pass.given(*x, *start, *added, &out),
        Op::Map { x } => pass.map(&pass.columns(*x), &out, false),
        Op::Pick { x } => pass.map(&pass.columns(*x), &out, !shape.outputs_all()),
        Op::Lookup { table, axis, .. } => pass.lookup(*table, *axis, &out),
        Op::Pool { x, mean } => pass.pool(*x, *mean, &out),
        Op::Merge { x, rows, mean } => pass.merge_rows(*x, *rows, *mean, &out),
        Op::Gather { x, .. } => pass.gather(&pass.columns(*x), &out),
        Op::Norm { x, norm } => pass.norm(*x, norm, Kind::Rms, &out),
        Op::LayerNorm { x, norm, bias } => {
            pass.norm(*x, norm, Kind::Layer { bias: bias.is_some() }, &out)
        }
        Op::Conv { x, taps, state, bias, .. } => pass.conv(*x, *taps, *state, bias.is_some(), &out),
        Op::Delta(op) => pass.delta(op, &out),
        Op::Scan(op) => pass.scan(op, &out)?,
        Op::Formula(op) => pass.formula(op, &out),
        Op::Select(op) => pass.select(op, &out)?,
        Op::Matmul(op) => pass.matmul(op, &out)?,
        Op::HeadMatmul(op) => pass.head_matmul(op, &out)?,
        Op::Attention(op) => pass.attention(op, &Target { handed: pass.handed_over()?, ..out })?,
        Op::Route(op) => pass.route(op, &out),
        Op::Experts(op) => pass.experts(op, &out)?,
    }
    Ok(())
}

pub fn run(model: &Resident, shape: StepShape, purpose: Purpose, nodes: &[usize]) -> Result<()> {
    nodes.iter().try_for_each(|&index| run_node(model, shape, purpose, index))
}

impl<'a> Pass<'a> {
    fn new(model: &'a Resident, shape: StepShape, purpose: Purpose<'a>, index: usize) -> Self {
        let node = &model.graph.nodes[index];
        let rows = model.graph.values[node.out].rows;
        let (client, hardware, count) = (&model.memory.client, &model.hardware, shape.count(rows));
        Self { model, client, hardware, shape, purpose, index, node, rows, count }
    }

    /// The same step's pass for another node.
    fn at(&self, index: usize) -> Self {
        Self::new(self.model, self.shape, self.purpose, index)
    }

    /// Likewise, if that node has as many rows, and is on the device together with this one.
    fn beside(&self, index: usize) -> Option<Self> {
        let holds_both = |stretch: &Stretch| {
            stretch.placement == Placement::Device
                && [index, self.index].iter().all(|node| stretch.nodes.contains(node))
        };
        let together = self.model.stretches.iter().any(holds_both);
        together.then(|| self.at(index)).filter(|other| other.count == self.count)
    }

    fn previous(&self) -> Option<Self> {
        self.beside(self.index.checked_sub(1)?)
    }

    fn target(&self) -> Target {
        let columns = self.columns(self.model.graph.whole(self.node.out));
        Target { columns, epilogue: self.node.epilogue, handed: None }
    }

    fn columns(&self, view: View) -> Columns {
        locate(self.model, &self.shape, view)
    }

    fn constant(&self, which: usize) -> BufferArg {
        buffer(&self.model.nodes[self.index].constants[which])
    }

    fn nothing(&self) -> BufferArg {
        buffer(&self.model.nothing)
    }

    fn source(&self, view: Option<View>) -> SourceLaunch {
        view.map_or_else(
            || SourceLaunch::new(self.nothing(), 0, 0),
            |view| self.columns(view).source(),
        )
    }

    fn sources(&self, views: impl Iterator<Item = View>) -> SourcesLaunch {
        let mut all = SequenceArg::new();
        views.for_each(|view| all.push(self.source(Some(view))));
        SourcesLaunch::new(all)
    }

    fn sink(&self, Target { columns, epilogue, handed }: &Target) -> SinkLaunch {
        let kind = SinkKind {
            activation: epilogue.activation.into(),
            factor: epilogue.factor.map(|factor| Curve::from(factor.activation)),
            broadcast: epilogue.factor.is_some_and(|factor| factor.x.width == 1),
        };
        let (factor, residual) =
            (self.source(epilogue.factor.map(|factor| factor.x)), self.source(epilogue.residual));
        let (values, mut halves) = (buffer(&columns.handle), SequenceArg::new());
        handed.iter().for_each(|handed| halves.push(handed.handed()));
        SinkLaunch::new(
            values,
            columns.start,
            columns.stride,
            factor,
            residual,
            epilogue.scale,
            epilogue.total_scale,
            halves,
            kind,
        )
    }

    fn table(&self) -> TableLaunch {
        let (rows_at, spans_at) = self.shape.entries(self.rows);
        TableLaunch::new(buffer(&self.model.table), buffer(&self.model.table), rows_at, spans_at)
    }

    /// Calls `launch` with the grid that this pass's purpose gives it, if any.
    fn launch(
        &self,
        kernel: &str,
        bytes: usize,
        cubes: [usize; 3],
        launch: impl FnOnce(CubeCount),
    ) {
        let label = || {
            let parts = self
                .node
                .name
                .split('.')
                .filter(|part| *part != "blk" && part.parse::<usize>().is_err());
            format!("{}: {kernel}", parts.collect::<Vec<_>>().join("."))
        };
        match self.purpose {
            Purpose::Run => launch(grid(cubes)),
            Purpose::Compile => launch(grid([1, 1, 1])),
            Purpose::List(launches) => launches.borrow_mut().push(Launch { label: label(), bytes }),
            Purpose::Only(wanted) if wanted == label() => launch(grid(cubes)),
            Purpose::Only(_) => {}
        }
    }
}
