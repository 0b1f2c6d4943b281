//! Uses of a step's outputs that do not wait for it: a read for later, and a copy on the device.

use cubecl::prelude::*;
use cuca_graph::{Later, Picked};

use super::resident::Resident;
use super::table::StepShape;
use crate::cubecl_ext::reading::start_reading;
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{failed, part, stride};
use crate::ops::{ACROSS, Columns, buffer, grid, locate, units};

pub fn output(model: &Resident, number: usize, ran: StepShape) -> Columns {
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

/// Queues their copy to a new buffer, one launch for each run of them.
pub fn copy_of(model: &Resident, picked: Picked, ran: StepShape) -> Columns {
    let from = output(model, picked.output, ran);
    let (width, stride, mut done) = (from.width, stride(from.width), 0);
    let handle = model.memory.client.empty(4 * picked.rows.len() * stride);
    for run in picked.rows.chunk_by(|row, next| row + 1 == *next) {
        // SAFETY: `Checked` has seen that the output has those rows, and `handle` has room for them.
        unsafe {
            copy_rows::launch_unchecked(
                &model.memory.client,
                grid([width.div_ceil(ACROSS), run.len(), 1]),
                units(ACROSS),
                buffer(&from.handle),
                buffer(&handle),
                from.start + run[0] * from.stride,
                from.stride,
                done * stride,
                stride,
                width,
            );
        }
        done += run.len();
    }
    Columns { handle, start: 0, width, stride }
}
