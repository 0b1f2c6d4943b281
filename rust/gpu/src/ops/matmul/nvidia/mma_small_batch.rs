//! A product for up to 16 tokens, at the speed of memory.
//!
//! A *team* of 1 to 16 planes shares 16 or 32 rows and takes turns along them, 128 columns at a time,
//! with the next turns' weights on their way. Each plane reads its part of the input from the cache, so
//! nothing waits on a barrier until a team's sums meet at the end. A core mostly has one cube, of as many
//! teams as its share of the rows takes: see `spread`.

use cubecl::prelude::*;

use super::epilogue::{lane_rows, load_operands, own_token, store_token};
use super::normed::{self, Reader, USUAL_RUNG, Writer};
use super::{begin, end_lead, load_rows, multiply, ring, unpack_rows, unpack_words};
use crate::ops::common::math::Join;
use crate::ops::common::ptx::{plane_number, shared_address, zeroed};
use crate::ops::common::rows::{NONE, Sink};
use crate::ops::common::{Floats, Quad};
use crate::ops::matmul::batch::{Batch, Part, cube_within, destination, own_steps};
use crate::ops::matmul::tiled::Lead;
use crate::weights::reader::Matrix;

/// What one instruction multiplies.
pub const TOKENS: usize = 8;
pub const ROWS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    /// 8 or 16. Twice that takes longer here than in the kernels for many.
    pub tokens: usize,
    pub teams: usize,
    /// Of a team.
    pub planes: usize,
    /// A team's runs of [`ROWS`] rows, which share each load of the input: 1 or 2.
    pub pairs: usize,
    /// Bytes of shared memory for each plane's weights: the most that it may have, and at the launch what it takes.
    pub ring: usize,
    pub gate: Option<Join>,
}

impl Spec {
    pub fn units(&self) -> usize {
        32 * self.teams * self.planes
    }

    pub fn rows(&self) -> usize {
        self.teams * self.pairs * ROWS
    }

    fn eights(&self) -> usize {
        self.tokens / TOKENS
    }

    /// Fours of floats in a plane's shared memory. Its sums take the place of its ring.
    fn plane_fours(&self) -> usize {
        (self.ring / 16).max(32 * self.pairs * self.eights())
    }
}

/// A step's columns for each 8 tokens, whose first quads are `starts`.
#[cube]
fn load_inputs(
    batch: &Batch,
    starts: &Array<usize>,
    step: usize,
    inputs: &mut Array<Quad>,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for eight in 0..comptime![spec.eights()] {
        let columns = &batch.halves[starts[eight] + 128 * step..];
        #[unroll]
        for quarter in 0..4usize {
            inputs[comptime![4 * eight + quarter]] = columns[comptime![32 * quarter]];
        }
    }
}

/// The scales of the lane's two tokens, at a step of the 8 from `place` on.
#[cube]
fn load_scales(batch: &Batch, place: usize, steps: usize, step: usize) -> Vector<f32, Const<2>> {
    let two: Vector<f32, Const<2>>;
    gpu_asm!(
        "ld.global.nc.v2.f32 {}, [{}];",
        out(_) two, mem_in(_) batch.scales[place * steps + 8 * step + UNIT_POS as usize % 4 * 2..].as_ptr(),
        options(explicit_mem),
    );
    two
}

/// All of `Layout::passes` for a step of F32 weights, which leave no registers for the next step's.
/// The input's low halves start at quad `lows`.
#[cube]
fn multiply_floats(
    matrix: &Matrix,
    batch: &Batch,
    raw: &Array<u32>,
    highs: &Array<Quad>,
    lows: usize,
    sums: &mut Array<f32>,
    #[comptime] eight: usize,
) {
    let high = unpack_words(matrix, 0usize, false, raw, 0usize, 16usize);
    let low = unpack_words(matrix, 0usize, true, raw, 0usize, 16usize);
    #[unroll]
    for quarter in 0..4usize {
        let (input, at) = (highs[comptime![4 * eight + quarter]], comptime![4 * eight]);
        multiply(&high, input, sums, quarter, at);
        multiply(&low, input, sums, quarter, at);
        multiply(&high, batch.halves[lows + comptime![32 * quarter]], sums, quarter, at);
    }
}

/// Run number `run` of `words` words.
#[cube]
fn run_of(all: &Array<u32>, #[comptime] run: usize, #[comptime] words: usize) -> Array<u32> {
    let mut own = Array::<u32>::new(words);
    #[unroll]
    for i in 0..words {
        own[i] = all[comptime![run * words + i]];
    }
    own
}

