//! Finds the nodes whose work a step of one token leaves to a neighbour's `matvec`.
//!
//! `Sharing::on_gpu` keeps apart the buffers that such a launch reads and writes.

use cuca_graph::format::CHUNK;
use cuca_graph::{Epilogue, Matmul, Op};

use super::convolved::{ConvolvedLaunch, Taps};
use super::folded::{FoldedLaunch, FoldedNorm, Other};
use super::launch::Task;
use super::sizing::{self, Wanted};
use super::spec::Room;
use super::{InputNorm, Mode, Spec};
use crate::ops::common::Real;
use crate::ops::common::math::Join;
use crate::ops::matmul::Operand;
use crate::ops::{Columns, Pass, buffer};

/// Over more columns, the sum that each team repeats for a whole row's norm takes about as long as a launch.
const WIDEST: usize = 3072;

/// A unit holds this many of a convolution's taps in its registers.
const MOST_TAPS: usize = 8;

/// A norm node, for the product after it.
pub struct NormBefore {
    pub x: Columns,
    pub norm: FoldedNorm,
    pub rest: FoldedLaunch,
}

impl<'a> Pass<'a> {
    /// Whether this node needs no launch of its own.
    pub fn is_left_to_neighbour(&self) -> bool {
        match self.node.op {
            Op::Norm { .. } => self.as_folded().is_some(),
            Op::Matmul(_) => self.as_second_job().is_some(),
            Op::Conv { .. } => self.before().and_then(|it| it.convolution_after()).is_some(),
            _ => false,
        }
    }

    pub(super) fn norm_before(&self) -> Option<NormBefore> {
        self.before()?.as_folded()
    }

