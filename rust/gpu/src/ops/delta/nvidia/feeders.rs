//! The planes that work out all of a run that does not depend on the state, and write out its results.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::stage::{
    AFTER, BEFORE, BETA, LOGARITHM, Layout, PITCH, across, add_product, column_factors, down,
    load_four, store_float, store_tile, store_word, tile_of, transposed,
};
use super::{COLUMNS, DeltaInputs, HOLDERS, RUN, Spec, meet, rounds, stage_of};
use crate::ops::common::math::{dot, exchange, sigmoid, softplus, team_max, team_sum};
use crate::ops::common::ptx::{exp2, load_float, quad_of, zeroed};
use crate::ops::common::rows::{Sink, finished, operands, read};
use crate::ops::common::{Floats, Quad};
use crate::weights::reader::pack;

/// The binary logarithm of a token's decay counts as no less. That leaves nothing of the state all the
/// same, and differences of running sums stay exact to 1e-4.
const STEEPEST: f32 = -48.0;

/// A lane's part of a run, on its way from memory.
#[derive(CubeType)]
struct Loaded {
    /// For lane `4g + c`: [query or key, token `g` or `g + 8`, step], four `c` of each step.
    heads: Array<Floats>,
    /// Its column of each token.
    values: Array<f32>,
    /// Its token's alpha and beta, and the head's bias and decay.
    rates: Array<f32>,
}

/// Loads the run from row `first` on. Rows from `end` on repeat the last.
#[cube]
fn fetch(
    inputs: &DeltaInputs,
    fours: &[Floats],
    first: usize,
    end: usize,
    loaded: &mut Loaded,
    #[comptime] spec: Spec,
) {
    let (lane, head) = (UNIT_POS as usize % 32, CUBE_POS_Y as usize);
    let (rule, steps) = comptime![(spec.rule, spec.layout.steps)];
    let (size, keys) = comptime![(rule.size, rule.key_heads * rule.size)];
    let row = min(first + lane % RUN, end - 1);
    loaded.rates[0usize] = read(&inputs.alpha, row, head);
    loaded.rates[1usize] = read(&inputs.beta, row, head);
    #[unroll]
    for part in 0..4usize {
        let row = min(first + lane / 4 + comptime![part % 2 * 8], end - 1);
        let start = inputs.qkv.start + comptime![part / 2 * keys] + head % rule.key_heads * size;
        let at = (row * inputs.qkv.stride + start) / 4 + lane % 4;
        #[unroll]
        for step in 0..steps {
            loaded.heads[comptime![part * steps + step]] = fours[at + comptime![4 * step]];
        }
    }
    let column = head * size + min(CUBE_POS_X as usize * COLUMNS + lane, comptime![size - 1]);
    #[unroll]
    for token in 0..RUN {
        loaded.values[token] = read(&inputs.qkv, min(first + token, end - 1), 2 * keys + column);
    }
}

/// Tokens from `count` on leave the state as it is.
#[cube]
fn stage_factors(loaded: &Loaded, count: usize, stage: u32, #[comptime] layout: Layout) {
    let token = UNIT_POS % comptime![RUN as u32];
    let real = (token as usize) < count;
    let own = LOG2_E * loaded.rates[3usize] * softplus(loaded.rates[0usize] + loaded.rates[2usize]);
    let mut total = select(real, select(own < STEEPEST, STEEPEST, own), 0.0f32);
    let (mut before, mut after) = (0.0f32.runtime(), 0.0f32.runtime());
    before += total;
    #[unroll]
    for bit in 0..comptime![RUN.ilog2()] {
        let (other, later) = (exchange::<f32>(total, bit), token & comptime![1u32 << bit] != 0);
        before += select(later, other, 0.0f32);
        after += select(later, 0.0f32, other);
        total += other;
    }
    let (own, beta) = (stage + 16 * token, select(real, sigmoid(loaded.rates[1usize]), 0.0f32));
    store_float(
        own,
        comptime![layout.factors() + 4 * BEFORE as u32],
        exp2(f32::reinterpret(before)),
    );
    store_float(own, comptime![layout.factors() + 4 * AFTER as u32], exp2(f32::reinterpret(after)));
    store_float(own, comptime![layout.factors() + 4 * LOGARITHM as u32], before);
    store_float(own, comptime![layout.factors() + 4 * BETA as u32], beta);
}

