//! Norms and rotates attention heads, and writes keys and values into their pages.
//!
//! A team of up to 32 lanes holds one head in its registers, so that a norm is a few shuffles. The
//! kernels for decoding call [`head`] themselves, which saves a launch; the others follow [`place_heads`].

use cubecl::prelude::*;
use cuca_graph::{Mask, PAGE, Pairs};

use super::cache::{cache_row, store_halves, store_row};
use super::extras::{Bias, Sparse};
use crate::ops::common::math::{BlockShape, team_sum};
use crate::ops::common::overlap::{admit_next, await_previous};
use crate::ops::common::rows::{
    BOTH_WAYS, LATER, LONG_ROPE, NONE, ROW_QUADS, Source, Table, read, row_entry, row_flags,
};
use crate::ops::common::{Quad, Real};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadNorm {
    pub epsilon: Real,
    pub gain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rotation {
    pub pairs: Pairs,
    pub count: usize,
    pub magnitude: Real,
    pub lead: u32,
    /// LongRoPE's magnitude.
    pub long: Option<Real>,
    /// Each pair has one of the row's rotary positions, and not all the first.
    pub axes: bool,
    pub before_gains: bool,
}

/// An attention node's shape and options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Columns of a query or a key, and of a value.
    pub size: usize,
    pub value_size: usize,
    pub mask: Mask,
    pub kv_heads: usize,
    /// Query heads for each K/V head.
    pub group: usize,
    /// Of queries, keys and values.
    pub norms: [Option<HeadNorm>; 3],
    pub rotation: Option<Rotation>,
    pub scale: Real,
    /// Its beta, period and lead.
    pub position_scale: Option<(Real, usize, usize)>,
    pub softcap: Option<Real>,
    pub sinks: bool,
    pub bias: Option<Bias>,
    pub sparse: Option<Sparse>,
    /// The cache holds 8-bit codes.
    pub quantized: bool,
    /// For a latent cache: each head's columns in `Attention::q_tail`, the third of the sources.
    pub latent: Option<usize>,
}

impl Shape {
    pub fn padded(&self) -> usize {
        self.size.next_multiple_of(16)
    }

    /// Keys and values, or a latent cache's keys alone.
    pub fn stores(&self) -> usize {
        if self.latent.is_some() { 1 } else { 2 }
    }

    /// The columns from one row of a store to the next. A latent cache's values lie in its keys.
    pub fn pitch(&self) -> usize {
        if self.latent.is_some() { self.widest() } else { self.padded() }
    }

    /// With the two sizes swapped, for what serves keys and values alike.
    pub fn values(&self) -> Self {
        Self { size: self.value_size, value_size: self.size, ..*self }
    }

    /// The larger of the two padded sizes.
    pub fn widest(&self) -> usize {
        self.size.max(self.value_size).next_multiple_of(16)
    }

    /// Where one of the node's constants starts. The sinks take a float for each head, and each
    /// of the others a padded head.
    pub fn constant_at(&self, which: usize) -> usize {
        if which > SINKS {
            (which - 1) * self.widest() + self.heads()
        } else {
            which * self.widest()
        }
    }

    /// The bytes of the gains and the frequencies, which [`head`] reads.
    pub fn head_constant_bytes(&self) -> usize {
        self.rotation.map_or(0, |rotation| 4 * (self.constant_at(FREQUENCIES) + rotation.count))
    }

    pub fn heads(&self) -> usize {
        self.kv_heads * self.group
    }

    /// Pairs of columns for each lane of a team.
    pub fn lane_pairs(&self, lanes: usize) -> usize {
        (self.padded() / 2).div_ceil(lanes)
    }
}

// Sources and their gains, then the other constants, as `Attention`'s needs list them.
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const VALUE: usize = 2;
const FREQUENCIES: usize = 3;
pub const SINKS: usize = 4;
const LONG_FREQUENCIES: usize = 5;
const AXES: usize = 6;
/// Of any length, and so the last.
pub const DISTANCES: usize = 7;

/// The step's queries, keys and values, and the node's constants.
#[derive(CubeLaunch, CubeType)]
pub struct Heads {
    pub sources: Sequence<Source>,
    /// See [`Shape::constant_at`].
    pub constants: Box<[f32]>,
    /// The step's table, and the quad with its first row's rotary positions.
    pub rotary: Box<[Quad]>,
    pub rotary_at: usize,
}

