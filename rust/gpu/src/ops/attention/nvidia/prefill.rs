//! What the two kernels for prompts share: a cube's part of the work, and the writing of its result.
//!
//! Their grid is [splits x K/V heads x slices, tiles of queries of all spans]. Splits take turns along
//! the keys, and go to `partial` as `attend`'s do.
//!
//! In a cascade the second axis is [tiles of all the step's queries x openings]. Every query meets the
//! keys of each opening, and only those that begin with it keep the result.

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::softmax::{self, Softmax};
use crate::exec::openings::OPENINGS;
use crate::ops::attention::heads::{
    Reach, Shape, first_visible, last_visible, span_last, table_start,
};
use crate::ops::attention::splits::{Role, split_slot, with_sink};
use crate::ops::common::Quad;
use crate::ops::common::math::team_max;
use crate::ops::common::rows::{
    Sink, Table, opening_entry, put, row_entry, row_opening, span_entry,
};

/// Wider heads keep their queries in shared memory: the sums leave no registers for them.
const REGISTER_QUERY: usize = 128;
/// The most columns whose sums a plane has registers for.
const WIDEST_SLICE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Shape,
    pub planes: usize,
    /// Keys in a tile: 16, 32, 64 or 128.
    pub keys: usize,
    /// For `flash_wgmma`, whose cube is two warpgroups.
    pub warpgroups: bool,
}

impl Spec {
    pub fn units(&self) -> usize {
        32 * self.planes
    }

    pub fn queries(&self) -> usize {
        16 * self.planes
    }

    /// Tiles of keys and of values that shared memory holds.
    pub fn buffers(&self) -> (usize, usize) {
        if self.warpgroups { (2, 3) } else { (1, 1) }
    }

    /// The units that copy one tile.
    pub fn copiers(&self) -> usize {
        if self.warpgroups { 128 } else { self.units() }
    }

    pub fn shares_queries(&self) -> bool {
        self.shape.padded() > REGISTER_QUERY
    }

    /// Cubes that share the columns of a head's values.
    pub fn slices(&self) -> usize {
        self.shape.values().padded().div_ceil(WIDEST_SLICE)
    }

    /// The columns of each, in whole panels.
    pub fn slice(&self) -> usize {
        self.shape.values().padded().div_ceil(self.slices()).next_multiple_of(64)
    }

    pub fn key_bytes(&self) -> u32 {
        (2 * self.keys * self.shape.padded().next_multiple_of(64)) as u32
    }

    pub fn value_bytes(&self) -> u32 {
        (2 * self.keys * self.slice()) as u32
    }

    /// Shared memory has the keys, the values from here on, then any queries, and then any codes.
    pub fn values_at(&self) -> u32 {
        self.buffers().0 as u32 * self.key_bytes()
    }

    pub fn queries_at(&self) -> u32 {
        self.values_at() + self.buffers().1 as u32 * self.value_bytes()
    }

    pub fn codes_at(&self) -> u32 {
        let queries = 2 * self.queries() * self.shape.padded().next_multiple_of(64);
        self.queries_at() + (usize::from(self.shares_queries()) * queries) as u32
    }

