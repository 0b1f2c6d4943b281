//! Attention for up to 16 queries of a K/V head, at the speed of memory.
//!
//! Each of 2 to 16 planes takes tiles of 16 or 32 keys in turn, with a softmax of its own, so nothing waits on a
//! barrier until the planes' sums meet at the end. Keys and values go from memory straight into the
//! registers that the matrix instructions read: a product does not care in which order its columns
//! come, so a lane takes 8 neighbouring ones in one load. The next tile loads while this one is
//! multiplied: 64 KiB are on their way to each core. A few more are asked of the L2 cache while the kernel ahead runs.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::softmax::{Softmax, begin, total, weigh};
use crate::ops::attention::cache::{cache_row, quantized_row, store_halves, store_row, widen};
use crate::ops::attention::heads::{
    Heads, KEY, QUERY, Reach, Shape, VALUE, first_visible, head, table_start,
};
use crate::ops::attention::splits::{Role, deliver};
use crate::ops::common::Quad;
use crate::ops::common::overlap::{await_previous, prefetch, prefetch_constants};
use crate::ops::common::ptx::{exp2, mma, quad_of, zeroed};
use crate::ops::common::rows::{
    NONE, Sink, Table, opening_entry, row_entry, row_opening, rows_before, span_entry,
};
use crate::weights::reader::pack;

/// A plane's tiles after its first that it prefetches.
const PREFETCHED: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub shape: Shape,
    pub planes: usize,
    pub keys: usize,
    /// Queries in a cube.
    pub queries: usize,
    /// Every row has cubes of its own, and the grid counts rows, not spans.
    pub single: bool,
}

impl Spec {
    pub fn units(&self) -> usize {
        32 * self.planes
    }

    fn sides(&self) -> usize {
        self.queries.div_ceil(8)
    }

    /// At the end, each query's columns are dealt to so many planes, with so many for a lane.
    fn shares(&self) -> (usize, usize) {
        let columns = self.shape.size.div_ceil(32);
        let each = columns.div_ceil((self.planes / self.queries).max(1));
        (columns.div_ceil(each), each)
    }

    pub fn shared_bytes(&self) -> usize {
        let padded = self.shape.padded();
        self.queries * (self.planes * (4 * padded + 8) + 2 * padded) + 64
    }
}

/// What stores the step's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// Any may be on their way until the kernel ahead has ended.
    Unknown,
    /// The kernel ahead, for this kernel's rows. All before them can be loaded early.
    Ahead,
    /// This kernel, which needs `Spec::single`. A row's cubes store those of its span's earlier rows too.
    Own,
}

/// How a tile's keys or values are dealt to the lanes: `rows` rows each, which `lanes` lanes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Deal {
    values: bool,
    rows: usize,
    lanes: usize,
    /// Loads of 8 columns for each row.
    loads: usize,
}

impl Deal {
    /// Lane `4g + c` has key `g` of every 8, and eight number `c` of every 4.
    fn keys(spec: Spec) -> Self {
        Self {
            values: false,
            rows: spec.keys / 8,
            lanes: 4,
            loads: spec.shape.padded().div_ceil(32),
        }
    }

    /// It has values `2c` and `2c + 1` of every 8, and eight number `g` of every 8.
    fn values(spec: Spec) -> Self {
        Self {
            values: true,
            rows: spec.keys / 4,
            lanes: 8,
            loads: spec.shape.padded().div_ceil(64),
        }
    }
}

