//! Uses of a step's outputs that do not wait for it: a read for later, and copies on the device.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Later, Picked};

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
    to_start: usize,
    to_stride: usize,
    width: usize,
) {
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        to[row * to_stride + to_start + column] = from[row * from_stride + start + column];
    }
}

/// Queues a copy of these `rows`, one launch for each run of them.
///
/// # Safety
///
/// `from` must have those rows, and `to` must be another buffer, with room for as many.
unsafe fn copy(model: &Resident, from: &Columns, rows: &[usize], to: &Handle) {
    let (to_stride, mut done) = (stride(from.width), 0);
    for run in rows.chunk_by(|row, next| row + 1 == *next) {
        // SAFETY: by this function's contract.
        unsafe {
            copy_rows::launch_unchecked(
                &model.memory.client,
                grid([from.width.div_ceil(ACROSS).max(1), run.len(), 1]),
                units(ACROSS),
                buffer(&from.handle),
                buffer(to),
                from.start + run[0] * from.stride,
                from.stride,
                done * to_stride,
                to_stride,
                from.width,
            );
        }
        done += run.len();
    }
}

/// Queues a copy of these `rows` to the first input.
pub fn fill_input(model: &Resident, from: &Columns, rows: &[usize]) {
    // SAFETY: `Checked` has seen that both are of this width and have so many rows. An input shares
    // its buffer with no other value.
    unsafe { copy(model, from, rows, &model.values[model.graph.inputs[0].value]) }
}

/// Likewise, from an output of the latest step.
pub fn carry(model: &Resident, picked: Picked, ran: StepShape) {
    fill_input(model, &output(model, picked.output, ran), picked.rows);
}

/// Queues their copy to a new buffer.
pub fn copy_of(model: &Resident, picked: Picked, ran: StepShape) -> Columns {
    let from = output(model, picked.output, ran);
    let (width, stride) = (from.width, stride(from.width));
    let handle = model.memory.client.empty(4 * picked.rows.len() * stride);
    // SAFETY: `Checked` has seen that the output has those rows.
    unsafe { copy(model, &from, picked.rows, &handle) };
    Columns { handle, start: 0, width, stride }
}

/// Has that copy compiled, if the graph may need it.
pub fn warm_up(model: &Resident) {
    if !model.graph.inputs.is_empty() && model.graph.outputs.len() > 1 {
        let nothing = Columns { handle: model.nothing.clone(), start: 0, width: 0, stride: 0 };
        fill_input(model, &nothing, &[0]);
    }
}
