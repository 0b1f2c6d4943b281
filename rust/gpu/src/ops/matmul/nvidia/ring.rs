//! Keeps several steps of a plane's weights on their way from memory, in shared memory.
//!
//! A product of few tokens reads at the memory's rate only with some 40 KiB in flight for each core,
//! which registers have no room for. Each plane has a ring of its own, so no barrier is needed. A slot
//! holds a step of the plane's tiles: first their wide planes as [tile, plane, seat], then the *strips*, which are
//! the quads that hold the step's part of the other planes, as [tile, strip, quad].
//!
//! One instruction copies 32 quads of strips. With a word for each lane and plane, a product with
//! experts took a third longer.

use std::ops::RangeInclusive;

use cubecl::prelude::*;

use crate::device::hardware::{Hardware, Level};
use crate::ops::common::Quad;
use crate::ops::common::ptx::{EVICT_FIRST, kept};
use crate::ops::matmul::batch::Batch;
use crate::weights::layout::{Layout, TILE};
use crate::weights::reader::{self, Matrix};

/// More slots gain nothing.
pub const MOST_SLOTS: usize = 4;
/// Tiles of up to so many tokens are taken only where a weight has few readers, which run together.
const ONCE_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    layout: Layout,
    /// 2 or 4.
    tiles: usize,
    pub slots: usize,
    /// No other cube reads these weights later, so the L2 cache evicts them first.
    pub once: bool,
    /// See [`request_strips`].
    pub strips_ahead: bool,
}

/// A narrow plane, or that of the blocks.
#[derive(Clone, Copy, Debug)]
struct Strip {
    /// The plane starts at this byte of a tile, times the tile's chunks.
    at: usize,
    /// A row has an item of `width` bits for every `chunks` chunks.
    width: usize,
    chunks: usize,
    /// Quads before it in the tile's strips.
    first: usize,
}

impl Strip {
    fn quads(&self) -> usize {
        (self.width * 4usize.div_ceil(self.chunks)).div_ceil(16)
    }

    /// 1 where the same quads serve two steps, and else 0.
    fn halvings(&self) -> usize {
        usize::from(16 * self.quads() * self.chunks > 4 * self.width)
    }
}

fn strips(layout: Layout) -> Vec<Strip> {
    let narrow = layout.narrow_planes().into_iter().map(|plane| (plane.at, plane.width, 1));
    let block = (layout.bits(), layout.block_bits(), layout.chunks_per_block());
    let mut end = 0;
    let place = |(at, width, chunks)| {
        let strip = Strip { at, width, chunks, first: end };
        end += strip.quads();
        strip
    };
    narrow.chain((block.1 > 0).then_some(block)).map(place).collect()
}

impl Ring {
    /// Whether rows of so many chunks are read once, and each of their planes is whole quads.
    fn suits(layout: Layout, chunks: usize) -> bool {
        let whole = |strip: &Strip| (chunks / strip.chunks * strip.width).is_multiple_of(16);
        layout.passes() == 1 && strips(layout).iter().all(whole)
    }

    /// The longest that fits `bytes`. It has no slots if those would be too few, or the rows do not suit.
    pub fn within(
        bytes: usize,
        slots: RangeInclusive<usize>,
        tiles: usize,
        layout: Layout,
        chunks: usize,
    ) -> Self {
        let one = Self { layout, tiles, slots: 1, once: false, strips_ahead: false };
        let most = (bytes / one.bytes()).min(*slots.end());
        Self {
            slots: if slots.contains(&most) && Self::suits(layout, chunks) { most } else { 0 },
            ..one
        }
    }

    /// For cubes of so many tokens by so many rows, which read `span` of a row's `chunks`.
    pub fn hinted(
        self,
        hardware: &Hardware,
        (tokens, rows): (usize, usize),
        span: usize,
        chunks: usize,
    ) -> Self {
        let once = self.slots > 0 && tokens <= ONCE_TOKENS;
        let bytes =
            rows / TILE * (4 * self.layout.tile_words(chunks) - 128 * self.wide_planes() * chunks);
        let suits = hardware.level == Level::Wgmma
            && span >= chunks
            && (1..=hardware.tiles.strips_kib << 10).contains(&bytes);
        Self { once, strips_ahead: once && suits, ..self }
    }

    pub fn bytes(&self) -> usize {
        self.slots * self.slot_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.strips_at(self.tiles)
    }

    fn wide_planes(&self) -> usize {
        self.layout.bits() / 128
    }

    fn strip_quads(&self) -> usize {
        strips(self.layout).iter().map(Strip::quads).sum()
    }

    /// The byte of a slot at which a tile's wide plane starts, and likewise its strips.
    fn plane_at(&self, side: usize, plane: usize) -> usize {
        512 * (side * self.wide_planes() + plane)
    }

    fn strips_at(&self, side: usize) -> usize {
        self.plane_at(self.tiles, 0) + 16 * side * self.strip_quads()
    }
}

/// A lane's quad of the strips: at a step it is `first + (step >> halvings) * stride`, up to `last`.
#[derive(CubeType)]
struct Walk {
    first: usize,
    halvings: usize,
    stride: usize,
    last: usize,
}

