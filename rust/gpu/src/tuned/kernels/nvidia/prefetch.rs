//! Brings a product's first weights into the L2 cache while the memory would be idle.

use cubecl::prelude::*;

use crate::tuned::kernels::Quad;

/// Bytes that one unit asks for.
pub const LINE: usize = 64;

/// The first `lines` lines of a matrix.
#[derive(CubeLaunch, CubeType)]
pub struct Prefetch {
    pub quads: Box<[Quad]>,
    pub lines: usize,
}

/// Nothing waits for the line to arrive. `prefetch` is empty on cards of other makers.
#[cube]
pub fn request(prefetch: &Sequence<Prefetch>, line: usize) {
    #[unroll]
    for i in 0..prefetch.len() {
        let wanted = &prefetch[i];
        if line < wanted.lines {
            let address = wanted.quads[line * comptime![LINE / 16]..].as_ptr();
            gpu_asm!("prefetch.global.L2 [{}];", mem_in(_) address, options(explicit_mem));
        }
    }
}
