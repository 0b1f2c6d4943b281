//! The gated delta rule, token by token. A team keeps four columns of a head's state in registers, so
//! the state is read once, from one slot, and written once, to another. A deferred span has its
//! changes written to the journal instead.

use cubecl::prelude::*;
use cuca_graph::Outer;

use crate::ops::common::Real;
use crate::ops::common::math::{BlockShape, exchange, sigmoid, softplus};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::zeroed;
use crate::ops::common::rows::{NONE, Sink, Source, Table, put, read, span_entry};
use crate::ops::journal::{entry_at, is_deferred};

/// A team's columns share what it works out of a token's query, key and rates.
pub const TEAM_COLUMNS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaSpec {
    pub block: BlockShape,
    pub size: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub epsilon: Real,
}

#[derive(CubeLaunch, CubeType)]
pub struct DeltaInputs {
    pub qkv: Source,
    pub beta: Source,
    pub alpha: Source,
    pub alpha_bias: Box<[f32]>,
    pub decay: Box<[f32]>,
}

/// Where a slot has the lane's element `i`, and whether that is within the head.
#[cube]
fn placement(column: usize, #[comptime] i: usize, #[comptime] spec: DeltaSpec) -> (usize, bool) {
    let (lanes, size) = comptime![(spec.block.lanes, spec.size)];
    let own = column + comptime![i / size.div_ceil(lanes)];
    let key = comptime![i % size.div_ceil(lanes) * lanes] + UNIT_POS as usize % lanes;
    ((CUBE_POS_Y as usize * size + own) * size + key, (own < size) & (key < size))
}

/// `q·q`, `k·k` and `q·k`, and then each column by `q` and by `k`. All are of the old state, so their
/// shuffles can go side by side.
#[cube]
fn products(
    q: &Array<f32>,
    k: &Array<f32>,
    held: &Array<f32>,
    #[comptime] each: usize,
    #[comptime] lanes: usize,
) -> Array<f32> {
    let count = comptime![3 + 2 * TEAM_COLUMNS];
    let mut sums = zeroed(count);
    #[unroll]
    for i in 0..each {
        sums[0usize] += q[i] * q[i];
        sums[1usize] += k[i] * k[i];
        sums[2usize] += q[i] * k[i];
        #[unroll]
        for own in 0..TEAM_COLUMNS {
            sums[comptime![3 + 2 * own]] += q[i] * held[comptime![own * each + i]];
            sums[comptime![4 + 2 * own]] += k[i] * held[comptime![own * each + i]];
        }
    }
    #[unroll]
    for bit in 0..comptime![lanes.ilog2()] {
        #[unroll]
        for i in 0..count {
            let other = exchange::<f32>(sums[i], bit);
            sums[i] += other;
        }
    }
    sums
}

