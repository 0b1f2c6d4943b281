//! Attention for many rows, on a device without matrix units.
//!
//! A cube of 256 units brings tiles of 8 to 32 keys and values into shared memory, where up to 128 queries
//! of one K/V head share them. A team of 2 to 16 lanes holds one or two queries and their sums in its
//! registers, every so many eights of columns in each lane. So a score is a few shuffles, and the softmax
//! needs no shared memory. Queries are listed as for `flash`.

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::cache::{Cache, Store, cache_row, load_eight, widen};
use super::extras::{bias_floats, lane_bias, load_bias};
use super::heads::{Reach, Shape, first_visible, last_visible, span_last, table_start};
use super::splits::{split_slot, with_sink};
use crate::ops::common::math::{BlockShape, Curve, LOWEST, apply, dot, halves_of, team_sum};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{Sink, Sources, Table, put, row_entry, span_entry};
use crate::ops::common::{Floats, Quad};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Shape,
    pub block: BlockShape,
    /// Keys in a tile.
    pub keys: usize,
}

impl Spec {
    /// Lanes that share a query: few, since each doubling adds a shuffle to every score.
    fn team(&self) -> usize {
        let eights = self.shape.widest() / 8;
        eights.next_power_of_two().min(if eights > 32 { 16 } else { 8 }).min(self.block.lanes)
    }

    /// Eights of columns for each lane, of a head of this shape.
    fn eights(&self, shape: Shape) -> usize {
        (shape.padded() / 8).div_ceil(self.team())
    }

    /// Queries for each team, as registers allow.
    fn together(&self) -> usize {
        if self.shape.widest() <= 16 * self.team() { 2 } else { 1 }
    }

    pub fn queries(&self) -> usize {
        self.block.units / self.team() * self.together()
    }

    pub fn shared_bytes(&self) -> usize {
        2 * self.keys * (self.shape.padded() + self.shape.values().padded())
    }
}

/// Copies the tile from key `first` on. Rows past `end` repeat the last.
#[cube]
fn stage(
    store: &Store,
    page: u32,
    kv_head: usize,
    first: usize,
    end: usize,
    tile: &mut [Quad],
    #[comptime] shape: Shape,
    #[comptime] spec: Spec,
) {
    let across = comptime![shape.padded() / 8];
    for at in range_stepped(UNIT_POS as usize, comptime![spec.keys * across], spec.block.units) {
        let row = cache_row(page, kv_head, min(first + at / across, end - 1), shape);
        tile[at] = widen(load_eight(store, row, at % across, shape), shape);
    }
}

/// This lane's columns of a row of halves, in fours. Those past the row's end are zeros.
#[cube]
fn own_columns(
    rows: &[Quad],
    row: usize,
    #[comptime] shape: Shape,
    #[comptime] spec: Spec,
) -> Array<Floats> {
    let (across, team) = comptime![(shape.padded() / 8, spec.team())];
    let mut columns = Array::<Floats>::new(comptime![2 * spec.eights(shape)]);
    #[unroll]
    for i in 0..comptime![spec.eights(shape)] {
        let eight = comptime![i * team] + UNIT_POS as usize % team;
        let mut quad = Quad::new(0u32);
        if comptime![(i + 1) * team <= across].runtime() | (eight < across) {
            quad = rows[row * across + eight];
        }
        columns[comptime![2 * i]] = Floats::cast_from(halves_of(quad, 0usize));
        columns[comptime![2 * i + 1]] = Floats::cast_from(halves_of(quad, 1usize));
    }
    columns
}

/// A query, the first and the last position that it sees, and its running softmax.
#[derive(CubeType)]
struct Query {
    columns: Array<Floats>,
    low: usize,
    high: usize,
    /// For a bias by distance: its own position, and this lane's part of the operands.
    position: usize,
    bias: Array<f32>,
    sums: Array<Floats>,
    /// The highest score so far, and the total of the weights against it.
    state: Array<f32>,
}

/// Adds the key at `position` to a query's softmax.
#[cube]
fn add_key(
    query: &mut Query,
    position: usize,
    key: &Array<Floats>,
    value: &Array<Floats>,
    constants: &[f32],
    #[comptime] spec: Spec,
) {
    let (shape, mut score) = (comptime![spec.shape], 0.0f32.runtime());
    let fours = comptime![2 * spec.eights(shape.values())];
    #[unroll]
    for i in 0..comptime![2 * spec.eights(shape)] {
        score = dot(query.columns[i], key[i], score);
    }
    if comptime![shape.bias.is_some()] {
        let back = query.position - position;
        score += lane_bias(&query.bias, constants, back, 0usize, comptime![spec.team()], shape);
    }
    let curve = comptime![shape.softcap.map_or(Curve::Identity, Curve::Softcap)];
    let score = apply(team_sum(score, comptime![spec.team()]), curve);
    // The difference wraps around for keys before the window.
    let seen = position - query.low <= query.high - query.low;
    let score = select(seen, score, comptime![2.0 * LOWEST]);
    if score > query.state[0usize] {
        let fade = (query.state[0usize] - score).exp();
        query.state[0usize] = score;
        query.state[1usize] *= fade;
        #[unroll]
        for i in 0..fours {
            query.sums[i] *= Floats::new(fade);
        }
    }
    let weight = (score - query.state[0usize]).exp();
    query.state[1usize] += weight;
    #[unroll]
    for i in 0..fours {
        query.sums[i] = fma(Floats::new(weight), value[i], query.sums[i]);
    }
}

