//! Loads of weights that are read once. With `hints`, which takes Ampere or later, the L2 cache evicts
//! them first. So they push out neither what was fetched ahead nor the step's small operands.

use cubecl::prelude::*;

use crate::ops::common::Quad;
use crate::ops::common::ptx::EVICT_FIRST;

/// An index that the compiler knows to be small and cannot take apart. Then a constant added to it
/// becomes the offset of a load, and costs no instruction.
#[cube]
pub fn base(index: usize) -> usize {
    min(index, comptime![1usize << 30])
}

#[cube]
pub fn stream_quad(
    quads: &[Quad],
    at: usize,
    #[comptime] offset: usize,
    #[comptime] hints: bool,
) -> Quad {
    if hints {
        let (policy, bytes) = comptime![(EVICT_FIRST, 16 * offset)];
        let quad: Quad;
        gpu_asm!(
            "{{ {policy}; ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {}, [{} + {bytes}], policy; }}",
            out(_) quad, mem_in(_) quads[at..].as_ptr(), options(explicit_mem),
        );
        quad
    } else {
        quads[base(at) + offset]
    }
}

#[cube]
pub fn stream_word(
    words: &[u32],
    at: usize,
    #[comptime] offset: usize,
    #[comptime] hints: bool,
) -> u32 {
    if hints {
        let (policy, bytes) = comptime![(EVICT_FIRST, 4 * offset)];
        let word: u32;
        gpu_asm!(
            "{{ {policy}; ld.global.nc.L2::cache_hint.u32 {}, [{} + {bytes}], policy; }}",
            out(_) word, mem_in(_) words[at..].as_ptr(), options(explicit_mem),
        );
        word
    } else {
        words[base(at) + offset]
    }
}

/// Asks the L2 cache for the line of a quad. Nothing waits for it to arrive.
#[cube]
pub fn request_line(quads: &[Quad], quad: usize) {
    gpu_asm!("prefetch.global.L2 [{}];", mem_in(_) quads[quad..].as_ptr(), options(explicit_mem));
}