/// For spans of up to `short` tokens, and with `noted` for deferred ones. The grid is [columns of a
/// head, value heads, spans]. A slot is [head, column, key row].
#[cube(launch_unchecked)]
pub fn delta(
    inputs: &DeltaInputs,
    table: &Table,
    state: &mut [f32],
    journal: &mut [f32],
    sink: &mut Sink,
    short: u32,
    #[comptime] spec: DeltaSpec,
    #[comptime] noted: Option<Outer>,
) {
    let (lanes, size) = comptime![(spec.block.lanes, spec.size)];
    let (lane, head) = (UNIT_POS as usize % lanes, CUBE_POS_Y as usize);
    let column = ABSOLUTE_POS_X as usize / lanes * TEAM_COLUMNS;
    let span = span_entry(table, CUBE_POS_Z as usize);
    let (first, count) = (span.extract(0usize) as usize, span.extract(1usize));
    let mut deferred = false.runtime();
    if comptime![noted.is_some()] {
        deferred = is_deferred(span);
    }
    let count = select((count <= short) | deferred, count, 0u32) as usize;
    let (each, slot) = comptime![(size.div_ceil(lanes), spec.value_heads * size * size)];
    // An earlier step wrote the state, so it can load while the kernel ahead runs.
    let mut held = Array::<f32>::new(comptime![TEAM_COLUMNS * each]);
    #[unroll]
    for i in 0..comptime![TEAM_COLUMNS * each] {
        let (at, within) = placement(column, i, spec);
        held[i] = 0.0f32;
        if within & (count != 0) & (span.extract(2usize) != NONE) {
            held[i] = state[span.extract(2usize) as usize * slot + at];
        }
    }
    let (alpha_bias, decay) = (inputs.alpha_bias[head], inputs.decay[head]);
    await_previous();
    if (column >= size) | (count == 0) {
        terminate!();
    }
    let (key_start, keys) = (head % spec.key_heads * size, comptime![spec.key_heads * size]);

    for row in first..first + count {
        let (mut q, mut k) = (Array::<f32>::new(each), Array::<f32>::new(each));
        #[unroll]
        for i in 0..each {
            let wanted = comptime![i * lanes] + lane;
            let at = key_start + min(wanted, comptime![size - 1]);
            q[i] = select(wanted < size, read(&inputs.qkv, row, at), 0.0f32);
            k[i] = select(wanted < size, read(&inputs.qkv, row, keys + at), 0.0f32);
        }
        let mut values = Array::<f32>::new(TEAM_COLUMNS);
        #[unroll]
        for own in 0..TEAM_COLUMNS {
            let at = head * size + min(column + own, comptime![size - 1]);
            values[own] = read(&inputs.qkv, row, 2 * keys + at);
        }
        let (alpha, beta) = (read(&inputs.alpha, row, head), read(&inputs.beta, row, head));
        let sums = products(&q, &k, &held, each, lanes);
        let (fade, share) = ((decay * softplus(alpha + alpha_bias)).exp(), sigmoid(beta));
        let q_unit = (sums[0usize] + comptime![spec.epsilon.get()]).inverse_sqrt()
            * comptime![(size as f32).sqrt().recip()];
        let k_unit = (sums[1usize] + comptime![spec.epsilon.get()]).inverse_sqrt();

        let (mut result, mut own_update) = (0.0f32.runtime(), 0.0f32.runtime());
        #[unroll]
        for own in 0..TEAM_COLUMNS {
            let (by_q, by_k) = (sums[comptime![3 + 2 * own]], sums[comptime![4 + 2 * own]]);
            let update = (values[own] - fade * k_unit * by_k) * share * k_unit;
            #[unroll]
            for i in 0..each {
                let at = comptime![own * each + i];
                held[at] = fma(k[i], update, held[at] * fade);
            }
            result = select(lane == own, fade * by_q + update * sums[2usize], result);
            own_update = select(lane == own, update, own_update);
        }
        if (lane < TEAM_COLUMNS) & (column + lane < size) {
            put(sink, row, head * size + column + lane, q_unit * result);
        }
        if comptime![noted.is_some()] {
            let outer = comptime![noted.unwrap()];
            let entry = entry_at(span, row, comptime![outer.floats()].runtime());
            if deferred & (lane < TEAM_COLUMNS) & (column + lane < size) {
                let at = comptime![outer.updates_at()] + head * size + column + lane;
                journal[entry + at] = own_update;
            }
            if deferred & (column == 0) {
                #[unroll]
                for i in 0..each {
                    let key = comptime![i * lanes] + lane;
                    if (key < size) & (head < spec.key_heads) {
                        journal[entry + key_start + key] = k[i];
                    }
                }
                if lane == 0 {
                    journal[entry + comptime![outer.fades_at()] + head] = fade;
                }
            }
        }
    }
    #[unroll]
    for i in 0..comptime![TEAM_COLUMNS * each] {
        let (at, within) = placement(column, i, spec);
        if within & !deferred {
            state[span.extract(3usize) as usize * slot + at] = held[i];
        }
    }
}