/// Starts loading the tile at `first`, for [`halves`]. Rows and columns past the end repeat the
/// last. The cache is read once a step, so these loads ask to be evicted first.
#[cube]
fn load_tile(
    store: &[u32],
    page: u32,
    kv_head: usize,
    first: usize,
    end: usize,
    tile: &mut Array<Quad>,
    #[comptime] deal: Deal,
    #[comptime] spec: Spec,
) {
    let (shape, eights) = comptime![(spec.shape, spec.shape.padded() / 8)];
    let (g, c) = (UNIT_POS as usize % 32 / 4, UNIT_POS as usize % 4);
    #[unroll]
    for r in 0..deal.rows {
        let key =
            if deal.values { 2 * c + comptime![r / 2 * 8 + r % 2] } else { g + comptime![8 * r] };
        let row = cache_row(page, kv_head, min(first + key, end - 1), shape);
        let within = if deal.values { g } else { c };
        #[unroll]
        for i in 0..deal.loads {
            let (at, before) = comptime![(r * deal.loads + i, i * deal.lanes)];
            let own = if comptime![before + deal.lanes <= eights] {
                within
            } else {
                min(within, comptime![eights - before - 1])
            };
            if shape.quantized {
                let ((codes, scales), skip) = (quantized_row(row, shape), comptime![8 * before]);
                let two: Vector<u32, Const<2>>;
                gpu_asm!(
                    "ld.global.cs.v2.u32 {}, [{}+{skip}];",
                    out(_) two, mem_in(_) store[codes + 2 * own..].as_ptr(), options(explicit_mem),
                );
                let mut scale = 0u32;
                if comptime![before % 8 == 0] {
                    scale = store[scales + comptime![before / 8]];
                }
                tile[at] = quad_of(two.extract(0usize), two.extract(1usize), scale, 0u32);
            } else {
                let skip = comptime![16 * before];
                let eight: Quad;
                gpu_asm!(
                    "ld.global.cs.v4.u32 {}, [{}+{skip}];",
                    out(_) eight, mem_in(_) store[4 * (row * eights + own)..].as_ptr(),
                    options(explicit_mem),
                );
                tile[at] = eight;
            }
        }
    }
}

/// Asks the L2 cache for the tile that starts at `row` of the cache, but for a quantized one's scales.
#[cube]
fn prefetch_tile(store: &[u32], row: usize, #[comptime] spec: Spec) {
    let words = comptime![spec.shape.padded() / if spec.shape.quantized { 4 } else { 2 }];
    let bytes = comptime![4 * words * spec.keys];
    let first = if comptime![spec.shape.quantized] {
        quantized_row(row, spec.shape).0
    } else {
        row * words
    };
    #[unroll]
    for round in 0..comptime![bytes.div_ceil(32 * 64)] {
        prefetch::<u32>(&store[first..], comptime![32 * round] + UNIT_POS as usize % 32, bytes);
    }
}

/// Load `i` of the lane's row `r`, as eight halves. A word of scales serves 64 columns, and is kept
/// with the first load of those: a copy of it would have to wait for its arrival.
#[cube]
fn halves(
    tile: &Array<Quad>,
    #[comptime] r: usize,
    #[comptime] i: usize,
    #[comptime] deal: Deal,
    #[comptime] shape: Shape,
) -> Quad {
    let mut loaded = tile[comptime![r * deal.loads + i]];
    if shape.quantized {
        let first = comptime![r * deal.loads + i - i % (8 / deal.lanes)];
        let block = if deal.values { UNIT_POS / 16 % 2 } else { comptime![i as u32 % 2].runtime() };
        loaded.insert(2usize, tile[first].extract(2usize));
        loaded.insert(3usize, 16 * block);
    }
    widen(loaded, shape)
}

/// Word `word` of the eight columns number `4 * i + c` of the lane's query, or 0 where there is none.
#[cube]
fn query_word(
    queries: &[u32],
    #[comptime] side: usize,
    #[comptime] i: usize,
    #[comptime] word: usize,
    #[comptime] spec: Spec,
) -> u32 {
    let mut found = 0u32;
    if comptime![side < spec.sides()] {
        let (lane, eights) = (UNIT_POS as usize % 32, comptime![spec.shape.padded() / 8]);
        let query = min(comptime![8 * side] + lane / 4, comptime![spec.queries - 1]);
        let eight = comptime![4 * i] + lane % 4;
        found = queries[4 * (query * eights + min(eight, comptime![eights - 1])) + word];
        found = select(eight < eights, found, 0u32);
    }
    found
}

#[cube]
fn score(queries: &[u32], keys: &Array<Quad>, #[comptime] spec: Spec) -> Array<f32> {
    let (deal, mut scores) = (comptime![Deal::keys(spec)], zeroed(comptime![spec.keys / 2]));
    #[unroll]
    for i in 0..deal.loads {
        #[unroll]
        for r in 0..deal.rows {
            let eight = halves(keys, r, i, deal, spec.shape);
            #[unroll]
            for half in 0..2usize {
                let (low, high) = comptime![(2 * half, 2 * half + 1)];
                let left = quad_of(
                    query_word(queries, 0usize, i, low, spec),
                    query_word(queries, 1usize, i, low, spec),
                    query_word(queries, 0usize, i, high, spec),
                    query_word(queries, 1usize, i, high, spec),
                );
                mma(left, eight.extract(low), eight.extract(high), &mut scores, comptime![4 * r]);
            }
        }
    }
    scores
}