/// What a lane copies and reads of rows `16 * pair..`.
#[derive(CubeType)]
pub struct Feed {
    /// Its quad of the first step in each tile; where rows are ragged, of the first chunk.
    rows: Array<usize>,
    walks: Sequence<Walk>,
    /// Addresses in the first slot: where it writes a wide plane and the strips, and where it reads them.
    to_wide: u32,
    to_strips: u32,
    from_wide: u32,
    from_strips: Array<u32>,
}

#[cube]
fn kept_index(index: usize) -> usize {
    kept(index as u32) as usize
}

/// For the ring at the address `at`.
#[cube]
pub fn feed(batch: &Batch, expert: usize, pair: usize, at: u32, #[comptime] ring: Ring) -> Feed {
    let (lane, each) = (UNIT_POS as usize % 32, comptime![ring.strip_quads()]);
    let (mut starts, mut rows) = (Array::<usize>::new(ring.tiles), Array::<usize>::new(ring.tiles));
    #[unroll]
    for side in 0..ring.tiles {
        let tile = expert * batch.tiles + min(2 * pair + side, batch.tiles - 1);
        starts[side] = reader::tile_start(tile, batch.chunks, ring.layout) / 4;
        rows[side] = kept_index(
            starts[side] + lane % comptime![if ring.layout.is_ragged() { TILE } else { 32 }],
        );
    }
    let mut walks = Sequence::<Walk>::new();
    #[unroll]
    for round in 0..comptime![(ring.tiles * each).div_ceil(32)] {
        let quad = comptime![32 * round] + lane;
        let (mut start, mut own) = (starts[0usize], quad);
        #[unroll]
        for side in 1..ring.tiles {
            start = select(quad < comptime![side * each], start, starts[side]);
            own = select(quad < comptime![side * each], own, quad - comptime![side * each]);
        }
        let (mut first, mut last) = (0usize.runtime(), 0usize.runtime());
        let (mut halvings, mut stride) = (0usize.runtime(), 0usize.runtime());
        #[unroll]
        for i in 0..comptime![strips(ring.layout).len()] {
            let strip = comptime![strips(ring.layout)[i]];
            let (plane, here) = (start + batch.chunks * strip.at / 16, own >= strip.first);
            first = select(here, plane + own - strip.first, first);
            last = select(here, plane + batch.chunks / strip.chunks * strip.width / 16 - 1, last);
            halvings = select(here, comptime![strip.halvings()].runtime(), halvings);
            stride = select(here, comptime![strip.quads()].runtime(), stride);
        }
        if comptime![ring.layout.is_ragged()] {
            last = kept_index(last);
        } else {
            halvings = kept_index(halvings);
        }
        walks.push(Walk { first: kept_index(first), halvings, stride: kept_index(stride), last });
    }
    let (lane, count) = (UNIT_POS % 32, comptime![strips(ring.layout).len()]);
    let mut from_strips = Array::<u32>::new(comptime![count.max(1)]);
    #[unroll]
    for i in 0..count {
        let strip = comptime![strips(ring.layout)[i]];
        let item = lane % 4 / comptime![strip.chunks as u32] * 8 + lane / 4;
        from_strips[i] = kept(at + 4 * (item / comptime![32 / strip.width as u32]));
    }
    Feed {
        rows,
        walks,
        to_wide: kept(at + 16 * seat(lane % 8, lane / 8)),
        to_strips: kept(at + 16 * lane),
        from_wide: kept(at + 16 * seat(lane / 4, lane % 4)),
        from_strips,
    }
}

/// The place that a row's chunk of a step has in a wide plane of a slot. Eight rows of one chunk are
/// written together, and four chunks of two rows are read together; neither meets a bank twice.
#[cube]
fn seat(row: u32, chunk: u32) -> u32 {
    8 * chunk + (row ^ (2 * chunk))
}

/// An address of the first slot, moved to another. NVIDIA's assembler (13.0) makes an illegal instruction of a copy
/// with a cache hint whose address is a lane's part plus the plane's, so the sum is hidden from it.
#[cube]
fn in_slot(address: u32, slot: u32, #[comptime] ring: Ring) -> u32 {
    if ring.once { min(address + slot, 1u32 << 30) } else { address + slot }
}

