//! A product for a few tokens, at the speed of memory.
//!
//! The planes of a cube share a few rows and take turns along them. Each reads its part of the
//! input from the cache, so nothing waits on a barrier until their sums meet at the end.

use cubecl::prelude::*;

use super::{load_rows, multiply, share_tokens, unpack_rows, write_out};
use crate::tuned::kernels::Quad;
use crate::tuned::kernels::gemm::{Batch, destination, expert_of, own_steps};
use crate::tuned::kernels::math::Join;
use crate::tuned::kernels::reader::{self, Matrix};
use crate::tuned::kernels::rows::{NONE, Sink};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// 8 or 16.
    pub tokens: usize,
    /// Sixteens of rows in a cube.
    pub pairs: usize,
    /// At least as many as `pairs`.
    pub planes: usize,
    pub gate: Option<Join>,
    pub ahead: bool,
    pub prefetch: usize,
}

impl Spec {
    pub fn units(&self) -> usize {
        32 * self.planes
    }

    pub fn rows(&self) -> usize {
        16 * self.pairs
    }
}

#[cube]
fn load_weights(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    step: usize,
    raw: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for pair in 0..spec.pairs {
        let own = CUBE_POS_Y as usize * spec.pairs + pair;
        load_rows(matrix, batch, expert, own, step, raw, comptime![2 * pair]);
    }
}

#[cube]
fn load_inputs(
    batch: &Batch,
    starts: &Array<usize>,
    step: usize,
    inputs: &mut Array<Quad>,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for i in 0..comptime![spec.tokens / 2] {
        inputs[i] = batch.halves[starts[comptime![i / 4]] + 128 * step + comptime![i % 4 * 32]];
    }
}

/// The grid is [tiles of tokens, tiles of rows].
#[cube(launch_unchecked)]
pub fn streamed(matrix: &Matrix, batch: &Batch, sink: &mut Sink, #[comptime] spec: Spec) {
    let (unit, expert) = (UNIT_POS as usize, expert_of(batch));
    if expert >= batch.experts {
        terminate!();
    }
    let (lane, plane, eights) = (unit % 32, unit / 32, comptime![spec.tokens / 8]);
    let (_, steps) = own_steps(batch, 4usize, comptime![matrix.layout.passes()]);
    let words = comptime![2 * spec.pairs * matrix.layout.loaded_words()];
    let mut raw = Array::<u32>::new(words);
    load_weights(matrix, batch, expert, min(plane, steps - 1), &mut raw, spec);
    if comptime![spec.prefetch > 0] {
        let first = CUBE_POS_Y as usize * comptime![2 * spec.pairs];
        let last = min(first + comptime![2 * spec.pairs], batch.tiles);
        let from = reader::tile_start(
            expert * batch.tiles + first,
            batch.chunks,
            comptime![matrix.layout],
        );
        let to =
            reader::tile_start(expert * batch.tiles + last, batch.chunks, comptime![matrix.layout]);
        for at in
            range_stepped(from + unit * spec.prefetch, to, comptime![spec.units() * spec.prefetch])
        {
            gpu_asm!("prefetch.L2 [{}];", mem_in(_) matrix.words[at..].as_ptr(), options(explicit_mem));
        }
    }
    let mut starts = Array::<usize>::new(eights);
    #[unroll]
    for eight in 0..eights {
        let place = CUBE_POS_X as usize * spec.tokens + comptime![8 * eight];
        // The lanes of an absent token read the first one's columns, which costs no traffic.
        let absent = destination(batch, place + lane / 4) == NONE;
        starts[eight] = place * batch.row_quads + select(absent, lane % 4, lane);
    }
    let mut inputs = Array::<Quad>::new(comptime![4 * eights]);
    load_inputs(batch, &starts, min(plane, steps - 1), &mut inputs, spec);
    let tokens = share_tokens(batch, spec.tokens, comptime![spec.units()]);
    let each = comptime![4 * eights];
    let mut sums = Array::<f32>::new(comptime![spec.pairs * each]);
    #[unroll]
    for i in 0..comptime![spec.pairs * each] {
        sums[i] = 0.0f32;
    }

    for step in range_stepped(plane, steps, spec.planes) {
        let (mut now, more) = (Array::<u32>::new(words), step + spec.planes < steps);
        #[unroll]
        for i in 0..words {
            now[i] = raw[i];
        }
        if spec.ahead {
            if more {
                load_weights(matrix, batch, expert, step + spec.planes, &mut raw, spec);
            }
        }
        #[unroll]
        for pair in 0..spec.pairs {
            let weights = unpack_rows(matrix, batch, step, &now, comptime![2 * pair]);
            #[unroll]
            for i in 0..each {
                let at = comptime![pair * each + i / 4 * 4];
                multiply(&weights, inputs[i], &mut sums, comptime![i % 4], at);
            }
        }
        if more {
            if !spec.ahead {
                load_weights(matrix, batch, expert, step + spec.planes, &mut raw, spec);
            }
            load_inputs(batch, &starts, step + spec.planes, &mut inputs, spec);
        }
    }

    let mut parts = Shared::<[f32]>::new_slice(comptime![spec.pairs * each * spec.units()]);
    #[unroll]
    for i in 0..comptime![spec.pairs * each] {
        parts[comptime![i * spec.units()] + unit] = sums[i];
    }
    sync_cube();
    if plane < spec.pairs {
        let mut totals = Array::<f32>::new(each);
        #[unroll]
        for i in 0..each {
            totals[i] = 0.0f32;
            #[unroll]
            for other in 0..spec.planes {
                totals[i] +=
                    parts[(plane * each + i) * comptime![spec.units()] + 32 * other + lane];
            }
        }
        let pair = CUBE_POS_Y as usize * spec.pairs + plane;
        write_out(matrix, batch, expert, pair, &totals, &tokens, sink, spec.tokens, spec.gate);
    }
}
