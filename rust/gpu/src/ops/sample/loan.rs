//! Hands a drafter's guesses to the model that checks them, and the model's draws and hidden states
//! back, without the host seeing them first.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_common::device::ServiceId;
use cuca_graph::{Loan, Picked};

use crate::exec::outputs::{copy_of, fill_input};
use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::ops::common::rows::NONE;
use crate::ops::{ACROSS, Columns, buffer, grid, units};

struct Lent {
    device: ServiceId,
    tokens: Handle,
    rows: Option<Columns>,
}

/// A unit for each token. One that is not `below` that bound becomes 0.
#[cube(launch_unchecked)]
fn copy_tokens(from: &[u32], to: &mut [u32], count: usize, below: u32) {
    let at = ABSOLUTE_POS_X as usize;
    if at < count {
        let token = from[at];
        to[at] = select(token < below, token, 0u32);
    }
}

/// # Safety
///
/// Both buffers must hold `count` words.
unsafe fn copy(client: &Client, [from, to]: [&Handle; 2], count: usize, below: u32) {
    let (cubes, from, to) = (grid([count.div_ceil(ACROSS), 1, 1]), buffer(from), buffer(to));
    // SAFETY: by this function's contract.
    unsafe { copy_tokens::launch_unchecked(client, cubes, units(ACROSS), from, to, count, below) }
}

/// The borrower has another stream. CubeCL makes that wait for the lender's only where it meets a
/// buffer that is newer than its last such wait, so each loan has new ones. Rows are picked from a
/// step that ran as the shape beside them.
pub fn lend(model: &Resident, draws: usize, picked: Option<(Picked, StepShape)>) -> Loan {
    let client = &model.memory.client;
    let rows = picked.map(|(picked, ran)| copy_of(model, picked, ran));
    let size = picked.zip(rows.as_ref()).map(|((picked, _), copy)| [picked.rows.len(), copy.width]);
    let tokens = client.empty(4 * draws);
    // SAFETY: `sampled` has a word for each output row, and so for each draw.
    unsafe { copy(client, [&model.sampled, &tokens], draws, NONE) };
    Loan { draws, rows: size, held: Box::new(Lent { device: client.service_id(), tokens, rows }) }
}

/// Queues their copies to `model.sampled` and to the first input, if they are on its device.
pub fn borrow(model: &Resident, Loan { draws, rows, held }: Loan, vocabulary: usize) -> bool {
    let client = &model.memory.client;
    let reachable = |lent: &&Lent| {
        lent.device == client.service_id() && lent.tokens.size_in_used() >= 4 * draws as u64
    };
    let Some(lent) = held.downcast_ref().filter(reachable) else { return false };
    // SAFETY: `Checked` holds the draws to the output rows, for which `sampled` is sized.
    unsafe { copy(client, [&lent.tokens, &model.sampled], draws, vocabulary as u32) };
    if let Some((copy, [rows, _])) = lent.rows.as_ref().zip(rows) {
        fill_input(model, copy, &Vec::from_iter(0..rows));
    }
    true
}