    pub(super) fn product_before(&self) -> Option<Task<'a>> {
        self.before()?.as_second_job()
    }

    fn before(&self) -> Option<Self> {
        self.neighbour(self.index.checked_sub(1)?)
    }

    fn after(&self) -> Option<Self> {
        self.neighbour(self.index + 1)
    }

    /// That node, if both it and this one have one row, and are on the device together.
    fn neighbour(&self, index: usize) -> Option<Self> {
        self.beside(index).filter(|_| self.count == 1)
    }

    /// The next node must round all of this norm's result for a product, and read it for nothing else.
    fn as_folded(&self) -> Option<NormBefore> {
        let Op::Norm { x, norm } = &self.node.op else { return None };
        let (next, model, hardware) = (self.after()?, self.model, self.hardware);
        let (result, epilogue, x) = (self.node.out, self.node.epilogue, self.columns(*x));
        let rounded = matches!(&next.node.op, Op::Matmul(op) if op.x == model.graph.whole(result))
            && next.node.reads().iter().filter(|view| view.value == result).count() == 1
            && model.nodes[next.index].products[0].is_quantized()
            && !hardware.emulates_dots;
        let (other, operand) = match (epilogue.activation, epilogue.factor, epilogue.residual) {
            (None, None, None) => (Other::Nothing, x.clone()),
            (None, None, Some(residual)) => (Other::Residual, self.columns(residual)),
            (None, Some(factor), None) if factor.x.width == x.width => {
                (Other::Factor(factor.activation.into()), self.columns(factor.x))
            }
            _ => return None,
        };
        let summable = if norm.group == x.width {
            x.width <= WIDEST.min(16 * hardware.max_units)
        } else {
            norm.group.is_power_of_two() && (16..=16 * hardware.lanes).contains(&norm.group)
        };
        // Rounded, so narrow an input takes at most 3/8 of the shared memory.
        let fits = x.width.is_multiple_of(CHUNK)
            && 4 * x.width <= hardware.shared_bytes.min(48 << 10)
            && [x.start, operand.start].iter().all(|start| start.is_multiple_of(4));
        let (gains, epsilon) = (model.graph.constants[norm.gain?].len(), Real::new(norm.epsilon));
        let norm = FoldedNorm { width: x.width, group: norm.group, gains, epsilon, other };
        (rounded && summable && fits).then(|| {
            let rest = FoldedLaunch::new(
                self.constant(0),
                buffer(&operand.handle),
                operand.start / 4,
                buffer(&model.values[result]),
                epilogue.scale,
                epilogue.total_scale,
                norm,
            );
            NormBefore { x, norm, rest }
        })
    }

    /// The specs that this node's product runs by, if it is a dense one that `matvec` takes.
    fn dense_specs(&self, op: &Matmul) -> Option<Vec<Spec>> {
        let product = &self.model.nodes[self.index].products[0];
        let x = Operand { columns: self.columns(op.x), norm: op.norm.map(InputNorm::of) };
        let gate = op.gate.map(Join::from).filter(|_| product.interleaved);
        self.matvec_specs(product, &x, gate, Mode::Dense)
    }

    /// The next node, if it convolves columns of this product as they come, and then only activates them.
    pub(super) fn convolution_after(&self) -> Option<ConvolvedLaunch> {
        let (Op::Matmul(product), next) = (&self.node.op, self.after()?) else { return None };
        let Op::Conv { x, taps, state, bias, .. } = next.node.op else { return None };
        let (model, activation) = (self.model, next.node.epilogue.activation);
        let plain = x.value == self.node.out
            && product.gate.is_none()
            && self.node.epilogue == Epilogue::default()
            && next.node.epilogue == Epilogue { activation, ..Epilogue::default() }
            && taps <= MOST_TAPS
            && self.norm_before().is_none();
        (plain && self.dense_specs(product).is_some()).then(|| {
            let (biased, activation) = (bias.is_some(), activation.into());
            ConvolvedLaunch::new(
                next.constant(0),
                next.constant(1),
                buffer(&model.table),
                self.shape.entries(next.rows).1,
                buffer(&model.recurrences.states[state]),
                buffer(&model.values[next.node.out]),
                Taps { start: x.start, width: x.width, taps, biased, activation },
            )
        })
    }

    /// This product, if it can run beside the next node's first. A shared expert's two go beside the
    /// router and beside the routed experts' first, whose launch writes only working memory.
    fn as_second_job(&self) -> Option<Task<'a>> {
        let (Op::Matmul(op), next) = (&self.node.op, self.after()?) else { return None };
        let (main, reads) = match &next.node.op {
            // These two read nothing that ends with this node, and whose buffer the next could take.
            Op::Matmul(other) if other.x == op.x && self.node.reads().len() == 1 => {
                (next.dense_specs(other)?[0], next.node.reads())
            }
            Op::Experts(other) => (next.expert_matvecs(other)?.0[0], vec![other.x, other.logits]),
            _ => return None,
        };
        let (product, columns) = (&*self.model.nodes[self.index].products[0], self.columns(op.x));
        let [piece] = &product.pieces[..] else { return None };
        let alone = reads.iter().all(|view| view.value != self.node.out)
            && columns.start.is_multiple_of(4)
            && columns.width.is_multiple_of(CHUNK)
            && (op.gate.is_none() || product.interleaved);
        if !alone || self.norm_before().is_some() || self.product_before().is_some() {
            return None;
        }
        let x = Operand { columns, norm: op.norm.map(InputNorm::of) };
        let others = &self.model.nodes[next.index].products[0].pieces;
        let others = main.mode.copies() * others.iter().map(|it| it.bytes).sum::<usize>();
        let cores = (self.hardware.cores * piece.bytes).div_ceil(piece.bytes + others);
        let wanted = self.wanted(product, x.norm, op.gate.map(Join::from), Mode::Dense);
        let spec = sizing::spec(self.hardware, &product.pieces, Wanted { cores, ..wanted })?;
        // It gives up room for tiles that its cubes would not have anyway.
        let fewest = piece.tiles.div_ceil(cores).min(spec.tiles);
        let mut specs =
            (fewest..=spec.tiles).rev().step_by(spec.sides()).map(|tiles| Spec { tiles, ..spec });
        let spec = specs.find(|&it| Room::of(&[main, it]).bytes() <= self.hardware.shared_bytes)?;
        Some(Task { pass: *self, pieces: &product.pieces, x, spec, out: self.target() })
    }
}
