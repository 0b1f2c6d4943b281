//! Chooses the blocks that sparse attention reads: it stores the new keys, scores, and picks.
//!
//! A page has its blocks' keys as [eights of columns, slots], so that units with neighbouring blocks
//! read neighbouring quads. The least score that is chosen is found a byte at a time, by counting, so
//! nothing is sorted. A row whose blocks all fit the budget scores none.

use cubecl::prelude::*;
use cuca_graph::{Error, PAGE, Result, Select, Storage};

use super::common::math::{dot, halves_of};
use super::common::overlap::await_previous;
use super::common::rows::{NONE, Sink, Source, Table, put, read, row_entry};
use super::common::{Floats, Quad};
use super::{Pass, Target, buffer, units};
use crate::exec::resident::Scratch;
use crate::weights::reader::pack;

/// The values of a byte.
const BINS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    heads: usize,
    /// Quads of a key.
    eights: usize,
    block: usize,
    budget: usize,
    slots: usize,
    page_quads: usize,
    units: usize,
}

/// The first quad of the key of the block that ends at `position`.
#[cube]
fn key_at(table: &Table, entry: Quad, position: usize, #[comptime] spec: Spec) -> usize {
    let page = table.words[entry.extract(2usize) as usize + position / PAGE];
    page as usize * spec.page_quads + position % PAGE / spec.block
}

/// The blocks that end at or before a row. A padding row has none.
#[cube]
fn whole_blocks(entry: Quad, #[comptime] spec: Spec) -> usize {
    let position = entry.extract(1usize);
    select(position == NONE, 0u32, position + 1u32) as usize / spec.block
}

