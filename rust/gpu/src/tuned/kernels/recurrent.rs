//! The recurrent layers. Each reads its span's state from one slot and writes it to another.

use cubecl::prelude::*;

use super::Real;
use super::math::{Crew, sigmoid, team_sum};
use super::nvidia::overlap::await_previous;
use super::rows::{NONE, Sink, Source, Table, put, read, span_entry};

/// Tokens that one unit of [`conv`] covers; at least as many as any kernel has taps.
pub const CONV_TOKENS: usize = 32;

/// Row `at` of the span with the state's `taps - 1` rows in front of it.
#[cube]
fn with_history(
    x: &Source,
    state: &[f32],
    span: Vector<u32, Const<4>>,
    at: usize,
    column: usize,
    width: usize,
    #[comptime] kept: usize,
) -> f32 {
    let mut value = 0.0f32;
    if at >= kept {
        value = read(x, span.extract(0usize) as usize + at - kept, column);
    } else if span.extract(2usize) != NONE {
        value = state[(span.extract(2usize) as usize * kept + at) * width + column];
    }
    value
}

/// The grid is [columns, runs of tokens, spans]. Only the first run touches the state.
#[cube(launch_unchecked)]
pub fn conv(
    x: &Source,
    kernel: &[f32],
    table: &Table,
    state: &mut [f32],
    sink: &mut Sink,
    width: usize,
    #[comptime] taps: usize,
) {
    await_previous();
    let (column, kept) = (ABSOLUTE_POS_X as usize, comptime![taps - 1]);
    let (span, first) = (
        span_entry(table, CUBE_POS_Z as usize),
        CUBE_POS_Y as usize * comptime![CONV_TOKENS.max(taps)],
    );
    let count = span.extract(1usize) as usize;
    if (column >= width) | (first >= count) {
        terminate!();
    }
    let mut window = Array::<f32>::new(taps);
    #[unroll]
    for tap in 0..kept {
        window[comptime![tap + 1]] =
            with_history(x, &*state, span, first + tap, column, width, kept);
    }
    if first == 0 {
        // In rising order, each row is read before it is overwritten.
        #[unroll]
        for tap in 0..kept {
            let value = with_history(x, &*state, span, count + tap, column, width, kept);
            state[(span.extract(3usize) as usize * kept + tap) * width + column] = value;
        }
    }
    for token in first..min(first + comptime![CONV_TOKENS.max(taps)], count) {
        let row = span.extract(0usize) as usize + token;
        #[unroll]
        for tap in 0..kept {
            window[tap] = window[comptime![tap + 1]];
        }
        window[kept] = read(x, row, column);
        let mut sum = 0.0f32;
        #[unroll]
        for tap in 0..taps {
            sum = fma(kernel[column * taps + tap], window[tap], sum);
        }
        put(sink, row, column, sum);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaSpec {
    /// In `delta`, a team holds one column of a head's state in its registers.
    pub crew: Crew,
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
    inputs.decay[head] * select(alpha > 20.0f32, alpha, (1.0f32 + alpha.exp()).ln())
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
    let (lanes, size) = comptime![(spec.crew.lanes, spec.size)];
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
