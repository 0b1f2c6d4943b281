//! Attention for many rows, on any device's matrix units, in memory that does not grow with the context.
//!
//! A cube has 2 to 8 planes of up to 16 queries, and tiles of 16 or 32 keys (`tiles.json`); the next tile
//! loads into registers while this one is multiplied. The queries of one K/V head are listed token by token,
//! head by head, so a tile of keys serves the whole group. Portable fragments cannot be scaled row by row, so
//! scores pass through shared memory. They are taken against a reference that may lag the row's peak by
//! [`SLACK`], and the sums follow them only on the rare tile that outgrows it.
//!
//! Where a driver can map a fragment's elements, as NVIDIA's does, a tile that needs no mask first tries to
//! stay in registers. Its products start from minus the reference, and only its rows' totals pass through
//! shared memory, to show that no score outgrew that.

use cubecl::prelude::*;
use cuca_graph::PAGE;
use half::f16;

use super::cache::{Cache, Store, cache_row, load_eight, widen};
use super::extras::{bias_floats, lane_bias, load_bias};
use super::heads::{Reach, Shape, first_visible, last_visible, span_last, table_start};
use super::splits::{split_slot, with_sink};
use crate::cubecl_ext::fragments::as_left;
use crate::cubecl_ext::shuffle::plane_size;
use crate::ops::common::math::{Curve, LOWEST, apply, exchange, put_halves, strided_sum};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{Sink, Sources, Table, put, row_entry, span_entry};
use crate::ops::common::{Floats, Halves, Quad};
use crate::ops::matmul::gemm::{MatrixUnit, fragment, plane_index, zeros};

/// `exp(SLACK)` fits a half with room to spare.
const SLACK: f32 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Shape,
    pub unit: MatrixUnit,
    /// Lanes of a plane that do the softmax: a multiple of `unit.m`.
    pub lanes: usize,
    pub planes: usize,
    /// Keys in a tile.
    pub keys: usize,
    /// A plane needs no barrier. Mesa's software driver would take one for the whole cube's.
    pub lockstep: bool,
    /// It needs square fragments, and scores with no cap and no bias.
    pub in_registers: bool,
}

impl Spec {
    pub fn units(&self) -> usize {
        self.planes * self.unit.plane
    }

    pub fn queries(&self) -> usize {
        self.planes * self.unit.m
    }

    /// Wide heads have more sums than a plane has registers, so several cubes share their columns.
    pub fn slices(&self) -> usize {
        self.shape.values().padded().div_ceil(256)
    }

    fn slice(&self) -> usize {
        self.shape.values().padded().div_ceil(self.slices()).next_multiple_of(16)
    }

    /// Wider ones are loaded again for each tile.
    fn keeps_queries(&self) -> bool {
        self.shape.padded() <= 128
    }

    /// Fours of scores for each lane.
    fn lane_fours(&self) -> usize {
        self.keys / 4 / (self.lanes / self.unit.m)
    }

    pub fn shared_bytes(&self) -> usize {
        2 * self.keys * (self.shape.padded() + self.slice() + 16)
            + self.queries() * (6 * self.keys + 32)
    }
}

#[cube]
fn sync_lanes(#[comptime] spec: Spec) {
    if !spec.lockstep {
        sync_plane();
    }
}

/// Loads a tile's rows of `width` columns, from column `from` on. Rows past `end` repeat the last.
#[cube]
fn fetch(
    cache: &Store,
    page: u32,
    kv_head: usize,
    first: usize,
    end: usize,
    from: usize,
    next: &mut Array<Quad>,
    #[comptime] width: usize,
    #[comptime] spec: Spec,
) {
    let (across, quads) = comptime![(width / 8, spec.shape.padded() / 8)];
    #[unroll]
    for i in 0..comptime![(spec.keys * across).div_ceil(spec.units())] {
        let at = (comptime![i * spec.units()] + UNIT_POS as usize) % comptime![spec.keys * across];
        let row = cache_row(page, kv_head, min(first + at / across, end - 1), spec.shape);
        next[i] =
            load_eight(cache, row, min(from / 8 + at % across, comptime![quads - 1]), spec.shape);
    }
}

