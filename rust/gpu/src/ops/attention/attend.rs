//! Attention for a few rows, on plain lanes, split along the context.
//!
//! A cube of 256 or 512 units serves up to 4 query heads of one K/V head. A *squad* of lanes shares each
//! key, 8 columns to a lane, and loads its next 4 keys and values while it weighs these. It keeps a running
//! softmax of its own, so the loop has no barrier; squads, teams and splits are merged after.
//!
//! In sparse attention the loop counts the chosen keys, and looks up where each run of them lies.

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::cache::{Cache, Store, cache_row, load_eight, store_halves, widen};
use super::extras::{bias_floats, chosen_keys, key_position, lane_bias, load_bias};
use super::heads::{
    Heads, KEY, QUERY, Reach, Shape, VALUE, first_visible, head, last_visible, span_last,
    table_start,
};
use super::splits::{deliver, merge};
use crate::ops::common::math::{
    BlockShape, Curve, LOWEST, apply, dot, exchange, halves_of, strided_sum, team_sum,
};
use crate::ops::common::overlap::{await_previous, overlaps, prefetch_constants};
use crate::ops::common::rows::{NONE, Sink, Sources, Table, row_entry};
use crate::ops::common::{Floats, Quad};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Shape,
    pub block: BlockShape,
    /// Query heads in a cube.
    pub heads: usize,
    /// Quads of keys that a lane loads at a time.
    pub in_flight: usize,
}

impl Spec {
    fn squad(&self) -> usize {
        (self.shape.widest() / 8).next_power_of_two().min(self.block.lanes)
    }

    /// Quads of a key for each lane.
    fn quads(&self) -> usize {
        (self.shape.padded() / 8).div_ceil(self.squad())
    }

    /// Likewise of a key or a value, whichever has more.
    pub fn most_quads(&self) -> usize {
        (self.shape.widest() / 8).div_ceil(self.squad())
    }

    /// For the values, what this is for the keys.
    fn values(&self) -> Self {
        Self { shape: self.shape.values(), ..*self }
    }

    /// Whether [`attend`] can store a row's key and value itself.
    pub fn can_write(shape: Shape) -> bool {
        let alike = shape.size == shape.value_size || shape.latent.is_some();
        !shape.quantized && alike && shape.sparse.is_none()
    }

    /// Keys that a squad has in flight. They are neighbours, and so lie in one chosen block.
    fn together(&self) -> usize {
        let most = self.shape.sparse.map_or(usize::MAX, |it| 1 << it.size.trailing_zeros());
        (self.in_flight / self.most_quads().next_power_of_two()).clamp(1, most)
    }

    /// Keys that a cube takes at a time.
    pub fn stride(&self) -> usize {
        self.block.units / self.squad() * self.together()
    }

    pub fn cubes_per_kv_head(&self) -> usize {
        self.shape.group.div_ceil(self.heads)
    }

    pub fn shared_bytes(&self) -> usize {
        let padded = self.shape.widest();
        4 * self.heads * ((self.block.teams() + 1) * padded + 2 * self.block.teams())
            + 4 * padded
            + 128
    }
}

/// A softmax in progress, for each head of the cube.
#[derive(CubeType)]
struct Running {
    peaks: Array<f32>,
    totals: Array<f32>,
    /// [head, 2 * quads of a value].
    sums: Array<Floats>,
}

/// The weights [key, head] of `count` keys from `first` on, of which those in `low..end` are seen.
/// For a `bias`, the first of them is `back` positions before the query.
#[cube]
fn weigh(
    queries: &Array<Floats>,
    keys: &Array<Quad>,
    bias: &Array<f32>,
    constants: &[f32],
    back: usize,
    first: usize,
    low: usize,
    end: usize,
    running: &mut Running,
    #[comptime] count: usize,
    #[comptime] spec: Spec,
) -> Array<f32> {
    let (fours, heads) = comptime![(2 * spec.quads(), spec.heads)];
    let sums = comptime![2 * spec.values().quads()];
    let mut weights = Array::<f32>::new(comptime![count * heads]);
    #[unroll]
    for at in 0..comptime![count * heads] {
        let (key, h) = comptime![(at / heads, at % heads)];
        let mut score = 0.0f32;
        if comptime![spec.shape.bias.is_some()] {
            score = lane_bias(bias, constants, back - key, h, comptime![spec.squad()], spec.shape);
        }
        #[unroll]
        for i in 0..fours {
            let four = halves_of(
                widen(keys[comptime![(key * fours + i) / 2]], spec.shape),
                comptime![i % 2],
            );
            score = dot(queries[comptime![h * fours + i]], Floats::cast_from(four), score);
        }
        weights[at] = score;
    }
    #[unroll]
    for h in 0..heads {
        let mut peak = running.peaks[h];
        #[unroll]
        for key in 0..count {
            let at = comptime![key * heads + h];
            let score = team_sum(weights[at], comptime![spec.squad()]);
            let score =
                apply(score, comptime![spec.shape.softcap.map_or(Curve::Identity, Curve::Softcap)]);
            // Far below the first peak, so that a hidden key weighs exactly 0.
            weights[at] =
                select((first + key >= low) & (first + key < end), score, comptime![2.0 * LOWEST]);
            peak = max(peak, weights[at]);
        }
        let fade = (running.peaks[h] - peak).exp();
        running.peaks[h] = peak;
        running.totals[h] *= fade;
        #[unroll]
        for i in comptime![h * sums]..comptime![(h + 1) * sums] {
            running.sums[i] *= Floats::new(fade);
        }
        #[unroll]
        for key in 0..count {
            let at = comptime![key * heads + h];
            weights[at] = (weights[at] - peak).exp();
            running.totals[h] += weights[at];
        }
    }
    weights
}

