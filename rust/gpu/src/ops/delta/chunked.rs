//! The gated delta rule for prompts, in runs of 16 tokens.
//!
//! With `S` the state before a run and `D(j, i)` the decay after token `j` up to token `i`:
//!
//! ```text
//! u(i)   = beta(i) * (v(i) - D(-1, i) k(i)ᵀS - sum over j < i of D(j, i) k(i)·k(j) u(j))
//! out(i) = D(-1, i) q(i)ᵀS + sum over j <= i of D(j, i) q(i)·k(j) u(j)
//! S      = D(-1, last) S + sum over j of D(j, last) k(j) ⊗ u(j)
//! ```
//!
//! So a cube works out norms, decays and products among tokens once for all its columns, and no
//! product with the state waits for the token before. A core has few planes of this kernel, so loops are
//! unrolled and loads come a run ahead: nothing else would hide their latencies.

use cubecl::prelude::*;

use super::stepwise::{DeltaInputs, DeltaSpec};
use crate::ops::common::math::{dot, sigmoid, softplus, team_sum, unrolls};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::zeroed;
use crate::ops::common::rows::{NONE, Sink, Table, put, read, span_entry};
use crate::ops::common::{Floats, Quad};
use crate::ops::journal::is_deferred;

pub const RUN: usize = 16;
/// Lanes that share two columns of the state, a *squad*.
const SQUAD: usize = 8;
/// Of a run's values, for each unit.
const VALUES: usize = 2 * RUN / SQUAD;

impl DeltaSpec {
    /// Fours of a head's rows for each lane of a squad.
    fn fours(&self) -> usize {
        self.size.div_ceil(4 * SQUAD)
    }

    /// In which a cube's squads load a run's queries and keys.
    fn rounds(&self) -> usize {
        2 * RUN * SQUAD / self.block.units
    }

    /// Fours from one staged head to the next; the odd one spreads them over the banks.
    fn pitch(&self) -> usize {
        self.fours() * SQUAD + 1
    }

    /// Columns in a cube of [`delta_chunked`].
    pub fn columns(&self) -> usize {
        2 * self.block.units / SQUAD
    }

    pub fn shared_bytes(&self) -> usize {
        4 * RUN * (8 * self.pitch() + RUN + 2 * self.columns() + 4) + 128
    }
}

#[derive(CubeType)]
struct Run {
    /// The queries, then the keys, with their norms applied.
    heads: Shared<[Floats]>,
    /// [token, column] each.
    values: Shared<[f32]>,
    results: Shared<[f32]>,
    /// For each token: its log decay, its beta, `D(-1, i)` and `D(i, last)`.
    factors: Shared<[f32]>,
    /// Decayed products: `q(i)·k(j)` at [i, j] for `j <= i`, and `k(i)·k(j)` at [j, i].
    products: Shared<[f32]>,
}

/// A unit's part of a run, on its way from memory while the run before is worked through.
#[derive(CubeType)]
struct Loaded {
    /// [round, four]: in each round a squad has a token's query or key.
    heads: Array<Floats>,
    values: Array<f32>,
    /// Its token's alpha and beta.
    rates: Array<f32>,
}

/// Loads the run from row `first` on. Rows from `end` on repeat the last.
#[cube]
fn fetch(
    inputs: &DeltaInputs,
    first: usize,
    end: usize,
    loaded: &mut Loaded,
    #[comptime] spec: DeltaSpec,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (size, units, keys) = comptime![(spec.size, spec.block.units, spec.key_heads * spec.size)];
    #[unroll]
    for round in 0..comptime![spec.rounds()] {
        let staged = (comptime![round * units] + unit) / SQUAD;
        let row = min(first + staged % RUN, end - 1);
        let start = staged / RUN * keys + head % spec.key_heads * size;
        #[unroll]
        for i in 0..comptime![spec.fours()] {
            let mut four = Floats::empty();
            #[unroll]
            for j in 0..4usize {
                let at = comptime![4 * SQUAD * i + j] + unit % SQUAD * 4;
                let value = read(&inputs.qkv, row, start + min(at, comptime![size - 1]));
                four.insert(j, select(at < size, value, 0.0f32));
            }
            loaded.heads[comptime![round * spec.fours() + i]] = four;
        }
    }
    let columns = comptime![spec.columns()];
    #[unroll]
    for round in 0..VALUES {
        let at = comptime![round * units] + unit;
        let column = min(CUBE_POS_X as usize * columns + at % columns, comptime![size - 1]);
        let row = min(first + at / columns, end - 1);
        loaded.values[round] = read(&inputs.qkv, row, 2 * keys + head * size + column);
    }
    let row = min(first + unit % RUN, end - 1);
    loaded.rates[0usize] = read(&inputs.alpha, row, head);
    loaded.rates[1usize] = read(&inputs.beta, row, head);
}