#[cube]
fn stage(
    next: &Array<Quad>,
    tile: &mut [Halves],
    #[comptime] width: usize,
    #[comptime] spec: Spec,
) {
    let across = comptime![width / 8];
    #[unroll]
    for i in 0..comptime![(spec.keys * across).div_ceil(spec.units())] {
        let at = comptime![i * spec.units()] + UNIT_POS as usize;
        if at < comptime![spec.keys * across] {
            put_halves(
                tile,
                at / across * comptime![across + 1] + at % across,
                widen(next[i], spec.shape),
            );
        }
    }
}

/// Where a lane stands: its plane's rows of the shared scores, and its own fours in them.
#[derive(CubeType)]
struct LanePosition {
    plane: usize,
    /// The query among the cube's.
    row: usize,
    four: usize,
    works: bool,
}

/// Brings fragments `first..` of the sums, a tile's width of them, into the plane's scores, with
/// each row multiplied by its lanes' `factor`.
#[cube]
fn spill_scaled(
    sums: &Sequence<cmma::Matrix<f32>>,
    scores: &mut [Floats],
    at_lane: &LanePosition,
    factor: f32,
    #[comptime] first: usize,
    #[comptime] spec: Spec,
) {
    let (unit, pitch) = comptime![(spec.unit, spec.keys / 4 + 1)];
    sync_lanes(spec);
    #[unroll]
    for i in 0..comptime![(spec.keys / unit.n).min(spec.slice() / unit.n - first)] {
        let at = at_lane.plane * comptime![unit.m * pitch] + comptime![i * unit.n / 4];
        cmma::store(
            &mut scores[at..],
            &sums[comptime![first + i]],
            comptime![4 * pitch as u32],
            cmma::MatrixLayout::RowMajor,
        );
    }
    sync_lanes(spec);
    if at_lane.works {
        #[unroll]
        for i in 0..comptime![spec.lane_fours()] {
            scores[at_lane.row * pitch + at_lane.four + i] *= Floats::new(factor);
        }
    }
    sync_lanes(spec);
}

#[cube]
fn rescale(
    sums: &mut Sequence<cmma::Matrix<f32>>,
    scores: &mut [Floats],
    at_lane: &LanePosition,
    factor: f32,
    #[comptime] spec: Spec,
) {
    let (unit, pitch) = comptime![(spec.unit, spec.keys / 4 + 1)];
    #[unroll]
    for i in 0..comptime![spec.slice() / unit.n] {
        if comptime![i * unit.n % spec.keys == 0] {
            spill_scaled(&*sums, scores, at_lane, factor, i, spec);
        }
        let at = at_lane.plane * comptime![unit.m * pitch] + comptime![i * unit.n % spec.keys / 4];
        cmma::load_with_layout(
            sums.index_mut(i),
            &scores[at..],
            comptime![4 * pitch as u32],
            cmma::MatrixLayout::RowMajor,
        );
    }
}

#[cube]
fn query_fragment(
    queries: &[Halves],
    row: usize,
    #[comptime] slice: usize,
    #[comptime] spec: Spec,
) -> cmma::Matrix<f16> {
    let padded = comptime![spec.shape.padded()];
    let tile = &queries[row * comptime![padded / 4] + comptime![slice * spec.unit.k / 4]..];
    fragment(tile, padded, cmma::MatrixIdent::A, cmma::MatrixLayout::RowMajor, spec.unit)
}