#[cube]
fn stage_values(loaded: &Loaded, stage: u32, #[comptime] layout: Layout) {
    let (mut values, mut peak) = (Array::<f32>::new(RUN), 0.0f32.runtime());
    #[unroll]
    for token in 0..RUN {
        let beta = load_float(stage, comptime![layout.factors() + (16 * token + 4 * BETA) as u32]);
        values[token] = loaded.values[token] * beta;
        peak = max(peak, values[token].abs());
    }
    #[unroll]
    for token in 0..RUN {
        let at = comptime![layout.values() + token as u32 * PITCH];
        store_float(stage + UNIT_POS % 32 * 4, at, values[token]);
    }
    store_float(stage, comptime![layout.peak()], team_max::<f32>(peak, 32usize));
}

/// A step's tile of the queries (`part` 0) or the keys (2), with their norms applied.
#[cube]
fn normed(
    loaded: &Loaded,
    scales: &Array<f32>,
    #[comptime] part: usize,
    #[comptime] step: usize,
    #[comptime] steps: usize,
) -> Quad {
    let upper = loaded.heads[comptime![part * steps + step]] * Floats::new(scales[part]);
    let lower = loaded.heads[comptime![(part + 1) * steps + step]]
        * Floats::new(scales[comptime![part + 1]]);
    quad_of(
        pack(upper.extract(0usize), upper.extract(1usize)),
        pack(lower.extract(0usize), lower.extract(1usize)),
        pack(upper.extract(2usize), upper.extract(3usize)),
        pack(lower.extract(2usize), lower.extract(3usize)),
    )
}

/// Returns `q(i)·k(j)` and `k(i)·k(j)`.
#[cube]
fn stage_heads(loaded: &Loaded, stage: u32, #[comptime] spec: Spec) -> (Array<f32>, Array<f32>) {
    let (layout, steps) = comptime![(spec.layout, spec.layout.steps)];
    let mut scales = Array::<f32>::new(4usize);
    #[unroll]
    for part in 0..4usize {
        let mut squares = 0.0f32.runtime();
        #[unroll]
        for i in comptime![part * steps]..comptime![(part + 1) * steps] {
            squares = dot(loaded.heads[i], loaded.heads[i], squares);
        }
        scales[part] =
            (team_sum(squares, 4usize) + comptime![spec.rule.epsilon.get()]).inverse_sqrt();
    }
    let (mut scores, mut overlaps) = (zeroed(8usize), zeroed(8usize));
    #[unroll]
    for step in 0..steps {
        let queries = normed(loaded, &scales, 0usize, step, steps);
        let keys = normed(loaded, &scales, 2usize, step, steps);
        store_tile(stage, comptime![layout.queries(step)], queries);
        store_tile(stage, comptime![layout.keys(step)], keys);
        add_product(queries, transposed(keys), &mut scores, 0usize);
        add_product(keys, transposed(keys), &mut overlaps, 0usize);
    }
    (scores, overlaps)
}

/// The row of `(I + A)⁻¹` for the lane's token, by substitution in f32. A series in `A` would cancel
/// badly where keys are alike.
#[cube]
fn invert(stage: u32, #[comptime] layout: Layout) -> Array<f32> {
    let mut row = Array::<f32>::new(RUN);
    #[unroll]
    for j in 0..RUN {
        row[j] = select(UNIT_POS as usize % RUN == j, 1.0f32, 0.0f32);
    }
    #[unroll]
    for turn in 1..RUN {
        let known = comptime![RUN - turn];
        #[unroll]
        for j in 0..comptime![known.div_ceil(4)] {
            let four = load_four(stage, comptime![layout.inverse() + (64 * known + 16 * j) as u32]);
            #[unroll]
            for i in 0..comptime![(known - 4 * j).min(4)] {
                let at = comptime![4 * j + i];
                row[at] = fma(-row[known], four.extract(i), row[at]);
            }
        }
    }
    row
}