/// Puts a run into shared memory. Its tokens from `count` on leave the state as it is.
#[cube]
fn stage(
    inputs: &DeltaInputs,
    loaded: &Loaded,
    count: usize,
    run: &mut Run,
    #[comptime] spec: DeltaSpec,
) {
    let (unit, head) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (units, fours) = comptime![(spec.block.units, spec.fours())];
    #[unroll]
    for round in 0..comptime![spec.rounds()] {
        let (staged, mut squares) = ((comptime![round * units] + unit) / SQUAD, 0.0f32.runtime());
        #[unroll]
        for i in comptime![round * fours]..comptime![(round + 1) * fours] {
            squares = dot(loaded.heads[i], loaded.heads[i], squares);
        }
        let scale =
            select(staged < RUN, comptime![(spec.size as f32).sqrt().recip()].runtime(), 1.0f32)
                * (team_sum(squares, SQUAD) + comptime![spec.epsilon.get()]).inverse_sqrt();
        #[unroll]
        for i in 0..fours {
            run.heads[staged * comptime![spec.pitch()] + comptime![SQUAD * i] + unit % SQUAD] =
                loaded.heads[comptime![round * fours + i]] * Floats::new(scale);
        }
    }
    #[unroll]
    for round in 0..VALUES {
        run.values[comptime![round * units] + unit] = loaded.values[round];
    }
    let log_decay = inputs.decay[head] * softplus(loaded.rates[0usize] + inputs.alpha_bias[head]);
    if unit < RUN {
        run.factors[4 * unit] = select(unit < count, log_decay, 0.0f32);
        run.factors[4 * unit + 1] = select(unit < count, sigmoid(loaded.rates[1usize]), 0.0f32);
    }
}

/// The decay over tokens `from..to`. A difference of running sums would lose a small one.
#[cube]
fn decay(run: &Run, from: usize, to: usize) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for token in 0..RUN {
        sum += select((from <= token) & (to > token), run.factors[comptime![4 * token]], 0.0f32);
    }
    sum.exp()
}

#[cube]
fn relate(run: &mut Run, #[comptime] spec: DeltaSpec) {
    let (unit, pitch) = (UNIT_POS as usize, comptime![spec.pitch()]);
    let unrolled = unrolls();
    for at in range_stepped(unit, comptime![RUN * RUN], spec.block.units) {
        let (down, across) = (at / RUN, at % RUN);
        let (later, earlier) = (max(down, across), min(down, across));
        let (left, mut sums) = (select(across > down, RUN + later, later), Floats::new(0.0f32));
        #[unroll(comptime![unrolled])]
        for four in 0..comptime![pitch - 1] {
            let key = run.heads[(RUN + earlier) * pitch + four];
            sums = fma(run.heads[left * pitch + four], key, sums);
        }
        let sum = dot(sums, Floats::new(1.0f32), 0.0f32);
        run.products[at] = sum * decay(&*run, earlier + 1, later + 1);
    }
    if unit < RUN {
        run.factors[4 * unit + 2] = decay(&*run, 0usize, unit + 1);
        run.factors[4 * unit + 3] = decay(&*run, unit + 1, RUN);
    }
}

/// Takes `held`, the lane's part of two columns, through the run.
#[cube]
fn advance(run: &mut Run, held: &mut Array<Floats>, #[comptime] spec: DeltaSpec) {
    let (lane, column) = (UNIT_POS as usize % SQUAD, UNIT_POS as usize / SQUAD * 2);
    let (fours, pitch, kept) = comptime![(spec.fours(), spec.pitch(), RUN / SQUAD)];
    let mut before = Array::<Floats>::new(comptime![2 * fours]);
    #[unroll]
    for i in 0..comptime![2 * fours] {
        before[i] = held[i];
        held[i] *= Floats::new(run.factors[comptime![4 * RUN - 2]]);
    }
    // A lane keeps `u` of every eighth token, which is 0 until that token's turn, and its result.
    let (mut updates, mut results) = (zeroed(comptime![2 * kept]), zeroed(comptime![2 * kept]));
    let unrolled = unrolls();
    #[unroll(comptime![unrolled])]
    for token in 0..RUN {
        let (mut q, mut k) = (Array::<Floats>::new(fours), Array::<Floats>::new(fours));
        #[unroll]
        for i in 0..fours {
            q[i] = run.heads[token * pitch + comptime![SQUAD * i] + lane];
            k[i] = run.heads[(RUN + token) * pitch + comptime![SQUAD * i] + lane];
        }
        #[unroll]
        for side in 0..2usize {
            let (mut recalled, mut out) = (0.0f32.runtime(), 0.0f32.runtime());
            #[unroll]
            for i in 0..fours {
                recalled = dot(k[i], before[comptime![side * fours + i]], recalled);
                out = dot(q[i], before[comptime![side * fours + i]], out);
            }
            recalled *= run.factors[4 * token + 2];
            out *= run.factors[4 * token + 2];
            #[unroll]
            for i in 0..kept {
                let (other, update) =
                    (comptime![SQUAD * i] + lane, updates[comptime![side * kept + i]]);
                recalled = fma(run.products[other * RUN + token], update, recalled);
                out = fma(run.products[token * RUN + other], update, out);
            }
            let value = run.values[token * comptime![spec.columns()] + column + side];
            let update = (value - team_sum(recalled, SQUAD)) * run.factors[4 * token + 1];
            let result =
                fma(run.products[token * comptime![RUN + 1]], update, team_sum(out, SQUAD));
            #[unroll]
            for i in 0..kept {
                let at = comptime![side * kept + i];
                let own = comptime![SQUAD * i] + lane == token;
                updates[at] = select(own, update, updates[at]);
                results[at] = select(own, result, results[at]);
            }
            let lasting = Floats::new(update * run.factors[4 * token + 3]);
            #[unroll]
            for i in 0..fours {
                let at = comptime![side * fours + i];
                held[at] = fma(k[i], lasting, held[at]);
            }
        }
    }
    #[unroll]
    for i in 0..comptime![2 * kept] {
        let token = comptime![i % kept * SQUAD] + lane;
        run.results[token * comptime![spec.columns()] + column + comptime![i / kept]] = results[i];
    }
}

