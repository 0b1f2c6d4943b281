//! The RMS norm as a node of its own. A cube of up to 512 units holds a group in its registers, so
//! that the input is read once.

use cubecl::prelude::*;
use cuca_graph::{Norm, View};

use super::common::Real;
use super::common::math::{BlockShape, cube_sum};
use super::common::overlap::await_previous;
use super::common::rows::{Sink, Source, finish, operands, read};
use super::{Pass, Target, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormSpec {
    pub block: BlockShape,
    pub group: usize,
    pub epsilon: Real,
    pub gain: bool,
}

/// A cube for each group of each row.
#[cube(launch_unchecked)]
pub fn norm(x: &Source, gain: &[f32], sink: &mut Sink, #[comptime] spec: NormSpec) {
    await_previous();
    let (start, row) = (CUBE_POS_X as usize * spec.group, CUBE_POS_Y as usize);
    let rounds = comptime![spec.group.div_ceil(spec.block.units)];
    let mut loaded = Array::<f32>::new(comptime![3 * rounds]);
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..rounds {
        let wanted = comptime![i * spec.block.units] + UNIT_POS as usize;
        let column = min(wanted, comptime![spec.group - 1]);
        let value = read(x, row, start + column);
        let (factor, residual) = operands(&*sink, row, start + column);
        squares += select(wanted == column, value * value, 0.0f32);
        loaded[comptime![3 * i]] = if spec.gain { value * gain[column] } else { value };
        loaded[comptime![3 * i + 1]] = factor;
        loaded[comptime![3 * i + 2]] = residual;
    }
    let mut parts = Shared::<[f32]>::new_slice(comptime![spec.block.teams()]);
    let mean = cube_sum(squares, &mut parts, spec.block) * comptime![1.0 / spec.group as f32];
    let divisor = (mean + comptime![spec.epsilon.get()]).inverse_sqrt();
    #[unroll]
    for i in 0..rounds {
        let column = comptime![i * spec.block.units] + UNIT_POS as usize;
        if column < spec.group {
            let value = loaded[comptime![3 * i]] * divisor;
            finish(
                sink,
                row,
                start + column,
                value,
                loaded[comptime![3 * i + 1]],
                loaded[comptime![3 * i + 2]],
            );
        }
    }
}

impl Pass<'_> {
    pub fn norm(&self, x: View, op: &Norm, out: &Target) {
        let block = self.hardware.block((op.group / 4).clamp(1, 512));
        let spec = NormSpec {
            block,
            group: op.group,
            epsilon: Real::new(op.epsilon),
            gain: op.gain.is_some(),
        };
        // SAFETY: see the note in `ops`.
        self.launch("norm", 0, [x.width / op.group, self.count, 1], |grid| unsafe {
            norm::launch_unchecked(
                self.client,
                grid,
                units(block.units),
                self.source(Some(x)),
                self.constant(0),
                self.sink(out),
                spec,
            );
        });
    }
}