/// Stages the two tiles of products among tokens.
#[cube]
fn relate(scores: &Array<f32>, overlaps: &Array<f32>, stage: u32, #[comptime] layout: Layout) {
    let (lane, columns) = (UNIT_POS % 32, column_factors(stage, layout));
    let (mut rows, mut decayed) = (Array::<Floats>::new(2usize), Array::<f32>::new(8usize));
    #[unroll]
    for side in 0..2usize {
        let at = comptime![layout.factors() + 128 * side as u32];
        rows[side] = load_four(stage + lane / 4 * 16, at);
    }
    #[unroll]
    for i in 0..8usize {
        let row = rows[comptime![i / 2 % 2]];
        let decay = exp2(row.extract(LOGARITHM) - columns[i].extract(LOGARITHM));
        let seen = lane % 4 * 2 + comptime![across(i)] <= lane / 4 + comptime![down(i)];
        decayed[i] = select(seen, scores[i] * decay, 0.0f32);
        // Only what is below the diagonal is read.
        let at = comptime![layout.inverse() + 64 * down(i) + 4 * across(i)];
        store_float(
            stage + lane / 4 * 64 + lane % 4 * 8,
            at,
            overlaps[i] * decay * row.extract(BETA),
        );
    }
    sync_plane();
    let row = invert(stage, layout);
    sync_plane();
    #[unroll]
    for i in 0..4usize {
        let low = pack(row[comptime![2 * i]], row[comptime![2 * i + 1]]);
        let high = pack(row[comptime![2 * i + 8]], row[comptime![2 * i + 9]]);
        let at = comptime![layout.inverse() + 4 * i as u32];
        store_word(stage + 16 * lane, at, select(lane < 16, low, high));
    }
    store_tile(stage, comptime![layout.scores()], tile_of(&decayed, 0usize));
}

#[cube]
fn write_out(stage: u32, first: usize, end: usize, sink: &mut Sink, #[comptime] spec: Spec) {
    let size = comptime![spec.rule.size];
    let column = CUBE_POS_X as usize * COLUMNS + UNIT_POS as usize % 32;
    if (first < end) & (column < size) {
        let (column, last) = (CUBE_POS_Y as usize * size + column, end - first - 1);
        // Tokens past the end repeat the last, which costs less than a branch for each.
        let mut results = Array::<f32>::new(RUN);
        #[unroll]
        for token in 0..RUN {
            let own = stage + UNIT_POS % 32 * 4 + min(token, last) as u32 * PITCH;
            let (factor, residual) = operands(&*sink, first + min(token, last), column);
            let result = load_float(own, comptime![spec.layout.values()]);
            results[token] = finished(&*sink, result, factor, residual);
        }
        #[unroll]
        for token in 0..RUN {
            sink.values[(first + min(token, last)) * sink.stride + sink.start + column] =
                results[token];
        }
    }
}

#[cube]
pub fn feed(
    inputs: &DeltaInputs,
    fours: &[Floats],
    span: Quad,
    sink: &mut Sink,
    memory: u32,
    #[comptime] spec: Spec,
) {
    let (layout, leap) = comptime![(spec.layout, spec.round())];
    let feeder = max(UNIT_POS as usize / 32, HOLDERS) - HOLDERS;
    let start = span.extract(0usize) as usize + RUN * feeder;
    let end = (span.extract(0usize) + span.extract(1usize)) as usize;
    let mut loaded = Loaded {
        heads: Array::<Floats>::new(comptime![4 * layout.steps]),
        values: Array::<f32>::new(RUN),
        rates: Array::<f32>::new(4usize),
    };
    loaded.rates[2usize] = inputs.alpha_bias[CUBE_POS_Y as usize];
    loaded.rates[3usize] = inputs.decay[CUBE_POS_Y as usize];
    fetch(inputs, fours, start, end, &mut loaded, spec);
    for round in 0..rounds(span, spec) {
        let (first, stage) = (start + round * leap, stage_of(memory, round, feeder, spec));
        if round >= 2 {
            write_out(stage, first - 2 * leap, end, sink, spec);
        }
        if first < end {
            stage_factors(&loaded, end - first, stage, layout);
            sync_plane();
            stage_values(&loaded, stage, layout);
            let (scores, overlaps) = stage_heads(&loaded, stage, spec);
            fetch(inputs, fours, first + leap, end, &mut loaded, spec);
            relate(&scores, &overlaps, stage, layout);
        }
        meet(spec);
    }
}
