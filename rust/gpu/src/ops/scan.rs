//! Mamba-2's scan, in runs of 16 tokens for prompts and of one for decoding.
//!
//! A *squad* of 8 lanes keeps two columns of a head's state in registers for the whole span, so the
//! state is read once, from one slot, and written once, to another. A cube of 128 units shares a run's
//! `B`, `C` and steps in shared memory, and loads the next run's while it works on this one. A token
//! costs three instructions for each element of the state, and none of them waits for memory.
//! A deferred span has its changes written to the journal, and its state nowhere.

use cubecl::prelude::*;
use cuca_graph::{Error, Outer, Result, Scan};

use super::common::math::{BlockShape, dot, softplus, team_sum, unrolls};
use super::common::overlap::await_previous;
use super::common::rows::{NONE, Sink, Source, Table, finish, operands, read, span_entry};
use super::common::{Floats, Quad};
use super::journal::{entry_at, is_deferred};
use super::{Pass, Target, buffer, units};

const SQUAD: usize = 8;
const RUNS: [usize; 3] = [16, 4, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    block: BlockShape,
    heads: usize,
    head_size: usize,
    groups: usize,
    state_size: usize,
    /// Tokens in a run.
    run: usize,
}

impl Spec {
    /// Fours of a column's state for each lane of a squad.
    fn fours(&self) -> usize {
        self.state_size.div_ceil(4 * SQUAD)
    }

    /// Of a head, in a cube.
    fn columns(&self) -> usize {
        2 * self.block.units / SQUAD
    }

    /// Fours of a run's `B` and `C`, padded.
    fn run_fours(&self) -> usize {
        2 * self.run * SQUAD * self.fours()
    }

    /// How many of a run's fours a unit loads, and how many of its inputs.
    fn loads(&self) -> (usize, usize) {
        let units = self.block.units;
        (self.run_fours().div_ceil(units), (self.run * self.columns()).div_ceil(units))
    }

    /// A squad's results for a run are dealt to its lanes, this many to each.
    fn results(&self) -> usize {
        (2 * self.run).div_ceil(SQUAD)
    }