/// Adds up what a team's planes left for rows `16 * pair..`, from four number `at` on, and stores the results.
/// `scales` are those of the lane's tokens.
#[cube]
fn finish_pair(
    part: &Part,
    expert: usize,
    pair: usize,
    memory: &Shared<[Floats]>,
    at: usize,
    scales: &Array<f32>,
    sink: &mut Sink,
    to: &mut Sequence<Writer>,
    #[comptime] spec: Spec,
) {
    let (batch, tokens) = (&part.batch, comptime![spec.tokens / 4]);
    let rows = lane_rows(&part.matrix, batch, expert, pair, spec.gate);
    let mut targets = Array::<u32>::new(tokens);
    #[unroll]
    for own in 0..tokens {
        targets[own] = destination(batch, CUBE_POS_Y as usize * spec.tokens + own_token(own));
    }
    let operands = load_operands(batch, &*sink, &rows, &targets, tokens);
    let mut gains = Sequence::<Array<f32>>::new();
    #[unroll]
    for i in 0..to.len() {
        gains.push(normed::load_gains(&to[i], pair));
    }
    let mut totals = Array::<f32>::new(comptime![4 * spec.eights()]);
    #[unroll]
    for eight in 0..comptime![spec.eights()] {
        let mut four = memory[at + comptime![32 * eight]];
        #[unroll]
        for other in 1..spec.planes {
            four += memory[at + comptime![32 * eight + other * spec.plane_fours()]];
        }
        #[unroll]
        for j in 0..4usize {
            totals[comptime![4 * eight + j]] = four.extract(j);
        }
    }
    #[unroll]
    for own in 0..tokens {
        let values = store_token(
            batch,
            &rows,
            &operands,
            &totals,
            targets[own],
            scales[own],
            sink,
            own,
            own,
        );
        #[unroll]
        for i in 0..to.len() {
            normed::write(to.index_mut(i), pair, own_token(own), &values, &gains[i]);
        }
    }
}