#[cube]
fn absorb(
    weights: &Array<f32>,
    values: &Array<Quad>,
    running: &mut Running,
    #[comptime] count: usize,
    #[comptime] spec: Spec,
) {
    let fours = comptime![2 * spec.quads()];
    #[unroll]
    for i in 0..comptime![count * fours] {
        let four = Floats::cast_from(halves_of(
            widen(values[comptime![i / 2]], spec.shape),
            comptime![i % 2],
        ));
        #[unroll]
        for h in 0..spec.heads {
            let (at, weight) =
                (comptime![h * fours + i % fours], weights[comptime![i / fours * spec.heads + h]]);
            running.sums[at] = fma(Floats::new(weight), four, running.sums[at]);
        }
    }
}

/// The quad of a key that this lane holds in its register `i`. One past the end repeats the last.
#[cube]
fn own_quad(#[comptime] i: usize, #[comptime] spec: Spec) -> usize {
    let quad = comptime![i * spec.squad()] + UNIT_POS as usize % comptime![spec.squad()];
    min(quad, comptime![spec.shape.padded() / 8 - 1])
}

#[cube]
fn load_rows(
    cache: &Store,
    page: u32,
    kv_head: usize,
    first: usize,
    end: usize,
    rows: &mut Array<Quad>,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for i in 0..comptime![spec.together() * spec.quads()] {
        let row =
            cache_row(page, kv_head, min(first + comptime![i / spec.quads()], end - 1), spec.shape);
        rows[i] = load_eight(cache, row, own_quad(comptime![i % spec.quads()], spec), spec.shape);
    }
}

#[cube]
fn either(first: usize, second: usize, #[comptime] takes_first: bool) -> usize {
    if takes_first { first } else { second }
}

/// Has one team each prepare the cube's queries and, if `fresh`, the row's own key and value.
#[cube]
fn share_heads(
    heads: &Heads,
    kv_head: usize,
    first_head: usize,
    position: usize,
    fresh: bool,
    queries: &mut [f32],
    own: &mut [u32],
    #[comptime] spec: Spec,
) {
    let (shape, lanes, padded) = comptime![(spec.shape, spec.block.lanes, spec.shape.padded())];
    let (row, lane) = (CUBE_POS_Z as usize, UNIT_POS as usize % lanes);
    for job in range_stepped(
        UNIT_POS as usize / lanes,
        comptime![spec.heads + 2],
        comptime![spec.block.teams()],
    ) {
        if job < spec.heads {
            let number = kv_head * shape.group + min(first_head + job, comptime![shape.group - 1]);
            let values = head(heads, row, number, position, QUERY, shape, lanes);
            for i in 0..comptime![2 * shape.lane_pairs(lanes)] {
                let column = 2 * (i / 2 * lanes + lane) + i % 2;
                if column < padded {
                    queries[job * padded + column] = values[i];
                }
            }
        } else if fresh & (job == spec.heads) {
            store_halves(
                &head(heads, row, kv_head, position, KEY, shape, lanes),
                own,
                0usize,
                shape,
                lanes,
            );
        } else if comptime![shape.latent.is_none()] {
            if fresh {
                store_halves(
                    &head(heads, row, kv_head, position, VALUE, shape, lanes),
                    own,
                    1usize,
                    comptime![shape.values()],
                    lanes,
                );
            }
        }
    }
    sync_cube();
}