/// Which page table a cache uses, and how far back a query sees.
#[derive(CubeLaunch, CubeType)]
pub struct Reach {
    pub windowed: u32,
    pub window: usize,
    /// The window starts at a multiple of its size.
    #[cube(comptime)]
    pub chunked: bool,
}

#[cube]
pub fn table_start(entry: Vector<u32, Const<4>>, reach: &Reach) -> usize {
    select(reach.windowed == 0, entry.extract(2usize), entry.extract(3usize)) as usize
}

/// The first position that a query sees.
#[cube]
pub fn first_visible(position: usize, reach: &Reach) -> usize {
    if comptime![reach.chunked] {
        position - position % reach.window
    } else {
        position + 1 - min(position + 1, reach.window)
    }
}

/// For [`last_visible`]: the last position of this row's span, or 0 if rows may not look ahead.
#[cube]
pub fn span_last(table: &Table, row: usize, position: usize, #[comptime] shape: Shape) -> usize {
    if comptime![shape.mask == Mask::Causal] {
        0usize.runtime()
    } else {
        let flags = row_flags(table, row);
        let looks = comptime![shape.mask == Mask::BothWays].runtime() | ((flags & BOTH_WAYS) != 0);
        select(looks, position + (flags / LATER) as usize, 0usize)
    }
}

/// The last position that a query sees.
#[cube]
pub fn last_visible(
    position: usize,
    last: usize,
    reach: &Reach,
    #[comptime] shape: Shape,
) -> usize {
    if comptime![shape.mask == Mask::Causal] {
        position
    } else if comptime![shape.mask == Mask::BothWays] {
        min(last, position + reach.window - 1)
    } else {
        max(last, position)
    }
}

/// Sine and cosine by series. Drivers' own differ widely for the angles that long contexts reach.
#[cube]
pub fn sin_cos(angle: f32) -> (f32, f32) {
    let turns = (angle * core::f32::consts::FRAC_1_PI + 0.5f32).floor();
    // π in three parts, so that the first product is exact.
    let x = fma(turns, -3.140_625f32, angle);
    let x = fma(turns, -1.509_958e-7f32, fma(turns, -9.675_026e-4f32, x));
    let (mut sin, mut cos) = (1.0f32.runtime(), 1.0f32.runtime());
    #[unroll]
    for i in 0..6usize {
        let n = comptime![2.0 * (6 - i) as f32];
        sin = fma(sin * (x * x), comptime![-1.0 / (n * (n + 1.0))], 1.0f32);
        cos = fma(cos * (x * x), comptime![-1.0 / (n * (n - 1.0))], 1.0f32);
    }
    let sign = select((i32::cast_from(turns) & 1i32) == 0, 1.0f32, -1.0f32);
    (sign * x * sin, sign * cos)
}

/// The sine, the cosine and the magnitude with which a row turns a pair.
#[cube]
fn turning(heads: &Heads, row: usize, pair: usize, #[comptime] shape: Shape) -> (f32, f32, f32) {
    let (rotation, rotary) =
        (comptime![shape.rotation.unwrap()], heads.rotary[heads.rotary_at + ROW_QUADS * row]);
    let mut position = rotary.extract(0usize);
    if rotation.axes {
        let axis = heads.constants[comptime![shape.constant_at(AXES)] + pair];
        let other = select(axis == 1.0f32, rotary.extract(1usize), rotary.extract(2usize));
        position = select(axis == 0.0f32, position, other);
    }
    let mut frequency = heads.constants[comptime![shape.constant_at(FREQUENCIES)] + pair];
    let mut magnitude = f32::new(comptime![rotation.magnitude.get()]);
    if comptime![rotation.long.is_some()] {
        let long = (rotary.extract(3usize) & LONG_ROPE) != 0;
        let slower = heads.constants[comptime![shape.constant_at(LONG_FREQUENCIES)] + pair];
        frequency = select(long, slower, frequency);
        magnitude = select(long, f32::new(comptime![rotation.long.unwrap().get()]), magnitude);
    }
    let (sin, cos) = sin_cos((position + rotation.lead) as f32 * frequency);
    (sin, cos, magnitude)
}

