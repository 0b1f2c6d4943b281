//! A shuffle among, a maximum over, and a count of, lanes that are all known to be active.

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

/// The largest value in a team of `lanes`, which must be the only one of its plane to call this.
#[cube]
pub fn lone_team_max(x: u32, #[comptime] lanes: usize) -> u32 {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    let chip = comptime![device.identity.fingerprint.clone()];
    if comptime![chip.strip_prefix("ptx_sm").and_then(|sm| sm.parse::<u32>().ok()) >= Some(80)] {
        // CubeCL would take five shuffles.
        let peak: u32;
        gpu_asm!("redux.sync.max.u32 {}, {}, -1;", out(_) peak, in(_) u32::reinterpret(x), options(nomem));
        peak
    } else if comptime![chip.starts_with("spirv")] {
        plane_max(x)
    } else {
        let mut peak = x;
        #[unroll]
        for bit in 0..comptime![lanes.ilog2()] {
            peak = max(peak, exchange::<u32>(peak, bit));
        }
        peak
    }
}

/// The size that the driver chose for this kernel's planes, all of whose lanes must call it. They are
/// counted, since CubeCL writes invalid SPIR-V for `PLANE_DIM`, `PLANE_POS` and `UNIT_POS_PLANE`.
#[cube]
pub fn plane_size() -> usize {
    // Always 1. A constant's sum would be marked as uniform over the cube, which Vulkan forbids.
    plane_sum((UNIT_POS | 1) & 1) as usize
}
