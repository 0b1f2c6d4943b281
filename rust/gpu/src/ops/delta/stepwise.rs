//! The gated delta rule, token by token. A team keeps one column of a head's state in registers, so
//! the state is read once, from one slot, and written once, to another.

use cubecl::prelude::*;

use crate::ops::common::Real;
use crate::ops::common::math::{BlockShape, sigmoid, softplus, team_sum};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{NONE, Sink, Source, Table, put, read, span_entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaSpec {
    /// In `delta`, a team holds one column of a head's state in its registers.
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

/// The logarithm of what a token leaves of a head's state.
#[cube]
pub fn log_decay(inputs: &DeltaInputs, row: usize, head: usize) -> f32 {
    let alpha = read(&inputs.alpha, row, head) + inputs.alpha_bias[head];
    inputs.decay[head] * softplus(alpha)
}

/// Token by token. The grid is [columns of a head, value heads, spans]. A slot is [head, column, key row].
#[cube(launch_unchecked)]
pub fn delta(
    inputs: &DeltaInputs,
    table: &Table,
    state: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: DeltaSpec,
) {
    await_previous();
    let (lanes, size) = comptime![(spec.block.lanes, spec.size)];
    let (lane, column, head) =
        (UNIT_POS as usize % lanes, ABSOLUTE_POS_X as usize / lanes, CUBE_POS_Y as usize);
    let span = span_entry(table, CUBE_POS_Z as usize);
    let (first, count) = (span.extract(0usize) as usize, span.extract(1usize) as usize);
    if (column >= size) | (count == 0) {
        terminate!();
    }
    let (each, slot) = comptime![(size.div_ceil(lanes), spec.value_heads * size * size)];
    let own = (head * size + column) * size;
    let mut held = Array::<f32>::new(each);
    #[unroll]
    for i in 0..each {
        held[i] = 0.0f32;
        if (span.extract(2usize) != NONE) & (comptime![i * lanes] + lane < size) {
            held[i] =
                state[span.extract(2usize) as usize * slot + own + comptime![i * lanes] + lane];
        }
    }
    let (key_start, keys) = (head % spec.key_heads * size, comptime![spec.key_heads * size]);

    for row in first..first + count {
        let (mut q, mut k) = (Array::<f32>::new(each), Array::<f32>::new(each));
        let mut sums = Array::<f32>::new(5usize);
        #[unroll]
        for i in 0..5usize {
            sums[i] = 0.0f32;
        }
        #[unroll]
        for i in 0..each {
            let wanted = comptime![i * lanes] + lane;
            let at = key_start + min(wanted, comptime![size - 1]);
            q[i] = select(wanted < size, read(&inputs.qkv, row, at), 0.0f32);
            k[i] = select(wanted < size, read(&inputs.qkv, row, keys + at), 0.0f32);
            sums[0usize] += q[i] * q[i];
            sums[1usize] += k[i] * k[i];
            sums[2usize] += q[i] * k[i];
            sums[3usize] += q[i] * held[i];
            sums[4usize] += k[i] * held[i];
        }
        let value = read(&inputs.qkv, row, 2 * keys + head * size + column);
        let (fade, beta) = (log_decay(inputs, row, head).exp(), read(&inputs.beta, row, head));
        // All five sums are of the old state, so they need one round of shuffles, not two.
        #[unroll]
        for i in 0..5usize {
            sums[i] = team_sum(sums[i], lanes);
        }
        let q_unit = comptime![(size as f32).sqrt().recip()]
            / (sums[0usize] + comptime![spec.epsilon.get()]).sqrt();
        let k_unit = 1.0f32 / (sums[1usize] + comptime![spec.epsilon.get()]).sqrt();

        let update = (value - fade * k_unit * sums[4usize]) * sigmoid(beta) * k_unit;
        #[unroll]
        for i in 0..each {
            held[i] = fma(k[i], update, held[i] * fade);
        }
        if lane == 0 {
            put(
                sink,
                row,
                head * size + column,
                q_unit * (fade * sums[3usize] + update * sums[2usize]),
            );
        }
    }
    #[unroll]
    for i in 0..each {
        if comptime![i * lanes] + lane < size {
            state[span.extract(3usize) as usize * slot + own + comptime![i * lanes] + lane] =
                held[i];
        }
    }
}