/// The low halves of two words, or the high ones.
#[cube]
fn interleave(first: u32, second: u32, #[comptime] high: bool) -> u32 {
    let bytes = comptime![if high { "0x7632" } else { "0x5410" }];
    let both: u32;
    gpu_asm!("prmt.b32 {}, {}, {}, {bytes};", out(_) both, in(_) first, in(_) second, options(nomem, pure));
    both
}

/// Adds the values by their weights. The values are the product's left side, which wastes none of it
/// on absent queries. So the sums are [side, load, column of the lane's 8, query `2c` or `2c + 1`].
#[cube]
fn absorb(
    weights: &Array<f32>,
    values: &Array<Quad>,
    sums: &mut Array<f32>,
    #[comptime] spec: Spec,
) {
    let (deal, loads) = comptime![(Deal::values(spec), Deal::values(spec).loads)];
    #[unroll]
    for step in 0..comptime![spec.keys / 16 * loads] {
        let (sixteen, i) = comptime![(step / loads, step % loads)];
        let mut rows = Array::<Quad>::new(4usize);
        #[unroll]
        for r in 0..4usize {
            rows[r] = halves(values, comptime![4 * sixteen + r], i, deal, spec.shape);
        }
        #[unroll]
        for word in 0..4usize {
            let (a, b) = (rows[0usize].extract(word), rows[1usize].extract(word));
            let (c, d) = (rows[2usize].extract(word), rows[3usize].extract(word));
            let left = quad_of(
                interleave(a, b, false),
                interleave(a, b, true),
                interleave(c, d, false),
                interleave(c, d, true),
            );
            #[unroll]
            for side in 0..comptime![spec.sides()] {
                let at = comptime![8 * sixteen + 2 * side];
                let low = pack(weights[at], weights[comptime![at + 1]]);
                let high = pack(weights[comptime![at + 4]], weights[comptime![at + 5]]);
                mma(left, low, high, sums, comptime![16 * (side * loads + i) + 4 * word]);
            }
        }
    }
}

#[cube]
fn fade_sums(softmax: &Softmax, sums: &mut Array<f32>, #[comptime] spec: Spec) {
    let each = comptime![8 * Deal::values(spec).loads];
    #[unroll]
    for i in 0..comptime![2 * spec.sides()] {
        let query = UNIT_POS % 4 * 2 + comptime![i as u32 % 2];
        let fade: f32;
        gpu_asm!(
            "shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
            out(_) fade, in(_) softmax.fade[comptime![i / 2]], in(_) 4 * query, options(nomem),
        );
        #[unroll]
        for column in 0..each {
            sums[comptime![2 * (i / 2 * each + column) + i % 2]] *= fade;
        }
    }
}

/// Leaves a plane's softmax in shared memory: [query, plane, reference and total], and [query, plane, column].
#[cube]
fn publish(
    softmax: &Softmax,
    sums: &Array<f32>,
    states: &mut [f32],
    shared_sums: &mut [f32],
    #[comptime] spec: Spec,
) {
    let (lane, plane) = (UNIT_POS as usize % 32, UNIT_POS as usize / 32);
    let (padded, each) = comptime![(spec.shape.padded(), 8 * Deal::values(spec).loads)];
    #[unroll]
    for side in 0..comptime![spec.sides()] {
        let (query, all) = (comptime![8 * side] + lane / 4, total(softmax, side));
        if (lane % 4 == 0) & (query < spec.queries) {
            states[2 * (query * spec.planes + plane)] = softmax.reference[side];
            states[2 * (query * spec.planes + plane) + 1] = all;
        }
        #[unroll]
        for i in 0..comptime![2 * each] {
            let (odd, own) = comptime![(i / each, i % each)];
            let query = comptime![8 * side + odd] + lane % 4 * 2;
            let eight = comptime![own / 8 * 64] + lane / 4 * 8;
            if (query < spec.queries) & (eight < padded) {
                shared_sums[(query * spec.planes + plane) * padded + eight + comptime![own % 8]] =
                    sums[comptime![2 * (side * each + own) + odd]];
            }
        }
    }
}

/// What each plane's sums weigh in those of a query whose states start at `first`, and its peak and total.
#[cube]
fn plane_weights(
    states: &[f32],
    first: usize,
    #[comptime] planes: usize,
) -> (Array<f32>, f32, f32) {
    let (mut peak, mut total) = (states[2 * first], 0.0f32.runtime());
    let mut weights = Array::<f32>::new(planes);
    #[unroll]
    for plane in 1..planes {
        peak = max(peak, states[2 * (first + plane)]);
    }
    #[unroll]
    for plane in 0..planes {
        weights[plane] = exp2((states[2 * (first + plane)] - peak) * LOG2_E);
        total = fma(weights[plane], states[2 * (first + plane) + 1], total);
    }
    (weights, peak, total)
}