/// Starts the copy of a step to a [slot](slot_of). Every step must be followed by
/// [`commit`], whether or not it was copied. Past a row's end the input is zeros, so any weights will do.
#[cube]
pub fn fill(
    matrix: &Matrix,
    batch: &Batch,
    feed: &Feed,
    step: usize,
    slot: u32,
    #[comptime] ring: Ring,
) {
    // Neighbouring lanes copy neighbouring quads.
    let lane = UNIT_POS % 32;
    let mut chunk = 4 * step;
    if comptime![ring.layout.is_ragged()] {
        chunk = min(chunk + lane as usize / TILE, batch.chunks - 1);
    }
    let (to_wide, to_strips) =
        (in_slot(feed.to_wide, slot, ring), in_slot(feed.to_strips, slot, ring));
    let (policy, hint, operand) = comptime![if ring.once {
        (format!("{EVICT_FIRST};"), ".L2::cache_hint", ", policy")
    } else {
        (String::new(), "", "")
    }];
    #[unroll]
    for i in 0..comptime![ring.tiles * ring.wide_planes()] {
        let (side, plane) = comptime![(i % ring.tiles, i / ring.tiles)];
        let quad = feed.rows[side] + (batch.chunks * plane + chunk) * TILE;
        let offset = comptime![ring.plane_at(side, plane)];
        gpu_asm!(
            "{{ {policy} cp.async.cg.shared.global{hint} [{}+{offset}], [{}], 16{operand}; }}",
            in(_) to_wide, mem_in(_) matrix.quads[quad..].as_ptr(), options(explicit_mem),
        );
    }
    #[unroll]
    for round in 0..feed.walks.len() {
        let walk = &feed.walks[round];
        let mut quad = walk.first + (step >> walk.halvings) * walk.stride;
        if comptime![ring.layout.is_ragged()] {
            quad = min(quad, walk.last);
        }
        let (lanes, offset) = comptime![(
            ring.tiles * ring.strip_quads() - 32 * round,
            ring.strips_at(0) + 512 * round
        )];
        gpu_asm!(
            "{{ {policy} .reg .pred own; setp.lt.u32 own, {}, {lanes}; @own cp.async.cg.shared.global{hint} [{}+{offset}], [{}], 16{operand}; }}",
            in(_) lane, in(_) to_strips, mem_in(_) matrix.quads[quad..].as_ptr(),
            options(explicit_mem),
        );
    }
}

/// Asks the L2 cache for all strips of rows `16 * pair..`, on Hopper. A step has a few bytes of each, and
/// the memory gives those far more quickly in one piece.
#[cube]
pub fn request_strips(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    #[comptime] ring: Ring,
) {
    if ring.strips_ahead {
        let lane = UNIT_POS as usize % 32;
        let tile = expert * batch.tiles + min(2 * pair + lane, batch.tiles - 1);
        let first = reader::tile_start(tile, batch.chunks, ring.layout) / 4
            + batch.chunks * comptime![TILE * ring.wide_planes()];
        let quads = reader::tile_start(tile + 1, batch.chunks, ring.layout) / 4 - first;
        if lane < ring.tiles {
            gpu_asm!(
                "cp.async.bulk.prefetch.L2.global [{}], {};",
                mem_in(_) matrix.quads[first..].as_ptr(), in(_) 16 * quads as u32, options(explicit_mem),
            );
        }
    }
}

#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits for the oldest step, which is `step`, and reads it from `slot` as `load_rows` would have
/// loaded it. The slot is then free.
#[cube]
pub fn take(feed: &Feed, step: usize, slot: u32, raw: &mut Array<u32>, #[comptime] ring: Ring) {
    let younger = comptime![ring.slots - 1];
    gpu_asm!("cp.async.wait_group {younger};");
    sync_plane();
    let (wide, words) = (feed.from_wide + slot, comptime![ring.layout.loaded_words()]);
    #[unroll]
    for side in 0..ring.tiles {
        #[unroll]
        for plane in 0..comptime![ring.wide_planes()] {
            let offset = comptime![ring.plane_at(side, plane)];
            let quad: Quad;
            gpu_asm!("ld.shared.v4.u32 {}, [{}+{offset}];", out(_) quad, in(_) wide);
            #[unroll]
            for i in 0..4usize {
                raw[comptime![side * words + 4 * plane + i]] = quad.extract(i);
            }
        }
        #[unroll]
        for i in 0..comptime![strips(ring.layout).len()] {
            let strip = comptime![strips(ring.layout)[i]];
            // An odd step's items are the second half of a quad that serves two.
            let second = comptime![strip.halvings() * (4 / strip.chunks) * strip.width];
            let word = feed.from_strips[i] + (slot + (step % 2 * second) as u32);
            let offset = comptime![ring.strips_at(side) + 16 * strip.first];
            let loaded: u32;
            gpu_asm!("ld.shared.u32 {}, [{}+{offset}];", out(_) loaded, in(_) word);
            raw[comptime![side * words + 4 * ring.wide_planes() + i]] = loaded;
        }
    }
    sync_plane();
}

/// The bytes from the ring's start to a step's slot.
#[cube]
pub fn slot_of(step: usize, #[comptime] ring: Ring) -> u32 {
    (step % comptime![ring.slots.max(1)] * comptime![ring.slot_bytes()]) as u32
}

#[cfg(test)]
mod tests {
    use cuca_graph::format::FORMATS;

    use super::*;

    #[test]
    fn the_strips_of_two_steps_are_all_that_a_tile_has_beside_its_wide_planes() {
        for layout in FORMATS.iter().map(Layout).filter(|layout| layout.float().is_none()) {
            let quads = strips(layout).into_iter().map(|it| (2 * it.quads()) >> it.halvings());
            let all = 32 * 2 * (layout.bits() / 128) + quads.sum::<usize>();
            assert_eq!(layout.tile_words(8), (4 * all).next_multiple_of(8), "{layout:?}");
            assert!(Ring::suits(layout, 8), "{layout:?}");
        }
    }
}
