//! Hands a drafter's guesses to the model that checks them, and the model's draws and hidden states
//! back, without the host seeing them first.

use std::ops::Range;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_common::device::ServiceId;
use cuca_graph::Loan;

use crate::exec::outputs::output;
use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::ops::common::rows::NONE;
use crate::ops::{ACROSS, Columns, buffer, grid, units};

struct Lent {
    device: ServiceId,
    tokens: Handle,
    rows: Vec<Columns>,
}

/// A unit for each token. One that is not `below` that bound becomes 0.
#[cube(launch_unchecked)]
fn copy_tokens(from: &[u32], to: &mut [u32], first: usize, count: usize, below: u32) {
    let at = ABSOLUTE_POS_X as usize;
    if at < count {
        let token = from[at];
        to[first + at] = select(token < below, token, 0u32);
    }
}

/// # Safety
///
/// `from` must hold as many words as `places` has, and `to` must have those places.
unsafe fn copy(client: &Client, [from, to]: [&Handle; 2], places: Range<usize>, below: u32) {
    let (first, count) = (places.start, places.len());
    let (cubes, from, to) = (grid([count.div_ceil(ACROSS), 1, 1]), buffer(from), buffer(to));
    // SAFETY: by this function's contract.
    unsafe {
        copy_tokens::launch_unchecked(client, cubes, units(ACROSS), from, to, first, count, below);
    }
}

/// The borrower has another stream. CubeCL makes that wait for the lender's only where it meets a
/// buffer that is newer than its last such wait, so each loan's tokens have a new one, which the
/// borrower meets first. The shapes are the latest step's own, and the one that it ran as.
pub fn lend(
    model: &Resident,
    draws: usize,
    outputs: &[usize],
    (own, ran): (StepShape, StepShape),
) -> Loan {
    let (client, graph) = (&model.memory.client, &model.graph);
    let rows = outputs.iter().map(|&number| output(model, number, ran)).collect();
    let values = outputs.iter().map(|&number| graph.values[graph.outputs[number].value]);
    let sizes = values.map(|value| [own.count(value.rows), value.width]).collect();
    let tokens = client.empty(4 * draws);
    // SAFETY: `sampled` has a word for each output row, and so for each draw.
    unsafe { copy(client, [&model.sampled, &tokens], 0..draws, NONE) };
    Loan { draws, rows: sizes, held: Box::new(Lent { device: client.service_id(), tokens, rows }) }
}

/// If the loan is on its device: queues the copy of its tokens to `model.sampled`, and gives its rows.
pub fn borrow(model: &Resident, loan: Loan, vocabulary: usize) -> Option<Vec<Columns>> {
    let (client, first) = (&model.memory.client, model.limits.output_rows);
    let Lent { device, tokens, rows } = *loan.held.downcast().ok()?;
    if device != client.service_id() || tokens.size_in_used() < 4 * loan.draws as u64 {
        return None;
    }
    // SAFETY: `Checked` holds the draws to the output rows, for which that part of `sampled` is sized.
    unsafe {
        copy(client, [&tokens, &model.sampled], first..first + loan.draws, vocabulary as u32);
    }
    Some(rows)
}