/// The grid is [cubes of all K/V heads, splits, rows]. With one split the result is final; else it
/// goes to `partial`, for `merge_splits`.
///
/// With `writes`, every row is a sequence of its own, and this kernel also stores its key and value.
/// See [`Spec::can_write`].
#[cube(launch_unchecked)]
pub fn attend(
    heads: &Heads,
    extras: &Sources,
    table: &Table,
    reach: &Reach,
    cache: &mut Cache,
    partial: &mut [f32],
    sink: &mut Sink,
    writes: u32,
    #[comptime] spec: Spec,
) {
    let (shape, block, padded) = comptime![(spec.shape, spec.block, spec.shape.padded())];
    let (quads, together, squad) = comptime![(spec.quads(), spec.together(), spec.squad())];
    let for_values = comptime![spec.values()];
    let (value_quads, value_padded) = comptime![(for_values.quads(), for_values.shape.padded())];
    let (unit, split, row) = (UNIT_POS as usize, CUBE_POS_Y as usize, CUBE_POS_Z as usize);
    let kv_head = CUBE_POS_X as usize / comptime![spec.cubes_per_kv_head()];
    let first_head = CUBE_POS_X as usize % comptime![spec.cubes_per_kv_head()] * spec.heads;
    prefetch_constants::<f32>(&heads.constants, comptime![shape.head_constant_bytes()]);
    let entry = row_entry(table, row);
    // Without `writes`, the kernel ahead may be storing keys. With it, all that is read is older.
    let overlapping = overlaps();
    if overlapping {
        if (writes == 0) | (entry.extract(1usize) == NONE) {
            await_previous();
        }
    }
    if entry.extract(1usize) == NONE {
        terminate!();
    }
    let (position, pages) = (entry.extract(1usize) as usize, table_start(entry, reach));
    let last = last_visible(position, span_last(table, row, position, shape), reach, shape);
    let (low, limit) = (first_visible(position, reach), last + 1 - writes as usize);
    let sparse = comptime![shape.sparse.is_some()];
    let end = if sparse { chosen_keys(limit, comptime![shape.sparse.unwrap()]) } else { limit };
    let leap = CUBE_COUNT_Y as usize * comptime![spec.stride()];
    let in_team = unit % block.lanes / squad * together;
    let start = low / together * together + split * comptime![spec.stride()];
    let mut first = start + unit / squad * together;
    let (mut keys, mut values) = (
        Array::<Quad>::new(comptime![together * quads]),
        Array::<Quad>::new(comptime![together * value_quads]),
    );
    if start < end {
        let at = key_position(extras, row, min(first, end - 1), position, shape);
        let page = table.words[pages + at / PAGE];
        let from = either(at, first, sparse);
        load_rows(&cache.keys, page, kv_head, from, limit, &mut keys, spec);
        load_rows(&cache.values, page, kv_head, from, limit, &mut values, for_values);
    }
    let own_page = table.words[pages + position / PAGE];
    await_previous();

    let fresh = comptime![Spec::can_write(shape)].runtime() & (writes != 0) & (split == 0);
    let mut shared_queries =
        Shared::<[f32]>::new_aligned_slice(comptime![spec.heads * padded], 16usize);
    let mut own = Shared::<[u32]>::new_aligned_slice(padded, 16usize);
    share_heads(heads, kv_head, first_head, position, fresh, &mut shared_queries, &mut own, spec);
    let mut queries = Array::<Floats>::new(comptime![2 * spec.heads * quads]);
    let mut running = Running {
        peaks: Array::<f32>::new(spec.heads),
        totals: Array::<f32>::new(spec.heads),
        sums: Array::<Floats>::new(comptime![2 * spec.heads * value_quads]),
    };
    #[unroll]
    for i in 0..comptime![2 * spec.heads * quads] {
        let (h, register) = comptime![(i / 2 / quads, i / 2 % quads)];
        let real = comptime![register * squad] + unit % squad < comptime![padded / 8];
        let mut four = Floats::empty();
        #[unroll]
        for j in 0..4usize {
            let query = shared_queries
                [8 * own_quad(register, spec) + comptime![h * padded + i % 2 * 4 + j]];
            four.insert(j, select(real, query, 0.0f32));
        }
        queries[i] = four;
    }
    #[unroll]
    for i in 0..comptime![2 * spec.heads * value_quads] {
        let h = comptime![i / 2 / value_quads];
        running.sums[i] = Floats::new(0.0f32);
        running.peaks[h] = LOWEST;
        running.totals[h] = 0.0f32;
    }

    let mut bias = Array::<f32>::new(comptime![spec.heads * bias_floats(shape, squad)]);
    #[unroll]
    for h in 0..comptime![if shape.bias.is_some() { spec.heads } else { 0 }] {
        let number = kv_head * shape.group + min(first_head + h, comptime![shape.group - 1]);
        load_bias(extras, row, number, &mut bias, h, squad, shape);
    }
    let constants = &heads.constants;

    // The bound is the same for the whole cube, so compilers know that shuffles are convergent.
    for _ in range_stepped(start, end, leap) {
        let at = key_position(extras, row, min(first + leap, end - 1), position, shape);
        let page = table.words[pages + at / PAGE];
        let back = position - key_position(extras, row, first, position, shape);
        let weights = weigh(
            &queries,
            &keys,
            &bias,
            constants,
            back,
            first,
            low,
            end,
            &mut running,
            together,
            spec,
        );
        first += leap;
        let from = either(at, first, sparse);
        load_rows(&cache.keys, page, kv_head, from, limit, &mut keys, spec);
        absorb(&weights, &values, &mut running, together, for_values);
        load_rows(&cache.values, page, kv_head, from, limit, &mut values, for_values);
    }
    // The last team has the fewest keys, so it takes the row's own.
    if fresh & (unit / block.lanes == comptime![block.teams() - 1]) {
        #[unroll]
        for i in 0..comptime![if shape.latent.is_some() { quads } else { quads.min(value_quads) }] {
            let (mut key, mut value) = (Quad::empty(), Quad::empty());
            #[unroll]
            for j in 0..4usize {
                key.insert(j, own[4 * own_quad(i, spec) + j]);
                if comptime![shape.latent.is_some()] {
                    value.insert(j, own[4 * own_quad(i, for_values) + j]);
                } else {
                    value.insert(j, own[4 * own_quad(i, spec) + comptime![padded / 2 + j]]);
                }
            }
            keys[i] = key;
            if comptime![i < value_quads] {
                values[i] = value;
            }
            if (first_head == 0) & (in_team == 0) {
                let at = cache_row(own_page, kv_head, position, shape) * comptime![padded / 8]
                    + own_quad(i, spec);
                cache.keys.quads[at] = key;
                if comptime![shape.latent.is_none()] {
                    cache.values.quads[at] = value;
                }
            }
        }
        let weights = weigh(
            &queries,
            &keys,
            &bias,
            constants,
            0usize,
            in_team,
            0usize,
            1usize,
            &mut running,
            1usize,
            spec,
        );
        absorb(&weights, &values, &mut running, 1usize, for_values);
    }

    let teams = comptime![block.teams()];
    let mut states = Shared::<[f32]>::new_slice(comptime![2 * spec.heads * teams]);
    let mut sums =
        Shared::<[f32]>::new_aligned_slice(comptime![spec.heads * teams * value_padded], 16usize);
    #[unroll]
    for h in 0..spec.heads {
        let mut peak = running.peaks[h];
        #[unroll]
        for step in comptime![squad.ilog2()]..comptime![block.lanes.ilog2()] {
            peak = max(peak, exchange::<f32>(peak, step));
        }
        let (fade, slot) =
            ((running.peaks[h] - peak).exp(), comptime![h * teams] + unit / block.lanes);
        let total = strided_sum(running.totals[h] * fade, squad, block.lanes);
        let mut merged = Array::<f32>::new(comptime![8 * value_quads]);
        #[unroll]
        for i in 0..comptime![8 * value_quads] {
            let sum =
                running.sums[comptime![2 * h * value_quads + i / 4]].extract(comptime![i % 4]);
            merged[i] = strided_sum(sum * fade, squad, block.lanes);
        }
        if in_team == 0 {
            states[2 * slot] = peak;
            states[2 * slot + 1] = total;
            #[unroll]
            for i in 0..comptime![8 * value_quads] {
                sums[slot * value_padded
                    + 8 * own_quad(comptime![i / 8], for_values)
                    + comptime![i % 8]] = merged[i];
            }
        }
    }
    sync_cube();
    for at in range_stepped(unit, comptime![spec.heads * shape.value_size], block.units) {
        let (h, column) = (at / shape.value_size, at % shape.value_size);
        if first_head + h < shape.group {
            let number = kv_head * shape.group + first_head + h;
            let merged = merge(&states, &sums, h * teams, column, teams, value_padded);
            deliver(
                merged,
                row,
                row,
                CUBE_COUNT_Y as usize,
                number,
                column,
                &heads.constants,
                partial,
                sink,
                shape,
            );
        }
    }
}