/// One cube's work. `memory` has a run of fours for each plane.
#[cube]
fn multiply_part(
    part: &Part,
    cube: usize,
    memory: &mut Shared<[Floats]>,
    from: &Sequence<Reader>,
    sink: &mut Sink,
    to: &mut Sequence<Writer>,
    #[comptime] spec: Spec,
) {
    let (matrix, batch) = (&part.matrix, &part.batch);
    let (ring, eights, fours) = comptime![(part.ring, spec.eights(), spec.plane_fours())];
    let (expert, lane, plane) =
        (begin(batch, CUBE_POS_Y as usize), UNIT_POS as usize % 32, plane_number());
    let (team, first) = (plane / spec.planes, plane % spec.planes);
    let first_pair = (cube * spec.teams + team) * spec.pairs;
    let (_, steps) = own_steps(batch, 4usize, 1usize);
    let slots = shared_address::<Floats>(memory) + (16 * fours * plane) as u32;
    let feed = ring::feed(batch, expert, first_pair, slots, ring);
    // Without a ring there is one pair, and its next step waits in registers.
    let words = comptime![2 * matrix.layout.loaded_words()];
    let mut raw = Array::<u32>::new(comptime![spec.pairs * words]);
    if comptime![ring.slots == 0] {
        load_rows(matrix, batch, expert, first_pair, first, &mut raw);
    }
    #[unroll]
    for turn in 0..ring.slots {
        let step = first + comptime![turn * spec.planes];
        if step < steps {
            ring::fill(matrix, batch, &feed, step, ring::slot_of(turn.runtime(), ring), ring);
        }
        ring::commit();
    }
    if first == 0 {
        ring::request_strips(matrix, batch, expert, first_pair, ring);
    }
    end_lead(batch, Lead::Weights);

    let place = CUBE_POS_Y as usize * spec.tokens;
    let mut starts = Array::<usize>::new(eights);
    #[unroll]
    for eight in 0..eights {
        // The lanes of an absent token read the first one's columns, which costs no traffic.
        let own = place + comptime![TOKENS * eight];
        let absent = destination(batch, own + lane / 4) == NONE;
        starts[eight] =
            select(absent, place, own) * batch.row_quads + select(absent, lane % 4, lane);
    }
    let (readers, rung_quads) = (from.len(), TOKENS * batch.row_quads);
    if comptime![readers > 0] {
        starts[0usize] += USUAL_RUNG * rung_quads;
    }
    let mut inputs = Array::<Quad>::new(comptime![4 * eights]);
    load_inputs(batch, &starts, first, &mut inputs, spec);
    let mut token_scales = Array::<f32>::new(comptime![2 * eights]);
    #[unroll]
    for own in 0..comptime![2 * eights] {
        token_scales[own] = 1.0f32;
    }
    if comptime![readers > 0] {
        let squares = normed::row_squares(&from[0usize], comptime![spec.units()]);
        let (rung, scale) = normed::rung_and_scale(&from[0usize], squares);
        #[unroll]
        for own in 0..2usize {
            token_scales[own] = plane_shuffle(scale, own_token(own) as u32);
        }
        let own_rung = plane_shuffle(rung as u32, lane as u32 / 4) as usize;
        if (own_rung != USUAL_RUNG) & (lane / 4 < batch.count) {
            starts[0usize] += (own_rung - USUAL_RUNG) * rung_quads;
            load_inputs(batch, &starts, first, &mut inputs, spec);
        }
    }
    let mut sums = zeroed(comptime![4 * spec.pairs * eights]);

    let leap = comptime![ring.slots.max(1) * spec.planes];
    let mut turn = 0usize;
    for step in range_stepped(first, steps, spec.planes) {
        let mut scales = Array::<Vector<f32, Const<2>>>::new(eights);
        #[unroll]
        for eight in 0..eights {
            scales[eight] = if comptime![readers > 0] {
                Vector::new(1.0f32)
            } else {
                load_scales(batch, place + comptime![TOKENS * eight], steps, step)
            };
        }
        if comptime![ring.slots > 0] {
            let slot = ring::slot_of(turn, ring);
            ring::take(&feed, step, slot, &mut raw, ring);
            if step + leap < steps {
                ring::fill(matrix, batch, &feed, step + leap, slot, ring);
            }
            ring::commit();
            turn += 1;
        }
        #[unroll]
        for pair in 0..spec.pairs {
            let (now, mut own) = (run_of(&raw, pair, words), zeroed(comptime![4 * eights]));
            if comptime![matrix.layout.passes() > 1] {
                #[unroll]
                for eight in 0..eights {
                    let lows = starts[eight] + 128 * (steps + step);
                    multiply_floats(matrix, batch, &now, &inputs, lows, &mut own, eight);
                }
            }
            if comptime![ring.slots == 0] {
                if step + leap < steps {
                    load_rows(matrix, batch, expert, first_pair, step + leap, &mut raw);
                }
            }
            if comptime![matrix.layout.passes() == 1] {
                let weights = unpack_rows(matrix, batch, step, &now);
                #[unroll]
                for i in 0..comptime![4 * eights] {
                    let (quarter, eight) = comptime![(i / eights, i % eights)];
                    let input = inputs[comptime![4 * eight + quarter]];
                    multiply(&weights, input, &mut own, quarter, comptime![4 * eight]);
                }
            }
            #[unroll]
            for i in 0..comptime![4 * eights] {
                let (scale, at) = (scales[comptime![i / 4]], comptime![4 * pair * eights + i]);
                sums[at] = fma(own[i], scale.extract(comptime![i % 2]), sums[at]);
            }
        }
        if step + spec.planes < steps {
            load_inputs(batch, &starts, step + spec.planes, &mut inputs, spec);
        }
    }

    #[unroll]
    for i in 0..comptime![spec.pairs * eights] {
        let mut four = Floats::empty();
        #[unroll]
        for j in 0..4usize {
            four.insert(j, sums[comptime![4 * i + j]]);
        }
        memory[plane * fours + comptime![32 * i] + lane] = four;
    }
    sync_cube();
    #[unroll]
    for round in 0..comptime![spec.pairs.div_ceil(spec.planes)] {
        let pair = first + comptime![round * spec.planes];
        if pair < spec.pairs {
            let at = team * comptime![spec.planes * fours] + comptime![32 * eights] * pair + lane;
            finish_pair(
                part,
                expert,
                first_pair + pair,
                &*memory,
                at,
                &token_scales,
                sink,
                to,
                spec,
            );
        }
    }
    end_lead(batch, Lead::Whole);
}

/// The grid is [tiles of rows, tiles of tokens], so that the cubes that run together read neighbouring weights.
/// A team has at most as many planes as a row has steps. `from` and `to` have an entry where the input or the result is `normed`'s.
#[cube(launch_unchecked)]
pub fn mma_small_batch(
    parts: Sequence<Part>,
    from: Sequence<Reader>,
    sink: &mut Sink,
    to: &mut Sequence<Writer>,
    #[comptime] spec: Spec,
) {
    let mut memory =
        Shared::<[Floats]>::new_slice(comptime![spec.units() / 32 * spec.plane_fours()]);
    #[unroll]
    for i in 0..parts.len() {
        let (cube, own) = cube_within(&parts[i], CUBE_POS_X as usize, parts.len());
        if own {
            multiply_part(&parts[i], cube, &mut memory, &from, sink, to, spec);
        }
    }
}