/// A unit for each quad of a key; the grid is [quads, rows].
#[cube(launch_unchecked)]
pub fn store_blocks(k: &Source, table: &Table, keys: &mut [Quad], #[comptime] spec: Spec) {
    await_previous();
    let (eight, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let entry = row_entry(table, row);
    let position = entry.extract(1usize) as usize;
    if (entry.extract(1usize) != NONE) & ((position + 1) % spec.block == 0) & (eight < spec.eights)
    {
        let mut quad = Quad::empty();
        #[unroll]
        for i in 0..4usize {
            let column = 8 * eight + comptime![2 * i];
            quad.insert(i, pack(read(k, row, column), read(k, row, column + 1)));
        }
        keys[key_at(table, entry, position, spec) + eight * spec.slots] = quad;
    }
}

/// A unit for each block; the grid is [blocks, rows from `first` on]. `scores` is [rows, `stride`].
#[cube(launch_unchecked)]
pub fn score_blocks(
    q: &Source,
    table: &Table,
    keys: &[Quad],
    scores: &mut [f32],
    first: usize,
    stride: usize,
    #[comptime] spec: Spec,
) {
    await_previous();
    let row = first + CUBE_POS_Y as usize;
    let entry = row_entry(table, row);
    let whole = whole_blocks(entry, spec);
    if (whole <= spec.budget) | (CUBE_POS_X as usize * spec.units >= whole) {
        terminate!();
    }
    let fours = comptime![2 * spec.heads * spec.eights];
    let mut queries = Shared::<[Floats]>::new_aligned_slice(fours, 16usize);
    for at in range_stepped(UNIT_POS as usize, fours, spec.units) {
        let mut four = Floats::empty();
        #[unroll]
        for i in 0..4usize {
            four.insert(i, read(q, row, 4 * at + i));
        }
        queries[at] = four;
    }
    sync_cube();
    let block = ABSOLUTE_POS_X as usize;
    if block < whole {
        let start = key_at(table, entry, (block + 1) * spec.block - 1, spec);
        let mut sums = Array::<f32>::new(spec.heads);
        #[unroll]
        for head in 0..spec.heads {
            sums[head] = 0.0f32;
        }
        for eight in 0..spec.eights {
            let key = keys[start + eight * spec.slots];
            #[unroll]
            for i in 0..comptime![2 * spec.heads] {
                let (head, half) = comptime![(i / 2, i % 2)];
                let query = queries[2 * eight + comptime![2 * head * spec.eights + half]];
                sums[head] = dot(query, Floats::cast_from(halves_of(key, half)), sums[head]);
            }
        }
        let mut score = 0.0f32;
        #[unroll]
        for head in 0..spec.heads {
            score += select(sums[head] > 0.0f32, sums[head], 0.0f32);
        }
        scores[CUBE_POS_Y as usize * stride + block] = score;
    }
}

/// The bits of the least score that is chosen, and how many of the blocks with that score are.
/// No score is negative, so their bits order as they do.
#[cube]
fn threshold(scores: &[u32], start: usize, whole: usize, #[comptime] spec: Spec) -> (u32, u32) {
    let unit = UNIT_POS as usize;
    let counts = Shared::<[Atomic<u32>]>::new_slice(BINS);
    let mut totals = Shared::<[u32]>::new_slice(BINS);
    let mut found = 0u32.runtime();
    let mut wanted = comptime![spec.budget as u32].runtime();
    for round in 0..4u32 {
        let shift = 24u32 - 8u32 * round;
        for bin in range_stepped(unit, BINS, spec.units) {
            counts[bin].store(0u32);
        }
        sync_cube();
        for block in range_stepped(unit, whole, spec.units) {
            let bits = scores[start + block] >> shift;
            if (bits >> 8u32) == found {
                counts[(bits & 255u32) as usize].fetch_add(1u32);
            }
        }
        sync_cube();
        for bin in range_stepped(unit, BINS, spec.units) {
            totals[bin] = counts[bin].load();
        }
        sync_cube();
        let mut above = 0u32.runtime();
        let mut byte = 0u32.runtime();
        let mut taken = 0u32.runtime();
        for back in 0..BINS {
            let bin = comptime![BINS - 1] - back;
            byte = select(above < wanted, bin as u32, byte);
            taken = select(above < wanted, above, taken);
            above += totals[bin];
        }
        found = (found << 8u32) | byte;
        wanted -= taken;
    }
    (found, wanted)
}

/// A cube for each row from `first` on. Each unit lists the chosen of its own run of blocks.
#[cube(launch_unchecked)]
pub fn choose_blocks(
    scores: &[u32],
    table: &Table,
    sink: &mut Sink,
    first: usize,
    stride: usize,
    #[comptime] spec: Spec,
) {
    await_previous();
    let (unit, row) = (UNIT_POS as usize, first + CUBE_POS_X as usize);
    let (whole, start) = (whole_blocks(row_entry(table, row), spec), CUBE_POS_X as usize * stride);
    if whole <= spec.budget {
        for block in range_stepped(unit, spec.budget, spec.units) {
            put(sink, row, block, f32::cast_from(block as u32));
        }
        terminate!();
    }
    let (least, wanted) = threshold(scores, start, whole, spec);
    let each = (whole + comptime![spec.units - 1]) / spec.units;
    let (from, to) = (min(unit * each, whole), min(unit * each + each, whole));
    let mut own_better = 0u32.runtime();
    let mut own_ties = 0u32.runtime();
    for block in from..to {
        own_better += select(scores[start + block] > least, 1u32, 0u32);
        own_ties += select(scores[start + block] == least, 1u32, 0u32);
    }
    let mut counts = Shared::<[u32]>::new_slice(comptime![2 * spec.units]);
    counts[2 * unit] = own_better;
    counts[2 * unit + 1] = own_ties;
    sync_cube();
    let mut better = 0u32.runtime();
    let mut ties = 0u32.runtime();
    for before in 0..unit {
        better += counts[2 * before];
        ties += counts[2 * before + 1];
    }
    for block in from..to {
        let bits = scores[start + block];
        if (bits > least) | ((bits == least) & (ties < wanted)) {
            put(sink, row, (better + min(ties, wanted)) as usize, f32::cast_from(block as u32));
        }
        better += select(bits > least, 1u32, 0u32);
        ties += select(bits == least, 1u32, 0u32);
    }
}

impl Pass<'_> {
    pub fn select(&self, op: &Select, out: &Target) -> Result<()> {
        if 4 * op.q.width > self.hardware.shared_bytes {
            let width = op.q.width;
            return Err(Error::Device(format!(
                "an indexer's {width} columns of queries exceed this device's shared memory"
            )));
        }
        let spec = Spec {
            heads: op.q.width / op.k.width,
            eights: op.k.width / 8,
            block: op.block,
            budget: op.budget,
            slots: op.slots(),
            page_quads: self.model.graph.caches[op.cache].page_bytes()[0] / 16,
            units: self.hardware.block(256).units,
        };
        let (keys, dim) = (&self.model.caches[&Storage::Cached(op.cache)][0], units(spec.units));
        let cubes = [spec.eights.div_ceil(self.hardware.lanes), self.count, 1];
        // SAFETY: see the note in `ops`. `Graph::check` has made sure that a page holds its slots.
        self.launch("store blocks", 0, cubes, |grid| unsafe {
            let (k, dim) = (self.source(Some(op.k)), units(self.hardware.lanes));
            store_blocks::launch_unchecked(
                self.client,
                grid,
                dim,
                k,
                self.table(),
                buffer(keys),
                spec,
            );
        });
        let blocks = (self.shape.depth / op.block).max(1);
        let room = Select::room(self.count, blocks);
        let scores = self.model.scratch(Scratch::BlockScores, 4 * room)?;
        for first in (0..self.count).step_by(room / blocks) {
            let rows = (room / blocks).min(self.count - first);
            if blocks > op.budget {
                let cubes = [blocks.div_ceil(spec.units), rows, 1];
                // SAFETY: see the note in `ops`. No row has more blocks than the step's depth allows.
                self.launch("score blocks", 0, cubes, |grid| unsafe {
                    score_blocks::launch_unchecked(
                        self.client,
                        grid,
                        dim,
                        self.source(Some(op.q)),
                        self.table(),
                        buffer(keys),
                        buffer(&scores),
                        first,
                        blocks,
                        spec,
                    );
                });
            }
            // SAFETY: as above.
            self.launch("choose blocks", 0, [rows, 1, 1], |grid| unsafe {
                choose_blocks::launch_unchecked(
                    self.client,
                    grid,
                    dim,
                    buffer(&scores),
                    self.table(),
                    self.sink(out),
                    first,
                    blocks,
                    spec,
                );
            });
        }
        Ok(())
    }
}
