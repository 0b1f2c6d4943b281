//! Sizes steps and submissions by time, from the rate that was measured on the card.
//!
//! A driver resets a GPU whose submission runs for 2 s, and a stream or a cancellation waits for a whole
//! step. The rate is measured once and remembered, so a prompt is always cut in the same places.

use cuca_graph::{Graph, Node, Op, Result, Rows};

use super::resident::Resident;
use super::table::StepShape;
use crate::device::memory::failed;

/// What each is planned to last at most, unless it cannot be cut further.
const SUBMISSION_SECONDS: f64 = 0.1;
const STEP_SECONDS: f64 = 1.0;
/// The arithmetic that a GPU does in the time of reading a byte. Slow cards do less.
const FLOP_A_BYTE: f64 = 100.0;
/// Attention reaches about this share of a product's rate.
const ATTENTION_SHARE: f64 = 0.6;
/// With receipts, few enough nodes that CubeCL does not submit their launches by itself, with no
/// receipt at their end.
const RECEIPT_NODES: usize = 10;

/// The FLOP of a node for `count` rows at a depth, and the bytes of weights that it reads.
fn work(graph: &Graph, node: &Node, count: usize, depth: usize) -> (f64, f64) {
    let (needs, count) = (node.op.needs(), count as f64);
    let used = needs.scratch.expanded.map_or(1, |(used, _)| used) as f64;
    let (mut flop, mut bytes) = (0.0, 0.0);
    for matrices in &needs.products {
        let share = used / matrices.experts as f64;
        for weight in matrices.sides.iter().map(|side| &graph.weights[side.weight]) {
            flop += 2.0 * count * share * (weight.rows * weight.cols) as f64;
            bytes += (count * share).min(1.0) * (weight.rows * weight.row_bytes()) as f64;
        }
    }
    if let Op::Attention(op) = &node.op {
        let keys = graph.kv(op).window.map_or(depth, |window| window.min(depth));
        flop += 4.0 * count * (op.q.width * keys) as f64 / ATTENTION_SHARE;
    }
    (flop, bytes)
}

/// The tokens that a step at this depth has time for: a power of two. It is no fewer than those whose
/// arithmetic hides the reading of the weights, since a shorter step would take as long.
pub fn step_tokens(model: &Resident, depth: usize) -> Option<usize> {
    let (graph, tokens) = (&model.graph, model.limits.tokens);
    let nodes = graph.nodes.iter().filter(|node| graph.values[node.out].rows == Rows::Tokens);
    let (flop, bytes) = nodes
        .map(|node| work(graph, node, tokens, depth))
        .fold((1.0, 0.0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
    let affordable = (STEP_SECONDS * model.hardware.rate?).max(2.0 * FLOP_A_BYTE * bytes);
    Some(1 << ((affordable / flop * tokens as f64) as usize).max(1).ilog2())
}

/// `nodes`, cut into the runs that are each one submission.
pub fn submissions<'a>(model: &Resident, shape: StepShape, nodes: &'a [usize]) -> Vec<&'a [usize]> {
    let (graph, hardware) = (&model.graph, &model.hardware);
    // CUDA and HIP hand each launch to the driver by itself.
    let rate = hardware.rate.filter(|_| model.memory.client.name().starts_with("wgpu"));
    let longest = if model.receipts.is_some() { RECEIPT_NODES } else { usize::MAX };
    let seconds = |&index: &usize| {
        let node = &graph.nodes[index];
        rate.map_or(0.0, |rate| {
            let count = shape.count(graph.values[node.out].rows);
            let (flop, bytes) = work(graph, node, count, shape.depth);
            flop.max(FLOP_A_BYTE * bytes) / rate
        })
    };
    let (mut runs, mut start, mut total) = (vec![], 0, 0.0);
    for (at, own) in nodes.iter().map(seconds).enumerate() {
        if at > start && (total + own > SUBMISSION_SECONDS || at - start == longest) {
            runs.push(&nodes[start..at]);
            (start, total) = (at, 0.0);
        }
        total += own;
    }
    runs.push(&nodes[start..]);
    runs
}

/// Has `queue` queue each of `runs`, and submits it. Without receipts the last goes with whatever follows.
pub fn submit_each<T>(
    model: &Resident,
    runs: &[T],
    mut queue: impl FnMut(&T) -> Result<()>,
) -> Result<()> {
    for (number, run) in runs.iter().enumerate() {
        queue(run)?;
        model.receipts.iter().for_each(|receipts| receipts.add());
        if model.receipts.is_some() || number + 1 < runs.len() {
            model.memory.client.flush().map_err(failed)?;
        }
    }
    Ok(())
}
