//! The RMS norm and LayerNorm as nodes of their own. A block of up to 512 units holds a group in its
//! registers, so that the input is read once. LayerNorm takes the mean off before it squares, which
//! keeps the variance exact under a large mean.

use cubecl::prelude::*;
use cuca_graph::{Norm, View};

use super::common::Real;
use super::common::math::{BlockShape, cube_sum};
use super::common::overlap::await_previous;
use super::common::rows::{Sink, Source, finish, operands, read};
use super::{Pass, Target, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Rms,
    Layer { bias: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormSpec {
    pub kind: Kind,
    pub block: BlockShape,
    pub group: usize,
    pub epsilon: Real,
    pub gain: bool,
    /// Each group has a gain of its own.
    pub gain_by_column: bool,
}

/// The mean over the group, from each unit's sum.
#[cube]
fn group_mean(sum: f32, #[comptime] spec: NormSpec) -> f32 {
    let mut parts = Shared::<[f32]>::new_slice(comptime![spec.block.teams()]);
    cube_sum(sum, &mut parts, spec.block) * comptime![1.0 / spec.group as f32]
}

/// A block for each group of each row. A cube is one block, or several of one team each.
#[cube(launch_unchecked)]
pub fn norm(x: &Source, gain: &[f32], bias: &[f32], sink: &mut Sink, #[comptime] spec: NormSpec) {
    await_previous();
    let (start, row) =
        (ABSOLUTE_POS_X as usize / spec.block.units * spec.group, CUBE_POS_Y as usize);
    let (unit, rounds) =
        (UNIT_POS as usize % spec.block.units, comptime![spec.group.div_ceil(spec.block.units)]);
    let (mut values, mut gains) = (Array::<f32>::new(rounds), Array::<f32>::new(rounds));
    let (mut factors, mut residuals) = (Array::<f32>::new(rounds), Array::<f32>::new(rounds));
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..rounds {
        let wanted = comptime![i * spec.block.units] + unit;
        let column = min(wanted, comptime![spec.group - 1]);
        let (factor, residual) = operands(&*sink, row, start + column);
        values[i] = read(x, row, start + column);
        let gain_at = if spec.gain_by_column { start + column } else { column };
        gains[i] = if spec.gain { gain[gain_at] } else { 1.0f32.runtime() };
        factors[i] = factor;
        residuals[i] = residual;
        sum += select(wanted == column, values[i], 0.0f32);
    }
    if comptime![spec.kind != Kind::Rms] {
        let mean = group_mean(sum, spec);
        #[unroll]
        for i in 0..rounds {
            values[i] -= mean;
        }
    }
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..rounds {
        let inside = comptime![i * spec.block.units] + unit < spec.group;
        squares += select(inside, values[i] * values[i], 0.0f32);
    }
    let divisor = (group_mean(squares, spec) + comptime![spec.epsilon.get()]).inverse_sqrt();
    #[unroll]
    for i in 0..rounds {
        let column = comptime![i * spec.block.units] + unit;
        if column < spec.group {
            let mut value = values[i] * gains[i] * divisor;
            if comptime![matches!(spec.kind, Kind::Layer { bias: true })] {
                value += bias[column];
            }
            finish(sink, row, start + column, value, factors[i], residuals[i]);
        }
    }
}

impl Pass<'_> {
    pub fn norm(&self, x: View, op: &Norm, kind: Kind, out: &Target) {
        let block = self.hardware.block((op.group / 4).clamp(1, 512));
        let spec = NormSpec {
            kind,
            block,
            group: op.group,
            epsilon: Real::new(op.epsilon),
            gain: op.gain.is_some(),
            gain_by_column: op
                .gain
                .is_some_and(|id| self.model.graph.constants[id].len() > op.group),
        };
        // Cubes of one team each would take longer to start than to run.
        let (groups, room) = (x.width / op.group, self.hardware.block(128).teams());
        let together = if block.teams() == 1 { room.min(1 << groups.trailing_zeros()) } else { 1 };
        // SAFETY: see the note in `ops`.
        self.launch("norm", 0, [groups / together, self.count, 1], |grid| unsafe {
            norm::launch_unchecked(
                self.client,
                grid,
                units(together * block.units),
                self.source(Some(x)),
                self.constant(0),
                if kind == Kind::Rms { self.nothing() } else { self.constant(1) },
                self.sink(out),
                spec,
            );
        });
    }
}
