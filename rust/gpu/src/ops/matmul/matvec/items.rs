//! A `matvec`'s weights, by *items*: 8 rows by the chunks that a team has in flight. An item is
//! loaded, multiplied by the input, and at the end summed with the others of its rows.

use cubecl::prelude::*;

use super::input::gained;
use super::spec::{Form, STAGED_FOURS};
use super::stream::{base, request_line, stream_quad, stream_word};
use super::{Scratch, Spec};
use crate::ops::common::Floats;
use crate::ops::common::math::{dot, unrolls};
use crate::ops::common::rows::Input;
use crate::ops::matmul::rounded::{self, Weights};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// Which of the inputs an item multiplies.
#[cube]
pub fn input_of(item: usize, #[comptime] spec: Spec) -> usize {
    item / comptime![spec.segments()] % comptime![spec.inputs()]
}

/// The lane's chunk in an item's first step, which may lie past the row's end.
#[cube]
fn first_chunk(item: usize, #[comptime] spec: Spec) -> usize {
    item % comptime![spec.segments()] * comptime![spec.item_chunks()]
        + UNIT_POS as usize % spec.block.lanes / TILE
}

/// `first_tile` is the cube's first, in the matrix of the item's expert.
#[cube]
pub fn load_item(
    matrix: &Matrix,
    first_tile: usize,
    item: usize,
    raw: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    let (layout, chunks) = comptime![(matrix.layout, spec.chunks)];
    let start =
        reader::tile_start(first_tile + item / comptime![spec.tile_items()], chunks, layout);
    let (row, first) = (UNIT_POS as usize % TILE, first_chunk(item, spec));
    #[unroll]
    for step in 0..spec.steps {
        let (slot, overruns) = comptime![(step * layout.loaded_words(), spec.may_overrun(step))];
        // A step's places are those of the first plus constants, unless it must keep within the row.
        let moved = comptime![if overruns { 0 } else { step * spec.across() }];
        let chunk = if overruns {
            min(first + comptime![step * spec.across()], comptime![chunks - 1])
        } else {
            first
        };
        let at = reader::quad_place(start, chunk * TILE + row, chunks, 0usize);
        #[unroll]
        for plane in 0..comptime![layout.bits() / 128] {
            let offset = comptime![(plane * chunks + moved) * TILE];
            let quad = stream_quad(&matrix.quads, at, offset, spec.hints);
            #[unroll]
            for i in 0..4usize {
                raw[comptime![slot + 4 * plane + i]] = quad.extract(i);
            }
        }
        #[unroll]
        for word in comptime![layout.bits() / 128 * 4]..comptime![layout.loaded_words()] {
            let distance = comptime![layout.word_distance(word, moved, spec.item_chunks())];
            let before =
                comptime![moved.checked_sub(spec.across()).and_then(|moved| layout.word_distance(
                    word,
                    moved,
                    spec.item_chunks()
                ))];
            if comptime![before.is_some() && before == distance] {
                // Both steps are in one block.
                raw[comptime![slot + word]] = raw[comptime![slot + word - layout.loaded_words()]];
            } else {
                let own = chunk + comptime![if distance.is_some() { 0 } else { moved }];
                let at = reader::word_place(start, own, row, chunks, word, layout);
                let offset = comptime![distance.unwrap_or(0)];
                raw[comptime![slot + word]] = stream_word(&matrix.words, at, offset, spec.hints);
            }
        }
    }
}

/// Asks the L2 cache for an item's wide planes, which are nearly all of it.
#[cube]
pub fn request_item(matrix: &Matrix, first_tile: usize, item: usize, #[comptime] spec: Spec) {
    let tile = first_tile + item / comptime![spec.tile_items()];
    let start = reader::tile_start(tile, spec.chunks, comptime![matrix.layout]) / 4;
    let own = 4 * (UNIT_POS as usize % spec.block.lanes);
    let quad = item % comptime![spec.segments()] * comptime![spec.item_chunks() * TILE] + own;
    if (own < comptime![spec.item_chunks() * TILE]) & (quad < comptime![spec.chunks * TILE]) {
        #[unroll]
        for plane in 0..comptime![matrix.layout.bits() / 128] {
            request_line(&matrix.quads, start + comptime![plane * spec.chunks * TILE] + quad);
        }
    }
}