/// Where a slot has element `j` of the lane's four `i`, and whether that is within the head.
#[cube]
fn placement(
    #[comptime] i: usize,
    #[comptime] j: usize,
    #[comptime] spec: DeltaSpec,
) -> (usize, bool) {
    let (unit, fours) = (UNIT_POS as usize, comptime![spec.fours()]);
    let column =
        CUBE_POS_X as usize * comptime![spec.columns()] + unit / SQUAD * 2 + comptime![i / fours];
    let row = comptime![i % fours * 4 * SQUAD + j] + unit % SQUAD * 4;
    (
        (CUBE_POS_Y as usize * spec.size + column) * spec.size + row,
        (column < spec.size) & (row < spec.size),
    )
}

/// Whether `delta` leaves a span to a kernel for prompts.
#[cube]
pub fn is_long(span: Quad, short: u32) -> bool {
    (span.extract(1usize) > short) & !is_deferred(span)
}

/// For those of the `spans` that are [long](is_long). The grid is [columns of a head, value heads,
/// spans at a time], and slots are as `delta` has them.
#[cube(launch_unchecked)]
pub fn delta_chunked(
    inputs: &DeltaInputs,
    table: &Table,
    state: &mut [f32],
    sink: &mut Sink,
    spans: usize,
    short: u32,
    #[comptime] spec: DeltaSpec,
) {
    await_previous();
    for number in range_stepped(CUBE_POS_Z as usize, spans, CUBE_COUNT_Z as usize) {
        let span = span_entry(table, number);
        if is_long(span, short) {
            work_through(inputs, span, state, sink, spec);
        }
    }
}

#[cube]
fn work_through(
    inputs: &DeltaInputs,
    span: Quad,
    state: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: DeltaSpec,
) {
    let (start, end) =
        (span.extract(0usize) as usize, (span.extract(0usize) + span.extract(1usize)) as usize);
    let (columns, slot) = comptime![(spec.columns(), spec.value_heads * spec.size * spec.size)];
    let mut held = Array::<Floats>::new(comptime![2 * spec.fours()]);
    #[unroll]
    for i in 0..comptime![2 * spec.fours()] {
        let mut four = Floats::new(0.0f32);
        #[unroll]
        for j in 0..4usize {
            let (at, within) = placement(i, j, spec);
            if within & (span.extract(2usize) != NONE) {
                four.insert(j, state[span.extract(2usize) as usize * slot + at]);
            }
        }
        held[i] = four;
    }
    let mut run = Run {
        heads: Shared::<[Floats]>::new_slice(comptime![2 * RUN * spec.pitch()]),
        values: Shared::<[f32]>::new_slice(comptime![RUN * columns]),
        results: Shared::<[f32]>::new_slice(comptime![RUN * columns]),
        factors: Shared::<[f32]>::new_slice(comptime![4 * RUN]),
        products: Shared::<[f32]>::new_slice(comptime![RUN * RUN]),
    };
    let mut loaded = Loaded {
        heads: Array::<Floats>::new(comptime![spec.rounds() * spec.fours()]),
        values: Array::<f32>::new(VALUES),
        rates: Array::<f32>::new(2usize),
    };
    fetch(inputs, start, end, &mut loaded, spec);
    for first in range_stepped(start, end, RUN) {
        let count = min(end - first, RUN);
        stage(inputs, &loaded, count, &mut run, spec);
        fetch(inputs, first + RUN, end, &mut loaded, spec);
        sync_cube();
        relate(&mut run, spec);
        sync_cube();
        advance(&mut run, &mut held, spec);
        sync_cube();
        for at in range_stepped(UNIT_POS as usize, count * columns, spec.block.units) {
            let column = CUBE_POS_X as usize * columns + at % columns;
            if column < spec.size {
                put(
                    sink,
                    first + at / columns,
                    CUBE_POS_Y as usize * spec.size + column,
                    run.results[at],
                );
            }
        }
    }
    #[unroll]
    for i in 0..comptime![2 * spec.fours()] {
        #[unroll]
        for j in 0..4usize {
            let (at, within) = placement(i, j, spec);
            if within {
                state[span.extract(3usize) as usize * slot + at] = held[i].extract(j);
            }
        }
    }
}
