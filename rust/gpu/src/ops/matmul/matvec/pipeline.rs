//! One cube's work in a `matvec`, in the order that keeps the memory busy: start loading weights,
//! round the input meanwhile, stream the items, prefetch for the next product, finish the outputs.

use cubecl::prelude::*;

use super::ahead::{Ahead, request};
use super::convolved::{Window, convolve, load_window, span_of};
use super::input::{load_gains, load_input, norm_factor, prepare_input};
use super::items::{copy_table, input_of, item_dot, load_item, request_item};
use super::outputs::{load_constants, no_constants, total};
use super::{Mode, Part, Place, Results, Scratch, Spec};
use crate::ops::common::math::strided_sum;
use crate::ops::common::overlap::{await_previous, overlaps, worked_out};
use crate::ops::common::rows::{Input, finish, operands};
use crate::ops::common::{Floats, Quad};
use crate::ops::experts::route::Router;
use crate::weights::layout::TILE;
use crate::weights::reader::looks_up_in_registers;

/// A pair's expert, read before the kernel that chose it has ended. That one wrote it as it began, so
/// this is nearly always right, and else it is an earlier choice.
#[cube]
fn guess_expert(routes: &[u32], pair: usize) -> usize {
    let expert: u32;
    gpu_asm!(
        "ld.relaxed.gpu.global.u32 {}, [{}];",
        out(_) expert, mem_in(_) routes[2 * pair..].as_ptr(), options(explicit_mem),
    );
    expert as usize
}

#[cube]
pub fn multiply(
    part: &Part,
    place: &Place,
    x: &Input,
    router: &Router,
    ahead: &Sequence<Ahead>,
    results: &mut Results,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) {
    let (unit, block) = (UNIT_POS as usize, comptime![spec.block]);
    let summed = comptime![spec.is_summed()];
    let own_tile = (place.cube - part.first_cube) * part.share;
    let tiles = min(part.share, part.tiles - own_tile);
    let first_tile = (place.expert - part.first_expert) * part.tiles + own_tile;
    let items = tiles * comptime![spec.tile_items()];
    let x_row = place.row * comptime![spec.inputs()] / comptime![spec.choices()];
    let x_start = worked_out(x.start + x_row * x.stride);
    let overlapping = overlaps();
    let waited = comptime![matches!(spec.mode, Mode::Route(_) | Mode::Listed)];
    let weights_first = comptime![overlapping && !waited];
    // The first teams finish the outputs, and may be the only ones to have input to round.
    let mut item = comptime![block.teams() - 1] - unit / block.lanes;
    let (pair, mut expert) = (x_row + input_of(item, spec), 0usize.runtime());

    // Loads return in order, so the input's must not queue behind the weights', unless the input is
    // not ready. Declaring `raw` above these loads costs NVIDIA's Vulkan driver up to 7%.
    let (mut values, mut squares) = (Array::<Floats>::new(4usize), 0.0f32.runtime());
    load_gains(x, &mut values, spec);
    if comptime![!weights_first] {
        if comptime![!waited] {
            await_previous();
        }
        if summed {
            expert = router.routes[2 * pair] as usize;
        }
        if comptime![spec.prepares()] {
            squares = load_input(x, &mut results.folded, x_start, 0usize, &mut values, spec);
        }
    } else if summed {
        expert = guess_expert(&router.routes, pair);
    }
    let mut raw = Array::<u32>::new(comptime![spec.steps * part.matrix.layout.loaded_words()]);
    if item < items {
        load_item(&part.matrix, first_tile + expert * part.tiles, item, &mut raw, spec);
    }
    let output = own_tile / comptime![spec.sides()] * TILE + unit;
    let finishers = tiles / comptime![spec.sides()] * TILE;
    let finishes = (unit < finishers) & (output < part.outputs);
    let mut constants = no_constants(spec);
    if comptime![!summed] {
        if finishes {
            load_constants(part, first_tile, &*scratch, &mut constants, spec);
        }
    }
    let mut span = Quad::empty();
    #[unroll]
    for i in 0..results.convolved.len() {
        span = span_of(&results.convolved[i]);
    }
    copy_table(&part.matrix, scratch, spec);
    if weights_first {
        await_previous();
        if comptime![spec.prepares()] {
            squares = load_input(x, &mut results.folded, x_start, 0usize, &mut values, spec);
        }
    }
    let (mut chosen, mut share) = (0u32.runtime(), 0u32.runtime());
    let mut right = expert;
    if summed {
        if weights_first {
            right = router.routes[2 * pair] as usize;
        }
        if unit < comptime![spec.inputs()] {
            chosen = router.routes[2 * (x_row + unit)];
            share = router.routes[2 * (x_row + unit) + 1];
        }
    }
    // The memory would be idle from the input's arrival until the first items are multiplied.
    if comptime![weights_first && spec.hints && !summed && spec.rounds > 1] {
        if item + comptime![block.teams()] < items {
            request_item(&part.matrix, first_tile, item + comptime![block.teams()], spec);
        }
    }

    if comptime![spec.prepares()] {
        let by_nibbles = looks_up_in_registers(comptime![part.matrix.layout]);
        let folded = &mut results.folded;
        prepare_input(x, folded, x_start, &mut values, squares, scratch, by_nibbles, spec);
    }
    if summed {
        if weights_first {
            if (right != expert) & (item < items) {
                load_item(&part.matrix, first_tile + right * part.tiles, item, &mut raw, spec);
            }
        }
        if unit < comptime![spec.inputs()] {
            scratch.chosen[unit] = chosen;
            scratch.keys[unit] = share;
        }
    }
    sync_cube();

    if comptime![spec.asks_early()] {
        request(ahead);
    }
    let column = part.column + output;
    let (mut normed, mut factor, mut residual) =
        (1.0f32.runtime(), 1.0f32.runtime(), 0.0f32.runtime());
    if unit - unit % block.lanes < finishers {
        if finishes {
            let (loaded_factor, loaded_residual) = operands(&results.sink, place.row, column);
            factor = loaded_factor;
            residual = loaded_residual;
            if summed {
                load_constants(part, first_tile, &*scratch, &mut constants, spec);
            }
        }
        if comptime![spec.norm.is_some()] {
            normed = norm_factor(&*scratch, spec);
        }
    }
    while item < items {
        let own = item_dot(&part.matrix, item, x, x_start, &*scratch, &raw, spec);
        let at = item * TILE + unit % TILE;
        item += comptime![block.teams()];
        if item < items {
            if summed {
                expert = scratch.chosen[input_of(item, spec)] as usize;
            }
            load_item(&part.matrix, first_tile + expert * part.tiles, item, &mut raw, spec);
        }
        let sum = strided_sum(own, TILE, block.lanes);
        if unit % block.lanes < TILE {
            scratch.sums[at] = sum;
        }
    }
    // The weights' registers are free now, and the first teams have had the fewest items.
    let mut windows = Sequence::<Window>::new();
    #[unroll]
    for i in 0..results.convolved.len() {
        windows.push(load_window(&results.convolved[i], span, column, finishes));
    }
    if comptime![!spec.asks_early()] {
        request(ahead);
    }
    sync_cube();

    if finishes {
        let value = total(part, normed, &*scratch, &constants, spec);
        finish(&mut results.sink, place.row, column, value, factor, residual);
        #[unroll]
        for i in 0..results.convolved.len() {
            convolve(results.convolved.index_mut(i), &windows[i], column, value);
        }
    }
}