/// The products of the plane's queries with the tile of keys, each added to `start`.
#[cube]
fn score(
    queries: &[Halves],
    query_row: usize,
    kept: &Sequence<cmma::Matrix<f16>>,
    keys: &[Halves],
    start: &cmma::Matrix<f32>,
    #[comptime] spec: Spec,
) -> Sequence<cmma::Matrix<f32>> {
    let (unit, padded) = comptime![(spec.unit, spec.shape.padded())];
    let (mut products, mut loaded) =
        (Sequence::<cmma::Matrix<f32>>::new(), Sequence::<cmma::Matrix<f16>>::new());
    #[unroll]
    for _ in 0..comptime![spec.keys / unit.n] {
        products.push(zeros(unit));
    }
    #[unroll]
    for i in 0..comptime![padded / unit.k] {
        if comptime![!spec.keeps_queries()] {
            loaded.push(query_fragment(queries, query_row, i, spec));
        }
        #[unroll]
        for j in 0..comptime![spec.keys / unit.n] {
            let tile = &keys[comptime![j * unit.n * (padded / 4 + 2) + i * unit.k / 4]..];
            let (ident, layout) = comptime![(cmma::MatrixIdent::B, cmma::MatrixLayout::ColMajor)];
            let key = fragment(tile, comptime![padded + 8], ident, layout, unit);
            let query = if comptime![spec.keeps_queries()] { &kept[i] } else { &loaded[i] };
            let before = if comptime![i == 0] { start } else { &products[j] };
            cmma::execute(query, &key, before, &products[j]);
        }
    }
    products
}

/// Adds the tile of values, by their weights.
#[cube]
fn absorb(
    weights: &Sequence<cmma::Matrix<f16>>,
    values: &[Halves],
    sums: &Sequence<cmma::Matrix<f32>>,
    #[comptime] spec: Spec,
) {
    let (unit, slice) = comptime![(spec.unit, spec.slice())];
    #[unroll]
    for i in 0..comptime![spec.keys / unit.k] {
        #[unroll]
        for j in 0..comptime![slice / unit.n] {
            let tile = &values[comptime![i * unit.k * (slice / 4 + 2) + j * unit.n / 4]..];
            let (ident, layout) = comptime![(cmma::MatrixIdent::B, cmma::MatrixLayout::RowMajor)];
            let value = fragment(tile, comptime![slice + 8], ident, layout, unit);
            cmma::execute(&weights[i], &value, &sums[j], &sums[j]);
        }
    }
}

/// Fills each row of `matrix` with its lanes' `value`, by way of the plane's scores.
#[cube]
fn spread_rows(
    value: f32,
    matrix: &mut cmma::Matrix<f32>,
    scores: &mut [Floats],
    at_lane: &LanePosition,
    #[comptime] spec: Spec,
) {
    let pitch = comptime![spec.keys / 4 + 1];
    if at_lane.works {
        #[unroll]
        for i in 0..comptime![spec.lane_fours()] {
            scores[at_lane.row * pitch + at_lane.four + i] = Floats::new(value);
        }
    }
    sync_lanes(spec);
    let rows = &scores[at_lane.plane * comptime![spec.unit.m * pitch]..];
    cmma::load_with_layout(matrix, rows, comptime![4 * pitch as u32], cmma::MatrixLayout::RowMajor);
    sync_lanes(spec);
}

/// The weights for scores that are already less their reference, and the total of the lane's row.
#[cube]
fn weigh_in_registers(
    products: &Sequence<cmma::Matrix<f32>>,
    scores: &mut [Floats],
    at_lane: &LanePosition,
    #[comptime] spec: Spec,
) -> (Sequence<cmma::Matrix<f16>>, f32) {
    let (unit, pitch) = comptime![(spec.unit, spec.keys / 4 + 1)];
    let (ident, layout) = comptime![(cmma::MatrixIdent::B, cmma::MatrixLayout::ColMajor)];
    let ones =
        cmma::Matrix::<f16>::from_value(ident, unit.m, unit.n, unit.k, layout, f16::new(1.0f32));
    let (mut weights, totals) = (Sequence::<cmma::Matrix<f16>>::new(), zeros(unit));
    #[unroll]
    for j in 0..comptime![spec.keys / unit.n] {
        // The cap keeps an outgrown weight finite as a half.
        cmma::execute_elementwise_op(&products[j], &products[j], |_row, _column, score| {
            min(score, comptime![SLACK + 1.0]).exp()
        });
        let halves = cmma::cast::<f32, f16, cmma::Plane>(&products[j]);
        weights.push(as_left(&halves));
        cmma::execute(&weights[j], &ones, &totals, &totals);
    }
    let rows = &mut scores[at_lane.plane * comptime![unit.m * pitch]..];
    cmma::store(rows, &totals, comptime![4 * pitch as u32], cmma::MatrixLayout::RowMajor);
    sync_lanes(spec);
    let total = scores[at_lane.row * pitch].extract(0usize);
    sync_lanes(spec);
    (weights, total)
}

