//! Lets a kernel of a captured graph start before the one ahead of it has ended: see
//! `cubecl_ext::dependent_launch`.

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
    await_without_admitting();
    admit_next();
}

/// The first half of [`await_previous`].
#[cube]
pub fn await_without_admitting() {
    let overlapping = overlaps();
    if overlapping {
        // Compilers may move a load of a read-only buffer above the wait, but not above a branch
        // that they cannot decide. The clock never gets this far.
        let era: u32;
        gpu_asm!("griddepcontrol.wait; mov.u32 {}, %%clock_hi;", out(_) era);
        if era == u32::MAX {
            terminate!();
        }
    }
}

/// Lets the next kernel start. Ahead of [`await_previous`], it is only for a next kernel that reads
/// nothing but weights until its own wait, since two kernels may then be running before it.
#[cube]
pub fn admit_next() {
    let overlapping = overlaps();
    if overlapping {
        gpu_asm!("griddepcontrol.launch_dependents;", options(nomem));
    }
}

/// Goes on beside the kernel ahead, which must share no result with this one. That kernel has had its
/// wait, so all before it have ended; the fence drops what this core has cached from before then.
/// [`await_previous`] must still come before the end.
#[cube]
pub fn run_beside_previous() {
    let overlapping = overlaps();
    if overlapping {
        let era: u32;
        gpu_asm!("fence.acq_rel.gpu; mov.u32 {}, %%clock_hi;", out(_) era);
        if era == u32::MAX {
            terminate!();
        }
    }
    admit_next();
}

/// Has an index worked out here, ahead of [`await_previous`]. The compiler would leave that until its use.
#[cube]
pub fn worked_out(index: usize) -> usize {
    let overlapping = overlaps();
    if comptime![overlapping] {
        let same: u32;
        gpu_asm!("mov.u32 {}, {};", out(_) same, in(_) u32::reinterpret(index as u32), options(nomem));
        same as usize
    } else {
        index
    }
}

/// Asks the L2 cache for a node's first `bytes` bytes of constants, 64 for each unit. The weights have
/// evicted them since the last step, and after [`await_previous`] every unit would wait for memory.
#[cube]
pub fn prefetch_constants<T: CubePrimitive>(constants: &[T], #[comptime] bytes: usize) {
    prefetch::<T>(constants, UNIT_POS as usize, bytes);
}

/// Asks the L2 cache for piece number `piece`, of 64 bytes, unless that lies past the first `bytes`.
#[cube]
pub fn prefetch<T: CubePrimitive>(memory: &[T], piece: usize, #[comptime] bytes: usize) {
    let overlapping = overlaps();
    if comptime![overlapping && bytes > 0] {
        let at = 64 * piece;
        if at < bytes {
            gpu_asm!(
                "{{ .reg .b64 line; mad.wide.u32 line, {at}, 1, {start}; prefetch.global.L2 [line]; }}",
                at = in(_) at as u32, start = mem_in(_) memory.as_ptr(), options(explicit_mem),
            );
        }
    }
}
