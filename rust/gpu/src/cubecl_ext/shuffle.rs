//! A shuffle among, and a count of, lanes that are all known to be active.

use cubecl::prelude::*;

/// The value of the lane whose number differs in bit `bit`. Every lane of a team must call it.
#[cube]
pub fn exchange<T: Numeric>(x: T, #[comptime] bit: u32) -> T {
    let (device, apart) = (cubecl::frontend::comptime::device_properties(), comptime![1u32 << bit]);
    if comptime![device.identity.fingerprint.starts_with("ptx")] {
        // CubeCL's own shuffle asks which lanes are active, and that puts a branch before each.
        let other: u32;
        gpu_asm!(
            "shfl.sync.bfly.b32 {}, {}, {apart}, 31, -1;",
            out(_) other, in(_) u32::reinterpret(x), options(nomem),
        );
        T::reinterpret(other)
    } else {
        plane_shuffle_xor(x, apart)
    }
}

/// The size that the driver chose for this kernel's planes, all of whose lanes must call it. They are
/// counted, since CubeCL writes invalid SPIR-V for `PLANE_DIM`, `PLANE_POS` and `UNIT_POS_PLANE`.
#[cube]
pub fn plane_size() -> usize {
    // Always 1. A constant's sum would be marked as uniform over the cube, which Vulkan forbids.
    plane_sum((UNIT_POS | 1) & 1) as usize
}