/// The grid is [splits x K/V heads, tiles of queries, spans], and the operands are those of `flash`.
#[cube(launch_unchecked)]
pub fn flash_lanes(
    queries: &[Quad],
    extras: &Sources,
    constants: &[f32],
    table: &Table,
    reach: &Reach,
    cache: &Cache,
    partial: &mut [f32],
    sink: &mut Sink,
    capacity: usize,
    splits: usize,
    #[comptime] spec: Spec,
) {
    await_previous();
    let (shape, of_values, team) = comptime![(spec.shape, spec.shape.values(), spec.team())];
    let (span, fours) =
        (span_entry(table, CUBE_POS_Z as usize), comptime![2 * spec.eights(of_values)]);
    let (first_row, count) =
        (span.extract(0usize) as usize, span.extract(1usize) as usize * shape.group);
    let first_query = CUBE_POS_Y as usize * comptime![spec.queries()];
    if first_query >= count {
        terminate!();
    }
    let (kv_head, split) =
        (CUBE_POS_X as usize % shape.kv_heads, CUBE_POS_X as usize / shape.kv_heads);
    let entry = row_entry(table, first_row);
    let (origin, pages) = (entry.extract(1usize) as usize, table_start(entry, reach));
    let first_tile = first_visible(origin + first_query / shape.group, reach) / spec.keys;
    let last = span_last(table, first_row, origin, shape);
    let latest = origin + (min(first_query + comptime![spec.queries()], count) - 1) / shape.group;
    let end = last_visible(latest, last, reach, shape) + 1;

    let team_query = first_query + UNIT_POS as usize / team * comptime![spec.together()];
    let mut own = Sequence::<Query>::new();
    #[unroll]
    for i in 0..comptime![spec.together()] {
        let number = min(team_query + i, count - 1);
        let (position, row) = (
            origin + number / shape.group,
            (kv_head * capacity + first_row) * shape.group + number,
        );
        let mut query = Query {
            columns: own_columns(queries, row, shape, spec),
            low: first_visible(position, reach),
            high: last_visible(position, last, reach, shape),
            position,
            bias: Array::<f32>::new(comptime![bias_floats(shape, team)]),
            sums: Array::<Floats>::new(fours),
            state: Array::<f32>::new(2usize),
        };
        if comptime![shape.bias.is_some()] {
            let (token, head) =
                (number / shape.group, kv_head * shape.group + number % shape.group);
            load_bias(extras, first_row + token, head, &mut query.bias, 0usize, team, shape);
        }
        query.state[0usize] = LOWEST;
        query.state[1usize] = 0.0f32;
        #[unroll]
        for four in 0..fours {
            query.sums[four] = Floats::new(0.0f32);
        }
        own.push(query);
    }

    let mut keys = Shared::<[Quad]>::new_slice(comptime![spec.keys * shape.padded() / 8]);
    let mut values = Shared::<[Quad]>::new_slice(comptime![spec.keys * of_values.padded() / 8]);
    for first in range_stepped((first_tile + split) * spec.keys, end, splits * spec.keys) {
        let page = table.words[pages + first / PAGE];
        sync_cube();
        stage(&cache.keys, page, kv_head, first, end, &mut keys, shape, spec);
        stage(&cache.values, page, kv_head, first, end, &mut values, of_values, spec);
        sync_cube();
        for row in 0..min(end - first, spec.keys) {
            let key = own_columns(&keys, row, shape, spec);
            let value = own_columns(&values, row, of_values, spec);
            #[unroll]
            for i in 0..comptime![spec.together()] {
                add_key(own.index_mut(i), first + row, &key, &value, constants, spec);
            }
        }
    }

    #[unroll]
    for i in 0..comptime![spec.together()] {
        let (query, lane) = (&own[i], UNIT_POS as usize % team);
        let row = first_row + (team_query + i) / shape.group;
        let head = kv_head * shape.group + (team_query + i) % shape.group;
        if team_query + i < count {
            let (peak, total) = (query.state[0usize], query.state[1usize]);
            let slot = split_slot(row, head, split, splits, shape);
            let factor = 1.0f32 / with_sink(total, peak, constants, head, shape);
            if (splits > 1) & (lane == 0) {
                partial[slot] = peak;
                partial[slot + 1] = total;
            }
            #[unroll]
            for at in 0..comptime![4 * fours] {
                let column = comptime![at / 8 * 8 * team + at % 8] + 8 * lane;
                let sum = query.sums[comptime![at / 4]].extract(comptime![at % 4]);
                if column < shape.value_size {
                    if splits == 1 {
                        put(sink, row, head * shape.value_size + column, sum * factor);
                    } else {
                        partial[slot + 2 + column] = sum;
                    }
                }
            }
        }
    }
}