    /// With room to align the start to 1,024 bytes, as the swizzle needs.
    pub fn shared_bytes(&self) -> usize {
        // Each team of copiers takes 12 bytes of codes and scales for every 16 of a tile.
        let codes = self.units() / self.copiers() * self.key_bytes() as usize / 4 * 3;
        self.codes_at() as usize + usize::from(self.shape.quantized) * codes + 1024
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Operands {
    /// From `place_heads`: [K/V head, `capacity` rows, group, padded size] halves.
    pub queries: Box<[Quad]>,
    pub query_words: Box<[u32]>,
    pub capacity: usize,
    pub constants: Box<[f32]>,
    pub splits: usize,
    pub spans: usize,
    /// A `Role`, and in a cascade the splits that come before this kernel's.
    pub role: u32,
    pub before: usize,
}

/// One cube's part.
#[derive(CubeType)]
pub struct Work {
    pub kv_head: usize,
    /// Its first column of the values.
    pub from: usize,
    split: usize,
    /// The span's first row, that row's position, and where its page table starts.
    first_row: usize,
    origin: usize,
    pub pages: usize,
    /// As `heads::span_last` gives it.
    last: usize,
    /// The span's queries: how many, the cube's first, and where they start in `queries`.
    pub count: usize,
    pub first_query: usize,
    /// How many of them have positions of their own. The rest see what the last of those sees.
    placed: usize,
    pub query_row: usize,
    /// Its tiles begin at `start`, `leap` positions apart. No query sees `end`.
    pub start: usize,
    pub leap: usize,
    pub end: usize,
    /// All its queries see the positions from `shared_low` up to `shared_end`.
    shared_low: usize,
    shared_end: usize,
}

/// The number of a span's first tile. Each span leaves room for one that is partly empty, so a step has
/// a tile for each span more than its queries fill. A grid of [longest span, spans] would be mostly idle
/// cubes where a prompt is read beside many decoding rows.
#[cube]
fn first_tile(span: Quad, number: usize, #[comptime] spec: Spec) -> usize {
    span.extract(0usize) as usize * spec.shape.group / comptime![spec.queries()] + number
}

/// The span that has this tile; or if none has, span 0, whose queries then end before the tile.
#[cube]
fn span_of(table: &Table, spans: usize, tile: usize, #[comptime] spec: Spec) -> usize {
    let mut found = 0u32;
    for number in range_stepped(UNIT_POS as usize % 32, spans, 32usize) {
        let span = span_entry(table, number);
        let (first, count) =
            (first_tile(span, number, spec), span.extract(1usize) as usize * spec.shape.group);
        if (tile >= first) & ((tile - first) * comptime![spec.queries()] < count) {
            found = number as u32;
        }
    }
    team_max::<u32>(found, 32usize) as usize
}

/// In a cascade, the number of this cube's opening; else 0.
#[cube]
fn own_opening(operands: &Operands) -> usize {
    let number = CUBE_POS_Y as usize / max(CUBE_COUNT_Y as usize / OPENINGS, 1usize) + 1;
    select(operands.role == comptime![Role::Cascade as u32], number, 0usize)
}

/// Ends a cube that has no queries.
#[cube]
pub fn own_work(operands: &Operands, table: &Table, reach: &Reach, #[comptime] spec: Spec) -> Work {
    let (shape, slices) = comptime![(spec.shape, spec.slices())];
    let cascade = operands.role == comptime![Role::Cascade as u32];
    // A span's last tiles have the most keys, so they start first.
    let mut tile = (CUBE_COUNT_Y as usize).saturating_sub(CUBE_POS_Y as usize + 1);
    let number = span_of(table, operands.spans, tile, spec);
    let span = span_entry(table, number);
    let (mut first_row, rows) = (span.extract(0usize) as usize, span.extract(1usize) as usize);
    let left_out = (operands.role == comptime![Role::Rest as u32]) & (rows == 1);
    let mut count = select(left_out, 0usize, rows * shape.group);
    let entry = row_entry(table, select(rows == 0, 0usize, first_row));
    let (mut origin, mut pages) = (entry.extract(1usize) as usize, table_start(entry, reach));
    if cascade {
        let opening = opening_entry(table, operands.spans, own_opening(operands));
        let positions = opening.extract(1usize) as usize;
        first_row = 0;
        count = select(positions == 0, 0usize, operands.capacity * shape.group);
        tile %= max(CUBE_COUNT_Y as usize / OPENINGS, 1usize);
        origin = positions - 1;
        pages = opening.extract(0usize) as usize;
    } else {
        tile -= first_tile(span, number, spec);
    }
    let first_query = tile * comptime![spec.queries()];
    if first_query >= count {
        terminate!();
    }
    let across = CUBE_POS_X as usize;
    let (kv_head, split) =
        (across / slices % shape.kv_heads, across / comptime![slices * shape.kv_heads]);
    let last = span_last(table, first_row, origin, shape);
    // In a cascade, every query stands at the opening's last position.
    let placed = select(cascade, 1usize, count);
    let earliest = origin + min(first_query, placed - 1) / shape.group;
    let latest = origin + (min(first_query + comptime![spec.queries()], placed) - 1) / shape.group;
    // A page behind the window may hold anything, so no tile starts before the first visible one.
    let aligned = comptime![spec.keys.min(PAGE)];
    Work {
        kv_head,
        from: across % slices * comptime![spec.slice()],
        split,
        first_row,
        origin,
        last,
        pages,
        count,
        first_query,
        placed,
        query_row: (kv_head * operands.capacity + first_row) * shape.group,
        start: first_visible(earliest, reach) / aligned * aligned + split * spec.keys,
        leap: operands.splits * spec.keys,
        end: last_visible(latest, last, reach, shape) + 1,
        shared_low: first_visible(latest, reach),
        shared_end: last_visible(earliest, last, reach, shape) + 1,
    }
}

#[cube]
fn plane_query(work: &Work) -> usize {
    work.first_query + UNIT_POS as usize / 32 * 16
}

#[cube]
pub fn begin_softmax(work: &Work, reach: &Reach, #[comptime] spec: Spec) -> Softmax {
    softmax::begin(
        work.origin,
        work.last,
        plane_query(work),
        work.placed,
        reach,
        2usize,
        spec.shape,
    )
}

/// Whether some query is blind to some key of the tile at `first`.
#[cube]
pub fn is_masked(work: &Work, first: usize, #[comptime] spec: Spec) -> bool {
    (first < work.shared_low) | (first + spec.keys > work.shared_end)
}

/// The plane's queries: every four words are the left side of a product over 16 columns.
#[cube]
pub fn load_queries(operands: &Operands, work: &Work, #[comptime] spec: Spec) -> Array<u32> {
    let (lane, row_words) = (UNIT_POS as usize % 32, comptime![spec.shape.padded() / 2]);
    let mut words = Array::<u32>::new(comptime![row_words / 2]);
    #[unroll]
    for i in 0..comptime![if spec.shares_queries() { 0 } else { row_words / 2 }] {
        let query = min(plane_query(work) + comptime![i % 2 * 8] + lane / 4, work.count - 1);
        words[i] = operands.query_words
            [(work.query_row + query) * row_words + lane % 4 + comptime![i / 2 * 4]];
    }
    words
}

#[cube]
pub fn write_out(
    operands: &Operands,
    table: &Table,
    work: &Work,
    softmax: &Softmax,
    sums: &Array<f32>,
    partial: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    let (shape, lane) = (comptime![spec.shape], UNIT_POS as usize % 32);
    let splits = operands.before + operands.splits;
    let (first_column, whole) =
        (work.from + lane % 4 * 2, comptime![spec.slices() * spec.slice() == shape.value_size]);
    #[unroll]
    for side in 0..2usize {
        let query = plane_query(work) + comptime![8 * side] + lane / 4;
        let (row, number) = (
            work.first_row + query / shape.group,
            work.kv_head * shape.group + query % shape.group,
        );
        let (peak, total) = (softmax.reference[side], softmax::total(softmax, side));
        let mut kept = query < work.count;
        if kept & (own_opening(operands) != 0) {
            kept = row_opening(table, row) == own_opening(operands);
        }
        if kept {
            if splits == 1 {
                let factor = 1.0f32 / with_sink(total, peak, &operands.constants, number, shape);
                #[unroll]
                for i in 0..comptime![spec.slice() / 4] {
                    let column = first_column + comptime![i / 2 * 8 + i % 2];
                    if whole.runtime() | (column < shape.value_size) {
                        let sum = sums[comptime![i / 2 * 4 + 2 * side + i % 2]];
                        put(sink, row, number * shape.value_size + column, sum * factor);
                    }
                }
            } else {
                let slot = split_slot(row, number, operands.before + work.split, splits, shape);
                if first_column == 0 {
                    partial[slot] = peak;
                    partial[slot + 1] = total;
                }
                #[unroll]
                for i in 0..comptime![spec.slice() / 4] {
                    let column = first_column + comptime![i / 2 * 8 + i % 2];
                    if whole.runtime() | (column < shape.value_size) {
                        partial[slot + 2 + column] = sums[comptime![i / 2 * 4 + 2 * side + i % 2]];
                    }
                }
            }
        }
    }
}