/// The grid is [tiles of queries x K/V heads, splits, spans or rows]. With one split the result is
/// final; else it goes to `partial`, for `merge_splits`.
///
/// `writer` is a [`Writer`], and `role` a `Role`. In a cascade it leaves out each row's opening, which has the last of `all_splits`.
#[cube(launch_unchecked)]
pub fn decode_mma(
    heads: &Heads,
    table: &Table,
    reach: &Reach,
    keys: &mut [u32],
    values: &mut [u32],
    partial: &mut [f32],
    sink: &mut Sink,
    writer: u32,
    role: u32,
    all_splits: usize,
    #[comptime] spec: Spec,
) {
    let (shape, padded) = comptime![(spec.shape, spec.shape.padded())];
    let (key_deal, value_deal) = comptime![(Deal::keys(spec), Deal::values(spec))];
    let (unit, split, splits) = (UNIT_POS as usize, CUBE_POS_Y as usize, CUBE_COUNT_Y as usize);
    prefetch_constants::<f32>(&heads.constants, comptime![shape.head_constant_bytes()]);
    let (mut first_row, mut count) = (CUBE_POS_Z as usize, comptime![shape.group].runtime());
    let lone = role == comptime![Role::Lone as u32];
    if comptime![!spec.single].runtime() | lone {
        let span = span_entry(table, CUBE_POS_Z as usize);
        first_row = span.extract(0usize) as usize;
        count *= select(lone & (span.extract(1usize) > 1), 0usize, span.extract(1usize) as usize);
    }
    let (kv_head, first_query) =
        (CUBE_POS_X as usize % shape.kv_heads, CUBE_POS_X as usize / shape.kv_heads * spec.queries);
    let listed = select(first_query < count, first_row, 0usize);
    let writes = comptime![spec.single].runtime() & (writer == comptime![Writer::Own as u32]);
    let (entry, earlier) =
        (row_entry(table, listed), select(writes, rows_before(table, listed), 0));
    let idle = (first_query >= count) | (entry.extract(1usize) == NONE);
    // One cube's wait is enough to keep the kernels in order, and the others' cores go to the next.
    let stays = CUBE_POS == 0;
    if select(idle, stays, writer == comptime![Writer::Unknown as u32]) {
        await_previous();
    }
    if idle {
        terminate!();
    }
    let (origin, pages) = (entry.extract(1usize) as usize, table_start(entry, reach));
    let own_queries = min(count - first_query, spec.queries);
    let end = origin + (first_query + own_queries - 1) / shape.group + 1;
    let mut low_tile = first_visible(origin + first_query / shape.group, reach) / spec.keys;
    if role == comptime![Role::Cascade as u32] {
        let opening = row_opening(table, first_row);
        if opening != 0 {
            low_tile = opening_entry(table, CUBE_COUNT_Z as usize, opening).extract(1usize)
                as usize
                / spec.keys;
        }
    }
    // Tiles go round the splits first, so that a last, partial round is spread over the cores.
    let start = (low_tile + unit / 32 * splits + split) * spec.keys;
    let leap = splits * comptime![spec.planes * spec.keys];
    let mut key_tile = Array::<Quad>::new(comptime![key_deal.rows * key_deal.loads]);
    let mut value_tile = Array::<Quad>::new(comptime![value_deal.rows * value_deal.loads]);
    // The cube often starts late, so all pages are looked up at once.
    let mut turn_pages = Array::<u32>::new(comptime![PREFETCHED + 1]);
    #[unroll]
    for turn in 0..comptime![PREFETCHED + 1] {
        turn_pages[turn] = table.words[pages + min(start + turn * leap, end - 1) / PAGE];
    }
    let (first_page, mut page) = (turn_pages[0usize], turn_pages[1usize]);
    let own_page = table.words[pages + origin / PAGE];
    let page_before = table.words[pages + (origin - earlier) / PAGE];
    let older = start + spec.keys + earlier <= origin;
    if older {
        load_tile(&*keys, first_page, kv_head, start, end, &mut key_tile, key_deal, spec);
        load_tile(&*values, first_page, kv_head, start, end, &mut value_tile, value_deal, spec);
    }
    #[unroll]
    for turn in 1..comptime![PREFETCHED + 1] {
        let first = min(start + turn * leap, (end - 1) / spec.keys * spec.keys);
        let row = cache_row(turn_pages[turn], kv_head, first, shape);
        prefetch_tile(&*keys, row, spec);
        prefetch_tile(&*values, row, spec);
    }
    // The cube that reads the last tile stores the new keys and values, and then reads them back.
    let stored =
        select(writes & ((origin / spec.keys - low_tile) % splits == split), earlier + 1, 0);
    await_previous();

    if comptime![!spec.single] {
        if !older & (start < end) {
            load_tile(&*keys, first_page, kv_head, start, end, &mut key_tile, key_deal, spec);
            load_tile(&*values, first_page, kv_head, start, end, &mut value_tile, value_deal, spec);
        }
    }
    let mut queries =
        Shared::<[u32]>::new_aligned_slice(comptime![spec.queries * padded / 2], 16usize);
    for job in range_stepped(unit / 32, spec.queries + stored, spec.planes) {
        if job < spec.queries {
            let query = first_query + min(job, own_queries - 1);
            let (token, number) =
                (query / shape.group, kv_head * shape.group + query % shape.group);
            let own = head(heads, first_row + token, number, origin + token, QUERY, shape, 32usize);
            store_halves(&own, &mut queries, job, shape, 32usize);
        } else if spec.single {
            let back = job - spec.queries;
            let (row, position) = (first_row - back, origin - back);
            let value = head(heads, row, kv_head, position, VALUE, shape, 32usize);
            let key = head(heads, row, kv_head, position, KEY, shape, 32usize);
            let its_page = select(back <= origin % PAGE, own_page, page_before);
            let at = cache_row(its_page, kv_head, position, shape);
            store_row(&key, keys, at, shape, 32usize);
            store_row(&value, values, at, shape, 32usize);
        }
    }
    sync_cube();
    if spec.single {
        if !older & (start < end) {
            load_tile(&*keys, first_page, kv_head, start, end, &mut key_tile, key_deal, spec);
            load_tile(&*values, first_page, kv_head, start, end, &mut value_tile, value_deal, spec);
        }
    }

    let (sides, last_query) = (comptime![spec.sides()], first_query + own_queries);
    let mut softmax = begin(origin, 0usize, first_query, last_query, reach, sides, shape);
    let mut sums = zeroed(comptime![16 * sides * value_deal.loads]);
    for first in range_stepped(start, end, leap) {
        let next = first + leap;
        let mut scores = score(&queries, &key_tile, spec);
        if next < end {
            load_tile(&*keys, page, kv_head, next, end, &mut key_tile, key_deal, spec);
        }
        if weigh(&mut softmax, &mut scores, first, true, spec.keys) {
            fade_sums(&softmax, &mut sums, spec);
        }
        absorb(&scores, &value_tile, &mut sums, spec);
        if next < end {
            load_tile(&*values, page, kv_head, next, end, &mut value_tile, value_deal, spec);
        }
        page = table.words[pages + min(next + leap, end - 1) / PAGE];
    }

    let slots = comptime![spec.queries * spec.planes];
    let mut states = Shared::<[f32]>::new_slice(comptime![2 * slots]);
    let mut shared_sums = Shared::<[f32]>::new_aligned_slice(comptime![slots * padded], 16usize);
    publish(&softmax, &sums, &mut states, &mut shared_sums, spec);
    sync_cube();
    let (shares, each) = comptime![spec.shares()];
    for job in range_stepped(unit / 32, own_queries * shares, spec.planes) {
        let (own, first_column) = (job / shares, job % shares * comptime![32 * each] + unit % 32);
        let query = first_query + own;
        let (row, number) =
            (first_row + query / shape.group, kv_head * shape.group + query % shape.group);
        let place = select(lone, CUBE_POS_Z as usize, row);
        let (weights, peak, total) = plane_weights(&states, own * spec.planes, spec.planes);
        let mut merged = zeroed(each);
        #[unroll]
        for i in 0..comptime![each * spec.planes] {
            let (at, plane) = comptime![(i % each, i / each)];
            let column = min(first_column + comptime![32 * at], comptime![shape.size - 1]);
            let sum = shared_sums[(own * spec.planes + plane) * padded + column];
            merged[at] = fma(weights[plane], sum, merged[at]);
        }
        #[unroll]
        for i in 0..each {
            let column = first_column + comptime![32 * i];
            if column < shape.size {
                deliver(
                    (peak, total, merged[i]),
                    row,
                    place,
                    all_splits,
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
}