/// Applies a norm's gain if this is its place: on a `turned` head, or before the turn.
#[cube]
fn gained(
    heads: &Heads,
    value: f32,
    column: usize,
    #[comptime] which: usize,
    #[comptime] shape: Shape,
    #[comptime] turned: bool,
) -> f32 {
    let here = comptime![turned == shape.rotation.is_some_and(|rotation| rotation.before_gains)];
    if comptime![here && shape.norms[which].is_some_and(|norm| norm.gain)] {
        value * heads.constants[comptime![shape.constant_at(which)] + column]
    } else {
        value
    }
}

/// What a query at this position is multiplied by, in a node with a position scale.
#[cube]
fn position_factor(position: usize, #[comptime] shape: Shape) -> f32 {
    let (beta, period, lead) = comptime![shape.position_scale.unwrap()];
    let place = if comptime![lead == 0] { position } else { position + lead };
    1.0f32 + ((1 + place / period) as f32).ln() * comptime![beta.get()]
}

/// One head, by a team: value `2i + j` is column `2 * (i * lanes + lane) + j`, or 0 past the end.
#[cube]
pub fn head(
    heads: &Heads,
    row: usize,
    number: usize,
    position: usize,
    #[comptime] which: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) -> Array<f32> {
    if comptime![shape.latent.is_some()] {
        latent_head(heads, row, number, position, which, shape, lanes)
    } else {
        plain_head(heads, row, number, position, which, shape, lanes)
    }
}

/// A query or a key of a latent cache: the latent, with a key's norm, and then the turned pairs.
#[cube]
fn latent_head(
    heads: &Heads,
    row: usize,
    number: usize,
    position: usize,
    #[comptime] which: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) -> Array<f32> {
    let (rank, pairs) = comptime![(shape.value_size, shape.lane_pairs(lanes))];
    let (source, tails) = (
        &heads.sources[which],
        &heads.sources[comptime![if which == QUERY { VALUE } else { KEY }]],
    );
    let each = comptime![if which == QUERY { shape.latent.unwrap() } else { shape.size }];
    let tail_at = (number + 1) * each - comptime![shape.size - rank];
    let mut values = Array::<f32>::new(comptime![2 * pairs]);
    let mut squares = 0.0f32;
    for i in 0..pairs {
        let column = 2 * (i * lanes + UNIT_POS as usize % lanes);
        values[2 * i] = 0.0f32;
        values[2 * i + 1] = 0.0f32;
        if column < rank {
            #[unroll]
            for j in 0..2usize {
                let raw = read(source, row, number * rank + column + j);
                squares = fma(raw, raw, squares);
                values[2 * i + j] = gained(heads, raw, column + j, which, shape, false);
            }
        } else if column < shape.size {
            let at = tail_at + column - rank;
            let (first, second) = (read(tails, row, at), read(tails, row, at + 1));
            let (sin, cos, magnitude) = turning(heads, row, (column - rank) / 2, shape);
            values[2 * i] = (first * cos - second * sin) * magnitude;
            values[2 * i + 1] = (second * cos + first * sin) * magnitude;
        }
    }
    let mut scale = f32::new(comptime![if which == QUERY { shape.scale.get() } else { 1.0 }]);
    if comptime![which == QUERY && shape.position_scale.is_some()] {
        scale *= position_factor(position, shape);
    }
    let mut divisor = 1.0f32;
    if comptime![shape.norms[which].is_some()] {
        let mean = team_sum(squares, lanes) * comptime![1.0 / rank as f32];
        divisor = (mean + comptime![shape.norms[which].unwrap().epsilon.get()]).inverse_sqrt();
    }
    for i in 0..comptime![2 * pairs] {
        let column = 2 * (i / 2 * lanes + UNIT_POS as usize % lanes);
        values[i] *= select(column < rank, scale * divisor, scale);
    }
    values
}

