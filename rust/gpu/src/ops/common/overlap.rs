//! Lets a kernel of a replay start before the one ahead of it has ended: see `cubecl_ext::dependent_launch`.

use cubecl::frontend::comptime::device_properties;
use cubecl::prelude::*;

/// Clusters came with the same cards, Hopper and later.
#[cube]
pub fn overlaps() -> comptime_type!(bool) {
    let properties = device_properties().comptime();
    comptime![properties.features.cube_cluster]
}

/// Waits for all earlier kernels, and lets the next one start. Every unit of every kernel must call
/// this before it writes a buffer, reads what a kernel of the same step wrote, or ends.
#[cube]
pub fn await_previous() {
    let overlapping = overlaps();
    if overlapping {
        // Compilers may move a load of a read-only buffer above the wait, but not above a branch
        // that they cannot decide. The clock never gets this far.
        let era: u32;
        gpu_asm!("griddepcontrol.wait; mov.u32 {}, %%clock_hi;", out(_) era);
        if era == u32::MAX {
            terminate!();
        }
        gpu_asm!("griddepcontrol.launch_dependents;", options(nomem));
    }
}