    fn shared_bytes(&self) -> usize {
        16 * self.run_fours() + 4 * self.run * (self.columns() + 2) + 128
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct ScanInputs {
    xbc: Source,
    step: Source,
    step_bias: Box<[f32]>,
    decay: Box<[f32]>,
    skip: Box<[f32]>,
}

/// A unit's share of a run, on its way to shared memory.
#[derive(CubeType)]
struct InFlight {
    bc: Array<Floats>,
    x: Array<f32>,
    /// One value.
    step: Array<f32>,
}

#[derive(CubeType)]
struct Run {
    /// [token, B or C, four].
    bc: Shared<[Floats]>,
    /// [token, column].
    x: Shared<[f32]>,
    /// For each token: its step, and what it leaves of the state.
    steps: Shared<[f32]>,
}

/// Starts loading the run at row `first`. Rows from `end` on repeat the last.
#[cube]
fn fetch(
    inputs: &ScanInputs,
    first: usize,
    end: usize,
    next: &mut InFlight,
    #[comptime] spec: Spec,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (fours, columns) = comptime![(SQUAD * spec.fours(), spec.columns())];
    let b_at = comptime![spec.heads * spec.head_size]
        + head / comptime![spec.heads / spec.groups] * spec.state_size;
    let unrolled = unrolls();
    #[unroll(comptime![unrolled])]
    for i in 0..comptime![spec.loads().0] {
        let at = i * spec.block.units + unit;
        let row = min(first + at / comptime![2 * fours], end - 1);
        let start = b_at
            + at / fours % 2 * comptime![spec.groups * spec.state_size]
            + min(at % fours * 4, comptime![spec.state_size - 4]);
        let mut four = Floats::empty();
        #[unroll]
        for j in 0..4usize {
            four.insert(j, read(&inputs.xbc, row, start + j));
        }
        next.bc[i] = four;
    }
    #[unroll]
    for i in 0..comptime![spec.loads().1] {
        let at = comptime![i * spec.block.units] + unit;
        let column =
            min(CUBE_POS_X as usize * columns + at % columns, comptime![spec.head_size - 1]);
        let row = min(first + at / columns, end - 1);
        next.x[i] = read(&inputs.xbc, row, head * spec.head_size + column);
    }
    next.step[0usize] = read(&inputs.step, min(first + unit % spec.run, end - 1), head);
}

/// Tokens from `count` on get a step of 0, which leaves the state as it is.
#[cube]
fn stage(
    inputs: &ScanInputs,
    next: &InFlight,
    count: usize,
    run: &mut Run,
    #[comptime] spec: Spec,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let unrolled = unrolls();
    #[unroll(comptime![unrolled])]
    for i in 0..comptime![spec.loads().0] {
        let at = i * spec.block.units + unit;
        if at < comptime![spec.run_fours()] {
            let real = at % comptime![SQUAD * spec.fours()] < comptime![spec.state_size / 4];
            run.bc[at] = next.bc[i] * Floats::new(select(real, 1.0f32, 0.0f32));
        }
    }
    #[unroll]
    for i in 0..comptime![spec.loads().1] {
        let at = comptime![i * spec.block.units] + unit;
        if at < comptime![spec.run * spec.columns()] {
            run.x[at] = next.x[i];
        }
    }
    if unit < spec.run {
        let own = softplus(next.step[0usize] + inputs.step_bias[head]);
        let step = select(unit < count, own, 0.0f32);
        run.steps[2 * unit] = step;
        run.steps[2 * unit + 1] = (inputs.decay[head] * step).exp();
    }
}

/// Takes `held`, the lane's part of two columns, through the run. Result `2 * token + side` goes to
/// the squad's lanes in turn.
#[cube]
fn advance(run: &Run, skip: f32, held: &mut Array<Floats>, #[comptime] spec: Spec) -> Array<f32> {
    let (lane, column) = (UNIT_POS as usize % SQUAD, UNIT_POS as usize / SQUAD * 2);
    let fours = comptime![spec.fours()];
    let mut results = Array::<f32>::new(comptime![spec.results()]);
    #[unroll]
    for i in 0..comptime![spec.results()] {
        results[i] = 0.0f32;
    }
    // Unrolled, one token's shuffles overlap the next one's products. NVRTC would leave the loop.
    let unrolled = unrolls();
    #[unroll(comptime![unrolled])]
    for token in 0..spec.run {
        let (step, fade) = (run.steps[2 * token], Floats::new(run.steps[2 * token + 1]));
        #[unroll]
        for side in 0..2usize {
            let x = run.x[token * comptime![spec.columns()] + column + side];
            let (added, mut sum) = (Floats::new(x * step), 0.0f32.runtime());
            #[unroll]
            for i in 0..fours {
                let at = token * comptime![2 * SQUAD * fours] + comptime![SQUAD * i] + lane;
                let own = comptime![side * fours + i];
                held[own] = fma(run.bc[at], added, held[own] * fade);
                sum = dot(run.bc[at + comptime![SQUAD * fours]], held[own], sum);
            }
            let (result, number) = (fma(x, skip, team_sum(sum, SQUAD)), 2 * token + side);
            results[number / SQUAD] =
                select(lane == number % SQUAD, result, results[number / SQUAD]);
        }
    }
    results
}

/// Writes the cube's part of the entries for the `count` rows of a run, which start at row `first`.
#[cube]
fn note(
    inputs: &ScanInputs,
    run: &Run,
    span: Quad,
    first: usize,
    count: usize,
    journal: &mut [f32],
    #[comptime] spec: Spec,
    #[comptime] outer: Outer,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (columns, floats) = comptime![(spec.columns(), outer.floats())];
    let start = entry_at(span, first, floats.runtime());
    for at in range_stepped(unit, count * columns, spec.block.units) {
        let (token, column) = (at / columns, CUBE_POS_X as usize * columns + at % columns);
        let entry = start + token * floats;
        if column < spec.head_size {
            let own = comptime![outer.updates_at()] + head * spec.head_size + column;
            journal[entry + own] = run.x[at] * run.steps[2 * token];
        }
        if column == 0 {
            journal[entry + comptime![outer.fades_at()] + head] = run.steps[2 * token + 1];
        }
    }
    let group = head / outer.neighbours;
    if (CUBE_POS_X == 0) & (head == group * outer.neighbours) {
        for at in range_stepped(unit, count * spec.state_size, spec.block.units) {
            let (token, own) =
                (at / spec.state_size, group * spec.state_size + at % spec.state_size);
            let column = comptime![spec.heads * spec.head_size] + own;
            journal[start + token * floats + own] = read(&inputs.xbc, first + token, column);
        }
    }
}

/// Where a slot has the lane's four `i`, and whether that is within the head.
#[cube]
fn placement(column: usize, #[comptime] i: usize, #[comptime] spec: Spec) -> (usize, bool) {
    let (fours, all) = comptime![(spec.fours(), spec.state_size / 4)];
    let own = column + comptime![i / fours];
    let four = comptime![i % fours * SQUAD] + UNIT_POS as usize % SQUAD;
    (
        (CUBE_POS_Y as usize * spec.head_size + own) * all + four,
        (own < spec.head_size) & (four < all),
    )
}

/// The grid is [columns of a head, heads, spans]. A slot is [head, column, state size].
#[cube(launch_unchecked)]
pub fn scan(
    inputs: &ScanInputs,
    table: &Table,
    state: &mut [Floats],
    journal: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
    #[comptime] noted: Option<Outer>,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let span = span_entry(table, CUBE_POS_Z as usize);
    let (start, end) =
        (span.extract(0usize) as usize, (span.extract(0usize) + span.extract(1usize)) as usize);
    let column = CUBE_POS_X as usize * comptime![spec.columns()] + unit / SQUAD * 2;
    let slot = comptime![spec.heads * spec.head_size * spec.state_size / 4];
    // An earlier step wrote the state, so it can load while the kernel ahead runs.
    let mut held = Array::<Floats>::new(comptime![2 * spec.fours()]);
    #[unroll]
    for i in 0..comptime![2 * spec.fours()] {
        let (at, within) = placement(column, i, spec);
        held[i] = Floats::new(0.0f32);
        if within & (start < end) & (span.extract(2usize) != NONE) {
            held[i] = state[span.extract(2usize) as usize * slot + at];
        }
    }
    let skip = inputs.skip[head];
    await_previous();
    if start == end {
        terminate!();
    }
    let mut deferred = false.runtime();
    if comptime![noted.is_some()] {
        deferred = is_deferred(span);
    }
    let mut run = Run {
        bc: Shared::<[Floats]>::new_slice(comptime![spec.run_fours()]),
        x: Shared::<[f32]>::new_slice(comptime![spec.run * spec.columns()]),
        steps: Shared::<[f32]>::new_slice(comptime![2 * spec.run]),
    };
    let mut next = InFlight {
        bc: Array::<Floats>::new(comptime![spec.loads().0]),
        x: Array::<f32>::new(comptime![spec.loads().1]),
        step: Array::<f32>::new(1usize),
    };
    fetch(inputs, start, end, &mut next, spec);
    let own = column + unit % 2;
    let output = head * spec.head_size + min(own, comptime![spec.head_size - 1]);
    for first in range_stepped(start, end, spec.run) {
        let mut loaded = Array::<f32>::new(comptime![2 * spec.results()]);
        #[unroll]
        for i in 0..comptime![spec.results()] {
            let row = min(first + comptime![i * SQUAD / 2] + unit % SQUAD / 2, end - 1);
            let (factor, residual) = operands(&*sink, row, output);
            loaded[comptime![2 * i]] = factor;
            loaded[comptime![2 * i + 1]] = residual;
        }
        sync_cube();
        stage(inputs, &next, end - first, &mut run, spec);
        sync_cube();
        if first + spec.run < end {
            fetch(inputs, first + spec.run, end, &mut next, spec);
        }
        if comptime![noted.is_some()] {
            let outer = comptime![noted.unwrap()];
            if deferred {
                note(inputs, &run, span, first, min(end - first, spec.run), journal, spec, outer);
            }
        }
        let results = advance(&run, skip, &mut held, spec);
        #[unroll]
        for i in 0..comptime![spec.results()] {
            let token = comptime![i * SQUAD / 2] + unit % SQUAD / 2;
            if (token < spec.run) & (first + token < end) & (own < spec.head_size) {
                let (factor, residual) = (loaded[comptime![2 * i]], loaded[comptime![2 * i + 1]]);
                finish(sink, first + token, output, results[i], factor, residual);
            }
        }
    }
    #[unroll]
    for i in 0..comptime![2 * spec.fours()] {
        let (at, within) = placement(column, i, spec);
        if within & !deferred {
            state[span.extract(3usize) as usize * slot + at] = held[i];
        }
    }
}

impl Pass<'_> {
    pub fn scan(&self, op: &Scan, out: &Target) -> Result<()> {
        let (Scan { groups, state_size, .. }, heads) = (*op, op.step.width);
        let (block, head_size) = (self.hardware.block(128), op.width() / heads);
        let runs = RUNS.into_iter().filter(|&run| run == 1 || self.shape.longest > 1);
        let mut specs = runs.map(|run| Spec { block, heads, head_size, groups, state_size, run });
        let spec = specs.find(|spec| spec.shared_bytes() <= self.hardware.shared_bytes);
        let spec = spec.ok_or_else(|| {
            Error::Device(format!(
                "a state size of {state_size} exceeds this device's shared memory"
            ))
        })?;
        let bytes = 8 * self.model.graph.recurrences[op.state] * self.shape.spans;
        let cubes = [head_size.div_ceil(spec.columns()), heads, self.shape.spans];
        // SAFETY: see the note in `ops`.
        self.launch("scan", bytes, cubes, |grid| unsafe {
            let [xbc, step] = [op.xbc, op.step].map(|view| self.source(Some(view)));
            let [step_bias, decay, skip] = [0, 1, 2].map(|which| self.constant(which));
            scan::launch_unchecked(
                self.client,
                grid,
                units(block.units),
                ScanInputsLaunch::new(xbc, step, step_bias, decay, skip),
                self.table(),
                buffer(&self.model.recurrences.states[op.state]),
                buffer(&self.model.recurrences.journals[op.state]),
                self.sink(out),
                spec,
                (self.model.defers && self.shape.longest > 1).then(|| op.change()),
            );
        });
        Ok(())
    }
}
