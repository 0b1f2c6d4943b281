//! Notices a submission that the system aborted.
//!
//! wgpu reports a Metal command buffer that failed, as at the watchdog, as complete. What it left
//! unwritten would be used, and cached. So each submission ends with a kernel that adds one to a count,
//! and no result is given out until that count is seen to equal the host's.

use std::cell::Cell;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Error, Result};

use super::reading::{Reading, start_reading};
use super::waiting::block_on;
use crate::device::memory::{Memory, failed};
use crate::ops::{buffer, grid, units};

#[cube(launch_unchecked)]
fn count_submission(count: &mut [u32]) {
    count[0usize] += 1u32;
}

pub struct Receipts {
    client: Client,
    count: Handle,
    expected: Cell<u32>,
}

/// The count as it stands after the work that was queued so far, and what it should be.
pub struct Receipt(Reading, u32);

impl Receipts {
    pub fn new(memory: &Memory) -> Result<Self> {
        let count = memory.holding(vec![0], "a count of submissions")?;
        Ok(Self { client: memory.client.clone(), count, expected: Cell::new(0) })
    }

    /// Call it last before a submission.
    pub fn add(&self) {
        self.expected.set(self.expected.get().wrapping_add(1));
        let count = buffer(&self.count);
        // SAFETY: one unit writes the buffer's first word.
        unsafe { count_submission::launch_unchecked(&self.client, grid([1; 3]), units(1), count) }
    }

    pub fn request(&self) -> Receipt {
        Receipt(start_reading(self.client.clone(), vec![self.count.clone()]), self.expected.get())
    }
}

impl Receipt {
    pub fn check(self) -> Result<()> {
        let Self(reading, expected) = self;
        let whole = block_on(reading).map_err(failed)?[0].starts_with(&expected.to_ne_bytes());
        let cause = "the system aborted some of the GPU's work, as it does when memory runs out or \
                     the display waits too long: load again with a lower memory_limit or batch_tokens";
        whole.then_some(()).ok_or_else(|| Error::Device(cause.into()))
    }
}