#[cube]
fn plain_head(
    heads: &Heads,
    row: usize,
    number: usize,
    position: usize,
    #[comptime] which: usize,
    #[comptime] shape: Shape,
    #[comptime] lanes: usize,
) -> Array<f32> {
    let shape = comptime![if which == VALUE { shape.values() } else { shape }];
    let (source, pairs) = (&heads.sources[which], comptime![shape.lane_pairs(lanes)]);
    let mut values = Array::<f32>::new(comptime![2 * pairs]);
    let mut squares = 0.0f32;
    for i in 0..pairs {
        let pair = i * lanes + UNIT_POS as usize % lanes;
        #[unroll]
        for j in 0..2usize {
            let wanted = 2 * pair + j;
            let column = min(wanted, comptime![shape.size - 1]);
            let raw =
                select(wanted == column, read(source, row, number * shape.size + column), 0.0f32);
            squares = fma(raw, raw, squares);
            let mut value = gained(heads, raw, column, which, shape, false);
            if comptime![which != VALUE && shape.rotation.is_some()] {
                let rotation = comptime![shape.rotation.unwrap()];
                let adjacent = comptime![rotation.pairs == Pairs::Adjacent];
                let turn = if adjacent { pair % rotation.count } else { wanted % rotation.count };
                let second =
                    if adjacent { comptime![j == 1].runtime() } else { wanted >= rotation.count };
                let other = if adjacent {
                    2 * turn + comptime![1 - j]
                } else {
                    select(second, turn, turn + rotation.count)
                };
                let partner = gained(
                    heads,
                    read(source, row, number * shape.size + other),
                    other,
                    which,
                    shape,
                    false,
                );
                let (sin, cos, magnitude) = turning(heads, row, turn, shape);
                let turned = (value * cos + select(second, partner, -partner) * sin) * magnitude;
                value = select(wanted < comptime![2 * rotation.count], turned, value);
            }
            values[2 * i + j] = gained(heads, value, column, which, shape, true);
        }
    }
    let mut scale = f32::new(comptime![if which == QUERY { shape.scale.get() } else { 1.0 }]);
    if comptime![shape.norms[which].is_some()] {
        let mean = team_sum(squares, lanes) * comptime![1.0 / shape.size as f32];
        scale *= (mean + comptime![shape.norms[which].unwrap().epsilon.get()]).inverse_sqrt();
    }
    if comptime![which == QUERY && shape.position_scale.is_some()] {
        scale *= position_factor(position, shape);
    }
    for i in 0..comptime![2 * pairs] {
        values[i] *= scale;
    }
    values
}

/// A team for each head of each row, of those from `first` to `end` among queries, keys and values.
/// Queries go to [K/V head, `capacity` rows, group, padded size]. The grid is [heads, rows].
#[cube(launch_unchecked)]
pub fn place_heads(
    heads: &Heads,
    table: &Table,
    reach: &Reach,
    queries: &mut [u32],
    keys: &mut [u32],
    values: &mut [u32],
    first: usize,
    end: usize,
    capacity: usize,
    #[comptime] shape: Shape,
    #[comptime] block: BlockShape,
) {
    // Until its own wait, no attention kernel reads more than the table and the keys of earlier steps.
    admit_next();
    let (row, number) = (CUBE_POS_Y as usize, first + ABSOLUTE_POS_X as usize / block.lanes);
    let entry = row_entry(table, row);
    let position = entry.extract(1usize) as usize;
    await_previous();
    if (number >= end) | (entry.extract(1usize) == NONE) {
        terminate!();
    }
    if number < comptime![shape.heads()] {
        let at = (number / shape.group * capacity + row) * shape.group + number % shape.group;
        store_halves(
            &head(heads, row, number, position, QUERY, shape, block.lanes),
            queries,
            at,
            shape,
            block.lanes,
        );
    } else {
        let kv_head = number % shape.kv_heads;
        let at = cache_row(
            table.words[table_start(entry, reach) + position / PAGE],
            kv_head,
            position,
            shape,
        );
        if number < comptime![shape.heads() + shape.kv_heads] {
            store_row(
                &head(heads, row, kv_head, position, KEY, shape, block.lanes),
                keys,
                at,
                shape,
                block.lanes,
            );
        } else if comptime![shape.latent.is_none()] {
            store_row(
                &head(heads, row, kv_head, position, VALUE, shape, block.lanes),
                values,
                at,
                comptime![shape.values()],
                block.lanes,
            );
        }
    }
}
