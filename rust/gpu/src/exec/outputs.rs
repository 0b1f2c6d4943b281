//! Where a step's outputs lie, and a read of them that does not wait for it.

use cuca_graph::Later;

use super::resident::Resident;
use super::table::StepShape;
use crate::cubecl_ext::reading::start_reading;
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{failed, part};
use crate::ops::{Columns, locate};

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
