//! Finds the norms that a step of one token leaves to the next product: see `folded`.

use cuca_graph::Op;
use cuca_graph::format::CHUNK;

use super::folded::FoldedLaunch;
use crate::ops::common::Real;
use crate::ops::{Columns, Pass, buffer};
use crate::weights::offload::Placement;

/// Over more columns, the sum that each team repeats takes about as long as a launch. So narrow an
/// input also fits in the shared memory of any `matvec`.
const WIDEST: usize = 3072;

impl Pass<'_> {
    /// If node `index` is such a norm: its operand, and the rest of it.
    pub fn folded(&self, index: usize) -> Option<(Columns, FoldedLaunch)> {
        let (model, node) = (self.model, &self.model.graph.nodes[index]);
        let (Op::Norm { x, norm }, 1) = (&node.op, self.count) else { return None };
        let (epilogue, x, residual) =
            (node.epilogue, self.columns(*x), self.columns(node.epilogue.residual?));
        let plain = norm.group == x.width
            && norm.gain.is_some()
            && epilogue.activation.is_none()
            && epilogue.factor.is_none();
        let fits = x.width.is_multiple_of(CHUNK)
            && x.width <= WIDEST.min(16 * self.hardware.max_units)
            && [x.start, residual.start].iter().all(|start| start.is_multiple_of(4));
        (plain && fits && !self.hardware.emulates_dots && self.is_rounded_next(index)).then(|| {
            let rest = FoldedLaunch::new(
                buffer(&model.nodes[index].constants[0]),
                buffer(&residual.handle),
                residual.start / 4,
                buffer(&model.values[node.out]),
                epilogue.scale,
                epilogue.total_scale,
                x.width,
                Real::new(norm.epsilon),
            );
            (x, rest)
        })
    }

    /// Whether the next node, on the device as well, rounds all of this one's result for a product
    /// and reads it for nothing else.
    fn is_rounded_next(&self, index: usize) -> bool {
        let (model, result) = (self.model, self.model.graph.nodes[index].out);
        let together = model.stretches.iter().any(|stretch| {
            let nodes = &stretch.nodes;
            stretch.placement == Placement::Device
                && nodes.contains(&index)
                && nodes.contains(&(index + 1))
        });
        together && {
            let next = &model.graph.nodes[index + 1];
            matches!(&next.op, Op::Matmul(op) if op.x == model.graph.whole(result))
                && next.reads().iter().filter(|view| view.value == result).count() == 1
                && model.nodes[index + 1].products[0].is_quantized()
        }
    }
}
