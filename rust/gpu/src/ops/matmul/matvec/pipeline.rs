//! One cube's work in a `matvec`, in the order that keeps the memory busy: start loading weights,
//! round the input meanwhile, stream the items, prefetch for the next product, finish the outputs.

use cubecl::prelude::*;

use super::folded::Folded;
use super::input::{load_input, round_input};
use super::items::{item_dot, load_factors, load_item, row_total};
use super::{Mode, Part, Scratch, Spec};
use crate::ops::common::Floats;
use crate::ops::common::math::{join, strided_sum};
use crate::ops::common::overlap::{await_previous, overlaps};
use crate::ops::common::rows::{Input, Sink, finish, operands};
use crate::ops::experts::route::Router;
use crate::ops::matmul::nvidia::prefetch::{Prefetch, request};
use crate::weights::layout::TILE;

#[cube]
pub fn multiply(
    part: &Part,
    expert: usize,
    x: &Input,
    folded: &mut Sequence<Folded>,
    router: &Router,
    prefetch: &Sequence<Prefetch>,
    sink: &mut Sink,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) {
    let (unit, row, block) = (UNIT_POS as usize, CUBE_POS_Y as usize, comptime![spec.block]);
    let own_tile = (CUBE_POS_X as usize - part.first_cube) * part.share;
    let tiles = min(part.share, part.tiles - own_tile);
    let first_tile = expert * part.tiles + own_tile;
    let items = tiles * comptime![spec.tile_items()];
    let x_row = row * comptime![spec.inputs()]
        / comptime![if let Mode::Route(routing) = spec.mode { routing.used } else { 1 }];
    let x_start = x.start + x_row * x.stride;
    let overlapping = overlaps();
    let weights_first = comptime![overlapping && !spec.mode.is_routed()];
    let loads_input = comptime![spec.rounds || spec.norm.is_some()];
    // Loads return in order, so the input's must not queue behind the weights', unless the input is
    // not ready. Declaring `raw` above these loads costs NVIDIA's Vulkan driver up to 7%.
    let (mut values, mut squares) = (Array::<Floats>::new(4usize), 0.0f32.runtime());
    if comptime![loads_input && !weights_first] {
        squares = load_input(x, folded, x_start, 0usize, &mut values, spec);
    }
    // The first teams are busy with the input.
    let mut item = comptime![block.teams() - 1] - unit / block.lanes;
    let mut raw = Array::<u32>::new(comptime![spec.steps * part.matrix.layout.loaded_words()]);
    if item < items {
        load_item(part, first_tile, item, &*scratch, &mut raw, spec);
    }
    if weights_first {
        await_previous();
        if loads_input {
            squares = load_input(x, folded, x_start, 0usize, &mut values, spec);
        }
    }

    let sides = comptime![if spec.gate.is_some() { 2usize } else { 1usize }];
    let output = own_tile / sides * TILE + unit;
    let finishes = (unit < tiles / sides * TILE) & (output < part.outputs);
    let (mut factor, mut residual) = (1.0f32.runtime(), 0.0f32.runtime());
    let mut factors = Array::<f32>::new(comptime![sides * spec.inputs()]);
    if finishes {
        if comptime![part.matrix.scaled] {
            let first = unit / TILE * comptime![sides * TILE] + unit % TILE;
            load_factors(part, first_tile, first, &*scratch, &mut factors, sides, spec);
        }
        let (loaded_factor, loaded_residual) = operands(&*sink, row, part.column + output);
        factor = loaded_factor;
        residual = loaded_residual;
    }

    if comptime![loads_input] {
        round_input(x, folded, x_start, &mut values, squares, scratch, spec);
        sync_cube();
    }
    while item < items {
        let own = item_dot(&part.matrix, item, x, x_start, &*scratch, &raw, spec);
        let at = item * TILE + unit % TILE;
        item += comptime![block.teams()];
        if item < items {
            load_item(part, first_tile, item, &*scratch, &mut raw, spec);
        }
        let sum = strided_sum(own, TILE, block.lanes);
        if unit % block.lanes < TILE {
            scratch.sums[at] = sum;
        }
    }
    request(prefetch, CUBE_POS_X as usize * block.units + unit);
    sync_cube();

    if finishes {
        let mut divisor = 1.0f32;
        if comptime![spec.norm.is_some()] {
            let norm = comptime![spec.norm.unwrap()];
            let mut squares = 0.0f32;
            #[unroll]
            for team in 0..comptime![(2 * spec.chunks).div_ceil(block.lanes).min(block.teams())] {
                squares += scratch.squares[team];
            }
            divisor =
                fma(squares, comptime![1.0 / norm.width as f32], comptime![norm.epsilon.get()])
                    .inverse_sqrt();
        }
        let mut shares = Array::<f32>::new(comptime![spec.inputs()]);
        #[unroll]
        for input in 0..comptime![spec.inputs()] {
            shares[input] = 1.0f32;
            if comptime![matches!(spec.mode, Mode::Summed(_))] {
                shares[input] = f32::reinterpret(router.routes[2 * (x_row + input) + 1]);
            }
        }
        let first = unit / TILE * comptime![sides * TILE] + unit % TILE;
        let mut value =
            row_total(part, first_tile, first, divisor, &*scratch, &shares, &factors, 0usize, spec);
        if comptime![spec.gate.is_some()] {
            let up = row_total(
                part,
                first_tile,
                first + TILE,
                divisor,
                &*scratch,
                &shares,
                &factors,
                1usize,
                spec,
            );
            value = join(value, up, comptime![spec.gate.unwrap()]);
        }
        finish(sink, row, part.column + output, value, factor, residual);
    }
}