/// Copies a matrix's codebook to shared memory. In the L1 cache, a look would wait its turn behind the
/// loads of weights.
#[cube]
pub fn copy_table(matrix: &Matrix, scratch: &mut Scratch, #[comptime] spec: Spec) {
    let words = comptime![spec.copied_words(matrix.layout)];
    if comptime![words > 0] {
        let unrolled = unrolls();
        #[unroll(comptime![unrolled])]
        for round in 0..comptime![words.div_ceil(spec.block.units)] {
            let at = round * spec.block.units + UNIT_POS as usize;
            if at < words {
                scratch.table[at] = matrix.words[at];
            }
        }
    }
}

#[cube]
fn unpack(
    matrix: &Matrix,
    record: &Array<u32>,
    scratch: &Scratch,
    #[comptime] spec: Spec,
) -> Weights {
    if comptime![spec.copied_words(matrix.layout) > 0] {
        rounded::unpack_by(&scratch.table, record, comptime![matrix.layout])
    } else {
        rounded::unpack(matrix, record)
    }
}

/// Four number `four` of the input's chunk `chunk`, times its gain.
#[cube]
fn input_floats(
    x: &Input,
    x_start: usize,
    chunk: usize,
    scratch: &Scratch,
    #[comptime] four: usize,
    #[comptime] spec: Spec,
) -> Floats {
    if comptime![spec.form == Form::Staged] {
        scratch.floats[chunk * STAGED_FOURS + four]
    } else {
        gained(x, 8 * chunk + four, x.values[x_start + 8 * chunk + four], spec)
    }
}

#[cube]
pub fn item_dot(
    matrix: &Matrix,
    item: usize,
    x: &Input,
    x_start: usize,
    scratch: &Scratch,
    raw: &Array<u32>,
    #[comptime] spec: Spec,
) -> f32 {
    let layout = comptime![matrix.layout];
    let in_registers = reader::looks_up_in_registers(layout);
    let (before, first) = (input_of(item, spec) * spec.chunks, first_chunk(item, spec));
    let mut sum = 0.0f32;
    #[unroll]
    for step in 0..spec.steps {
        let wanted = first + comptime![step * spec.across()];
        let (mut chunk, mut at) = (wanted, base(before + first) + comptime![step * spec.across()]);
        if comptime![spec.may_overrun(step)] {
            chunk = min(wanted, comptime![spec.chunks - 1]);
            at = before + chunk;
        }
        let record = reader::record(raw, UNIT_POS as usize % TILE, chunk, step, layout);
        let mut own = 0.0f32;
        if comptime![layout.float().is_some()] {
            #[unroll]
            for four in 0..8usize {
                let input = input_floats(x, x_start, at, scratch, four, spec);
                own = dot(reader::floats(matrix, &record, four), input, own);
            }
        } else if comptime![spec.form != Form::Rounded] {
            let mut inputs = Array::<Floats>::new(8usize);
            #[unroll]
            for four in 0..8usize {
                inputs[four] = input_floats(x, x_start, at, scratch, four, spec);
            }
            own = rounded::product_in_floats(
                &unpack(matrix, &record, scratch, spec),
                &inputs,
                layout,
            );
        } else {
            let (first, second) = (scratch.codes[2 * at], scratch.codes[2 * at + 1]);
            let measures = scratch.floats[at];
            if in_registers {
                let product = rounded::product_by_signs(&record, first, second, layout);
                own = product * measures.extract(0usize);
            } else {
                let weights = unpack(matrix, &record, scratch, spec);
                own = rounded::lone_product(&record, &weights, first, second, measures, layout);
            }
        }
        sum += select(wanted == chunk, own, 0.0f32);
    }
    sum
}