/// The grid is [splits x K/V heads x slices, tiles of queries, spans]. `queries` is from
/// `place_heads`. Splits take turns along the keys, and go to `partial` as `attend`'s do.
#[cube(launch_unchecked)]
pub fn flash(
    queries: &[Halves],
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
    let (shape, unit, padded, slice) =
        comptime![(spec.shape, spec.unit, spec.shape.padded(), spec.slice())];
    let (fours, pitch) = comptime![(spec.lane_fours(), spec.keys / 4 + 1)];
    let span = span_entry(table, CUBE_POS_Z as usize);
    let (first_row, count) =
        (span.extract(0usize) as usize, span.extract(1usize) as usize * shape.group);
    // The last tiles have the most keys, so they start first.
    let first_query =
        (CUBE_COUNT_Y as usize).saturating_sub(CUBE_POS_Y as usize + 1) * comptime![spec.queries()];
    if first_query >= count {
        terminate!();
    }
    let (kv_head, from) = (
        CUBE_POS_X as usize / comptime![spec.slices()] % shape.kv_heads,
        CUBE_POS_X as usize % comptime![spec.slices()] * slice,
    );
    let entry = row_entry(table, first_row);
    let (origin, pages) = (entry.extract(1usize) as usize, table_start(entry, reach));
    let split = CUBE_POS_X as usize / comptime![spec.slices() * shape.kv_heads];
    let first_tile = first_visible(origin + first_query / shape.group, reach) / spec.keys;
    let (start, leap) = ((first_tile + split) * spec.keys, splits * spec.keys);
    let last = span_last(table, first_row, origin, shape);
    let latest = origin + (min(first_query + comptime![spec.queries()], count) - 1) / shape.group;
    let end = last_visible(latest, last, reach, shape) + 1;
    let for_values = comptime![Spec { shape: shape.values(), ..spec }];

    let plane = plane_index(unit);
    let lane = if unit.plane_is_fixed {
        UNIT_POS as usize % unit.plane
    } else {
        UNIT_POS as usize % plane_size()
    };
    let at_lane = LanePosition {
        plane,
        row: plane * unit.m + lane % unit.m,
        four: lane % spec.lanes / unit.m * fours,
        works: lane < spec.lanes,
    };
    let plane_query = first_query + plane * unit.m;
    let active = (plane < spec.planes) & (plane_query < count);
    let position = origin + min(first_query + at_lane.row, count - 1) / shape.group;
    let (low, high) = (first_visible(position, reach), last_visible(position, last, reach, shape));
    let plane_latest = origin + (plane_query + comptime![unit.m - 1]) / shape.group;
    let plane_last = last_visible(plane_latest, last, reach, shape);
    let query_row = (kv_head * capacity + first_row) * shape.group + min(plane_query, count);

    let mut kept = Sequence::<cmma::Matrix<f16>>::new();
    #[unroll]
    for i in 0..comptime![if spec.keeps_queries() { padded / unit.k } else { 0 }] {
        kept.push(query_fragment(queries, query_row, i, spec));
    }
    let mut sums = Sequence::<cmma::Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime![slice / unit.n] {
        sums.push(zeros(unit));
    }
    let mut keys =
        Shared::<[Halves]>::new_aligned_slice(comptime![spec.keys * (padded / 4 + 2)], 32usize);
    let mut values =
        Shared::<[Halves]>::new_aligned_slice(comptime![spec.keys * (slice / 4 + 2)], 32usize);
    let mut scores =
        Shared::<[Floats]>::new_aligned_slice(comptime![spec.queries() * pitch], 32usize);
    let mut weights =
        Shared::<[Halves]>::new_aligned_slice(comptime![spec.queries() * (pitch + 1)], 32usize);
    let mut next_keys =
        Array::<Quad>::new(comptime![(spec.keys * padded / 8).div_ceil(spec.units())]);
    let mut next_values =
        Array::<Quad>::new(comptime![(spec.keys * slice / 8).div_ceil(spec.units())]);
    let opening = min(start, end - 1);
    let page = table.words[pages + opening / PAGE];
    fetch(&cache.keys, page, kv_head, opening, end, 0usize, &mut next_keys, padded, spec);
    fetch(&cache.values, page, kv_head, opening, end, from, &mut next_values, slice, for_values);
    let (mut reference, mut total) = (LOWEST.runtime(), 0.0f32.runtime());
    let mut lowered = zeros(unit);
    let mut bias = Array::<f32>::new(comptime![bias_floats(shape, 1)]);
    if comptime![shape.bias.is_some()] {
        let query = min(first_query + at_lane.row, count - 1);
        let (row, number) =
            (first_row + query / shape.group, kv_head * shape.group + query % shape.group);
        load_bias(extras, row, number, &mut bias, 0usize, 1usize, shape);
    }

    for first in range_stepped(start, end, leap) {
        let following = min(first + leap, end - 1);
        let page = table.words[pages + following / PAGE];
        sync_cube();
        stage(&next_keys, &mut keys, padded, spec);
        stage(&next_values, &mut values, slice, spec);
        sync_cube();
        fetch(&cache.keys, page, kv_head, following, end, 0usize, &mut next_keys, padded, spec);
        fetch(
            &cache.values,
            page,
            kv_head,
            following,
            end,
            from,
            &mut next_values,
            slice,
            for_values,
        );
        let mut waiting = active & (first <= plane_last);
        if spec.in_registers {
            let masked = plane_any((first < low) | (first + spec.keys > high + 1));
            if waiting & (first > start) & !masked {
                let products = score(queries, query_row, &kept, &keys, &lowered, spec);
                let (lefts, own) = weigh_in_registers(&products, &mut scores, &at_lane, spec);
                if !plane_any((own > comptime![SLACK.exp()]) & (first_query + at_lane.row < count))
                {
                    total += select(at_lane.four == 0, own, 0.0f32);
                    absorb(&lefts, &values, &sums, spec);
                    waiting = false;
                }
            }
        }
        if waiting {
            let products = score(queries, query_row, &kept, &keys, &zeros(unit), spec);
            #[unroll]
            for j in 0..comptime![spec.keys / unit.n] {
                let at = plane * comptime![unit.m * pitch] + comptime![j * unit.n / 4];
                cmma::store(
                    &mut scores[at..],
                    &products[j],
                    comptime![4 * pitch as u32],
                    cmma::MatrixLayout::RowMajor,
                );
            }
            sync_lanes(spec);

            let mut own = Array::<f32>::new(comptime![4 * fours]);
            let mut peak = LOWEST.runtime();
            // Wraps around for keys before the window.
            let ahead = first + 4 * at_lane.four - low;
            #[unroll]
            for i in 0..fours {
                let four = scores[at_lane.row * pitch + at_lane.four + i];
                #[unroll]
                for j in 0..4usize {
                    let score = if comptime![shape.bias.is_some()] {
                        let back = position - first - 4 * at_lane.four - comptime![4 * i + j];
                        four.extract(j) + lane_bias(&bias, constants, back, 0usize, 1usize, shape)
                    } else {
                        four.extract(j)
                    };
                    let score = apply(
                        score,
                        comptime![shape.softcap.map_or(Curve::Identity, Curve::Softcap)],
                    );
                    let score = select(
                        ahead + comptime![4 * i + j] <= high - low,
                        score,
                        comptime![2.0 * LOWEST],
                    );
                    own[comptime![4 * i + j]] = score;
                    peak = max(peak, score);
                }
            }
            if plane_any((peak > reference + SLACK) & (first_query + at_lane.row < count)) {
                #[unroll]
                for step in comptime![unit.m.ilog2()]..comptime![spec.lanes.ilog2()] {
                    peak = max(peak, exchange::<f32>(peak, step));
                }
                peak = max(peak, reference);
                let fade = (reference - peak).exp();
                reference = peak;
                total *= fade;
                if first > start {
                    rescale(&mut sums, &mut scores, &at_lane, fade, spec);
                }
            }
            #[unroll]
            for i in 0..fours {
                let mut four = Floats::empty();
                #[unroll]
                for j in 0..4usize {
                    let weight = (own[comptime![4 * i + j]] - reference).exp();
                    total += weight;
                    four.insert(j, weight);
                }
                if at_lane.works {
                    weights[at_lane.row * comptime![pitch + 1] + at_lane.four + i] =
                        Halves::cast_from(four);
                }
            }
            sync_lanes(spec);

            let mut lefts = Sequence::<cmma::Matrix<f16>>::new();
            #[unroll]
            for i in 0..comptime![spec.keys / unit.k] {
                let tile =
                    &weights[plane * comptime![unit.m * (pitch + 1)] + comptime![i * unit.k / 4]..];
                lefts.push(fragment(
                    tile,
                    comptime![spec.keys + 8],
                    cmma::MatrixIdent::A,
                    cmma::MatrixLayout::RowMajor,
                    unit,
                ));
            }
            absorb(&lefts, &values, &sums, spec);
            if spec.in_registers {
                spread_rows(-reference, &mut lowered, &mut scores, &at_lane, spec);
            }
        }
    }

    if active {
        let number = kv_head * shape.group + (first_query + at_lane.row) % shape.group;
        let total = strided_sum(total, unit.m, spec.lanes);
        let mut factor = 1.0f32;
        if splits == 1 {
            factor /= with_sink(total, reference, constants, number, shape);
        } else if (from == 0) & (lane < unit.m) & (first_query + at_lane.row < count) {
            let row = first_row + (first_query + at_lane.row) / shape.group;
            let slot = split_slot(row, number, split, splits, shape);
            partial[slot] = reference;
            partial[slot + 1] = total;
        }
        #[unroll]
        for round in 0..comptime![slice.div_ceil(spec.keys)] {
            spill_scaled(
                &sums,
                &mut scores,
                &at_lane,
                factor,
                comptime![round * spec.keys / unit.n],
                spec,
            );
            for at in range_stepped(lane, comptime![unit.m * spec.keys / 4], spec.lanes) {
                let (row, four) = (at / comptime![spec.keys / 4], at % comptime![spec.keys / 4]);
                let (query, results) =
                    (plane_query + row, scores[(plane * unit.m + row) * pitch + four]);
                let (row, number) =
                    (first_row + query / shape.group, kv_head * shape.group + query % shape.group);
                #[unroll]
                for j in 0..4usize {
                    let column = comptime![round * spec.keys + j] + 4 * four;
                    if at_lane.works
                        & (query < count)
                        & (column < slice)
                        & (from + column < shape.value_size)
                    {
                        if splits == 1 {
                            put(
                                sink,
                                row,
                                number * shape.value_size + from + column,
                                results.extract(j),
                            );
                        } else {
                            let slot = split_slot(row, number, split, splits, shape);
                            partial[slot + 2 + from + column] = results.extract(j);
                        }
                    }
                }
            }
        }
    }
}
