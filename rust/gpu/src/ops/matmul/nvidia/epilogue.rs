//! Turns a plane's sums for 16 rows into a product's results.

use cubecl::prelude::*;

use crate::ops::common::math::{Join, join};
use crate::ops::common::ptx::{store_if, zeroed};
use crate::ops::common::rows::{NONE, Sink, factor_of, finished, read};
use crate::ops::matmul::batch::{Batch, destination, own_bias};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// Where each of a cube's tokens goes, and its scale.
#[derive(CubeType)]
pub struct Tokens {
    targets: Shared<[u32]>,
    scales: Shared<[f32]>,
}

/// From place `first` on. They can be read after the next barrier.
#[cube]
pub fn share_tokens(
    batch: &Batch,
    first: usize,
    #[comptime] count: usize,
    #[comptime] units: usize,
) -> Tokens {
    let mut tokens = Tokens {
        targets: Shared::<[u32]>::new_slice(count),
        scales: Shared::<[f32]>::new_slice(count),
    };
    #[unroll]
    for round in 0..comptime![count.div_ceil(units)] {
        let token = comptime![round * units] + UNIT_POS as usize;
        if token < count {
            let (place, scale) = (first + token, batch.scales[first + token]);
            tokens.targets[token] = destination(batch, place);
            tokens.scales[token] = scale;
        }
    }
    tokens
}

/// The place in the tile of the lane's token number `own`.
#[cube]
pub fn own_token(#[comptime] own: usize) -> usize {
    comptime![own / 2 * 8 + own % 2] + UNIT_POS as usize % 4 * 2
}

/// The lane's two rows of a pair of tiles. They give a result each, or one together through a gate.
#[derive(CubeType)]
pub struct LaneRows {
    /// The column of the first result.
    output: usize,
    biases: Array<f32>,
    factors: Array<f32>,
    #[cube(comptime)]
    gate: Option<Join>,
}

fn results(gate: Option<Join>) -> usize {
    if gate.is_some() { 1 } else { 2 }
}

#[cube]
pub fn lane_rows(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    #[comptime] gate: Option<Join>,
) -> LaneRows {
    let within = UNIT_POS as usize % 32 / 4;
    let (mut biases, mut factors) = (Array::<f32>::new(2usize), Array::<f32>::new(2usize));
    #[unroll]
    for side in 0..2usize {
        let tile = expert * batch.tiles + min(2 * pair + side, batch.tiles - 1);
        biases[side] = own_bias(matrix, tile * TILE + within);
        factors[side] = reader::row_factor(matrix, tile * TILE + within);
    }
    LaneRows { output: pair * comptime![results(gate) * TILE] + within, biases, factors, gate }
}

/// What the sink adds to the lane's results, and multiplies them by: [tokens, results].
#[derive(CubeType)]
pub struct Operands {
    residuals: Array<f32>,
    multipliers: Array<f32>,
}

/// Starts loading those of `tokens` tokens, which go to `targets`.
#[cube]
pub fn load_operands(
    batch: &Batch,
    sink: &Sink,
    rows: &LaneRows,
    targets: &Array<u32>,
    #[comptime] tokens: usize,
) -> Operands {
    let each = comptime![results(rows.gate)];
    // A column past the end is read as the last, and not stored.
    let mut columns = Array::<usize>::new(each);
    #[unroll]
    for side in 0..each {
        columns[side] = batch.column + min(rows.output + comptime![side * TILE], batch.outputs - 1);
    }
    let mut residuals = zeroed(comptime![tokens * each]);
    if sink.residual.stride != 0 {
        #[unroll]
        for i in 0..comptime![tokens * each] {
            let row = readable(targets[comptime![i / each]]);
            residuals[i] = read(&sink.residual, row, columns[comptime![i % each]]);
        }
    }
    let mut multipliers = Array::<f32>::new(comptime![tokens * each]);
    #[unroll]
    for i in 0..comptime![tokens * each] {
        let row = readable(targets[comptime![i / each]]);
        multipliers[i] = factor_of(sink, row, columns[comptime![i % each]]);
    }
    Operands { residuals, multipliers }
}

#[cube]
fn readable(target: u32) -> usize {
    select(target == NONE, 0usize, target as usize)
}

/// Stores and gives the results of the lane's token number `own`, which is number `token` of `operands`.
#[cube]
pub fn store_token(
    batch: &Batch,
    rows: &LaneRows,
    operands: &Operands,
    sums: &Array<f32>,
    target: u32,
    scale: f32,
    sink: &mut Sink,
    #[comptime] own: usize,
    #[comptime] token: usize,
) -> Array<f32> {
    let (gate, each, at) = comptime![(rows.gate, results(rows.gate), own / 2 * 4 + own % 2)];
    let mut values = Array::<f32>::new(each);
    #[unroll]
    for side in 0..each {
        let sum = sums[comptime![at + 2 * side]] * rows.factors[side];
        let mut value = fma(sum, scale, rows.biases[side]);
        if comptime![gate.is_some()] {
            let up = sums[comptime![at + 2]] * rows.factors[1usize];
            value = join(value, fma(up, scale, rows.biases[1usize]), comptime![gate.unwrap()]);
        }
        let i = comptime![token * each + side];
        let value = finished(&*sink, value, operands.multipliers[i], operands.residuals[i]);
        let place = target as usize * sink.stride + sink.start + batch.column + rows.output;
        let real = (target != NONE) & (rows.output + comptime![side * TILE] < batch.outputs);
        store_if(real, &mut sink.values[place..], comptime![side * TILE], value);
        values[side] = value;
    }
    values
}

/// Finishes a plane's sums for rows `16 * pair..` and `count` tokens.
#[cube]
pub fn write_out(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    sums: &Array<f32>,
    tokens: &Tokens,
    sink: &mut Sink,
    #[comptime] count: usize,
    #[comptime] gate: Option<Join>,
) {
    let rows = lane_rows(matrix, batch, expert, pair, gate);
    let together = comptime![(count / 4).min(16)];
    #[unroll]
    for round in 0..comptime![count / 4 / together] {
        let mut targets = Array::<u32>::new(together);
        #[unroll]
        for i in 0..together {
            targets[i] = tokens.targets[own_token(comptime![round * together + i])];
        }
        // All loads come first, so that their latencies overlap.
        let operands = load_operands(batch, &*sink, &rows, &targets, together);
        #[unroll]
        for i in 0..together {
            let own = comptime![round * together + i];
            let scale = tokens.scales[own_token(own)];
            store_token(batch, &rows, &operands, sums, targets[i], scale, sink, own, i);
        }
    }
}
