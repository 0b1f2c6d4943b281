//! Uses of a step's outputs that do not wait for it: a read for later, and a copy to an input.

use cubecl::prelude::*;
use cuca_graph::Later;

use super::resident::Resident;
use super::table::StepShape;
use crate::cubecl_ext::reading::start_reading;
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{failed, part, stride};
use crate::ops::{ACROSS, Columns, buffer, grid, locate, units};

fn output(model: &Resident, number: usize, ran: StepShape) -> Columns {
    locate(model, &ran, model.graph.whole(model.graph.outputs[number].value))
}

/// The shapes are the step's own, and the one that it ran as.
pub fn read_later(model: &Resident, number: usize, (own, ran): (StepShape, StepShape)) -> Later {
    let Columns { handle, start, width, stride } = output(model, number, ran);
    let rows = own.count(model.graph.values[model.graph.outputs[number].value].rows);
    if rows == 0 {
        return Box::new(|| Ok(vec![]));
    }
    let filled = part(&handle, 0, 4 * rows * stride);
    let reading = start_reading(model.memory.client.clone(), vec![filled]);
    Box::new(move || {
        let (bytes, mut floats) = (block_on(reading).map_err(failed)?, vec![]);
        floats.reserve(rows * width);
        for row in bytemuck::cast_slice::<u8, f32>(&bytes[0]).chunks_exact(stride) {
            floats.extend_from_slice(&row[start..][..width]);
        }
        Ok(floats)
    })
}

/// A unit for each element; the grid is [columns, rows].
#[cube(launch_unchecked)]
fn copy_rows(
    from: &[f32],
    to: &mut [f32],
    start: usize,
    from_stride: usize,
    to_stride: usize,
    width: usize,
) {
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        to[row * to_stride + column] = from[row * from_stride + start + column];
    }
}

fn copy_to_input(model: &Resident, from: Columns, rows: usize) {
    let to = &model.values[model.graph.inputs[0].value];
    // SAFETY: `Checked` has seen that both values are of this width and have so many rows. An input
    // shares its buffer with no other value.
    unsafe {
        copy_rows::launch_unchecked(
            &model.memory.client,
            grid([from.width.div_ceil(ACROSS).max(1), rows, 1]),
            units(ACROSS),
            buffer(&from.handle),
            buffer(to),
            from.start,
            from.stride,
            stride(from.width),
            from.width,
        );
    }
}

/// Queues a copy of an output's first rows, of so many floats in all, to the first input.
pub fn carry(model: &Resident, number: usize, ran: StepShape, floats: usize) {
    let from = output(model, number, ran);
    let rows = floats / from.width;
    copy_to_input(model, from, rows);
}

/// Has that copy compiled, if the graph may need it.
pub fn warm_up(model: &Resident) {
    if !model.graph.inputs.is_empty() && model.graph.outputs.len() > 1 {
        let nothing = Columns { handle: model.nothing.clone(), start: 0, width: 0, stride: 0 };
        copy_to_input(model, nothing, 1);
    }
}
