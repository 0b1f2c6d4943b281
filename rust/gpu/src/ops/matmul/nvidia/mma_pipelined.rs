//! A product for many tokens, on Ampere and later cards.
//!
//! A cube makes a tile of 32 to 128 tokens by 64 or 128 rows (`tiles.json`). Asynchronous copies bring the
//! input into shared memory, a step of 128 columns ahead, and every plane multiplies all of it by 16 rows
//! of its own. So a step needs one barrier, and each weight is unpacked once.

use cubecl::prelude::*;

use super::epilogue::{share_tokens, write_out};
use super::{load_rows, multiply, unpack_rows};
use crate::ops::common::Quad;
use crate::ops::common::math::Join;
use crate::ops::common::overlap::await_previous;
use crate::ops::common::ptx::{load_matrices, shared_address, zeroed};
use crate::ops::common::rows::Sink;
use crate::ops::matmul::batch::{Batch, expert_of, own_steps};
use crate::weights::reader::Matrix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// A multiple of `4 * planes`, and of 32.
    pub tokens: usize,
    pub planes: usize,
    pub gate: Option<Join>,
}

impl Spec {
    pub fn units(&self) -> usize {
        32 * self.planes
    }

    pub fn rows(&self) -> usize {
        16 * self.planes
    }

    /// Half a step: 64 columns of each token.
    fn half_quads(&self) -> usize {
        8 * self.tokens
    }

    pub fn shared_bytes(&self) -> usize {
        64 * self.half_quads() + 8 * self.tokens + 256
    }
}

/// Starts the copy of a step's columns. Even and odd steps have a stage each.
#[cube]
fn refill(batch: &Batch, stages: u32, step: usize, #[comptime] spec: Spec) {
    let half_quads = comptime![spec.half_quads()];
    #[unroll]
    for i in 0..comptime![2 * half_quads / spec.units()] {
        let (half, first) =
            comptime![(i * spec.units() / half_quads, i * spec.units() % half_quads)];
        let quad = UNIT_POS as usize + first;
        let place = (2 * step + half) * batch.places + CUBE_POS_X as usize * spec.tokens;
        let to = stages + 16 * ((step % 2 * 2 + half) * half_quads + quad) as u32;
        gpu_asm!(
            "cp.async.cg.shared.global [{}], [{}], 16;",
            in(_) to, mem_in(_) batch.halves[8 * place + quad..].as_ptr(), options(explicit_mem),
        );
    }
}

/// The grid is [tiles of tokens, tiles of rows, splits].
#[cube(launch_unchecked)]
pub fn mma_pipelined(matrix: &Matrix, batch: &Batch, sink: &mut Sink, #[comptime] spec: Spec) {
    await_previous();
    let (unit, expert) = (UNIT_POS as usize, expert_of(batch));
    if expert >= batch.experts {
        terminate!();
    }
    let (pair, half_quads) =
        (CUBE_POS_Y as usize * spec.planes + unit / 32, comptime![spec.half_quads()]);
    let (first, end) = own_steps(batch, 4usize, comptime![matrix.layout.passes()]);
    let mut raw = Array::<u32>::new(comptime![2 * matrix.layout.loaded_words()]);
    load_rows(matrix, batch, expert, pair, first, &mut raw);
    let mut memory = Shared::<[Quad]>::new_slice(comptime![4 * half_quads + 8]);
    let stages = (shared_address::<Quad>(&mut memory) + 127) / 128 * 128;
    refill(batch, stages, first, spec);
    let tokens = share_tokens(
        batch,
        CUBE_POS_X as usize * spec.tokens,
        spec.tokens,
        comptime![spec.units()],
    );
    let mut sums = zeroed(comptime![spec.tokens / 2]);

    for step in first..end {
        let weights = unpack_rows(matrix, batch, step, &raw);
        gpu_asm!("cp.async.wait_all;");
        sync_cube();
        if step + 1 < end {
            load_rows(matrix, batch, expert, pair, step + 1, &mut raw);
            refill(batch, stages, step + 1, spec);
        }
        #[unroll]
        for quarter in 0..4usize {
            let half = step % 2 * 2 + comptime![quarter / 2];
            let quad = (comptime![quarter % 2 * 4] + unit % 32 / 8) ^ (unit % 8);
            let address = stages + 16 * (half * half_quads + unit % 8 * 8 + quad) as u32;
            #[unroll]
            for eight in 0..comptime![spec.tokens / 8] {
                let input = load_matrices(address + comptime![1024 * eight as u32], false);
                multiply(&weights, input, &mut sums, quarter, comptime![4 * eight]);
            }
        }
    }
    write_out(matrix, batch, expert, pair, &sums, &tokens, sink, spec.tokens, spec.gate);
}
