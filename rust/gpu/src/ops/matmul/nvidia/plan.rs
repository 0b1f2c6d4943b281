//! Chooses the kernel and the splits for a product of up to 256 tokens on Hopper, by estimating each
//! candidate's time.
//!
//! Such a product has too few tiles to fill the card. It can be cut along its tokens, which unpacks each
//! weight again, or along its columns, which takes a second kernel to sum. Which is less depends on the shape.

use serde::Deserialize;

use super::mma_small_batch::TOKENS;
use super::spread::{Run, runs};
use crate::device::hardware::{Hardware, Level};
use crate::device::tiles::WarpgroupTile;
use crate::ops::matmul::splits::PRODUCT_SPLITS;
use crate::ops::matmul::tiling::Tiled;
use crate::weights::Product;

const MOST_TOKENS: usize = 256;
/// The most floats in all splits' results, which the footprint leaves room for.
const MOST_PARTS: usize = 4 << 20;
/// Bytes a cycle: for a core from the L2 cache and from memory, and for `sum_splits`.
const CACHE_RATE: usize = 40;
const MEMORY_RATE: usize = 12;
const SUM_RATE: usize = 2500;
/// Cycles for each token of a warpgroup: added to a step's share of the core, added to a step's length,
/// and to write it out.
const TOKEN_ISSUE: usize = 3;
const TOKEN_LATENCY: usize = 7;
const TOKEN_OUT: usize = 17;

/// In cycles of a core. A *step* is 128 columns, and each of a core's four quarters runs a plane of it.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Costs {
    /// A plane's step in `wgmma` without its products, and the least that a step lasts.
    unpack: usize,
    latency: usize,
    /// The launch of `sum_splits`.
    sum: usize,
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub kernel: Tiled,
    /// Chunks for each split.
    pub span: usize,
}

struct Work {
    tokens: usize,
    rows: usize,
    chunks: usize,
    passes: usize,
    bytes: usize,
    cores: usize,
    costs: Costs,
}

impl Work {
    fn steps(&self, chunks: usize) -> usize {
        self.passes * chunks.div_ceil(4)
    }

    fn reading(&self) -> usize {
        self.bytes / (MEMORY_RATE * self.cores)
    }

    /// The weights of 16 rows in a step.
    fn plane_bytes(&self) -> usize {
        64 * self.bytes / (self.rows * self.chunks)
    }

    /// In tiles of so many tokens. A core reads all the columns of one.
    fn small_batch(&self, hardware: &Hardware, product: &Product, tokens: usize) -> usize {
        let (chunks, tiles) = (self.chunks, self.tokens.div_ceil(tokens));
        let run = |pieces| Run { pieces, chunks, tokens, across: Some(tiles) }.spread(hardware).1;
        let traffic = 64 * tokens * chunks + tiles * self.bytes / self.cores;
        runs(&product.pieces).map(run).sum::<usize>().max(traffic / CACHE_RATE).max(self.reading())
    }

    fn wgmma(&self, tile: &WarpgroupTile, span: usize) -> usize {
        let (splits, Costs { unpack, latency, sum, .. }) = (self.chunks.div_ceil(span), self.costs);
        let cubes = self.tokens.div_ceil(tile.tokens) * self.rows.div_ceil(64 * tile.groups);
        // All of this is for the busiest core.
        let cubes = (cubes * splits).div_ceil(self.cores);
        let issue = tile.groups * (unpack + TOKEN_ISSUE * tile.tokens);
        let traffic = (256 * tile.tokens + 4 * tile.groups * self.plane_bytes()) / CACHE_RATE;
        let step = (cubes * issue.max(traffic)).max(latency + TOKEN_LATENCY * tile.tokens);
        let summing = sum + 4 * splits * self.tokens * self.rows / SUM_RATE;
        (self.steps(span) * step).max(self.reading())
            + cubes * tile.groups * tile.tokens * TOKEN_OUT
            + if splits > 1 { summing } else { 0 }
    }
}

/// For all `rows` rows of a product without experts.
pub fn plan(hardware: &Hardware, product: &Product, tokens: usize, rows: usize) -> Option<Plan> {
    let (tokens, chunks) = (tokens.next_power_of_two(), product.chunks);
    if hardware.level < Level::Wgmma || tokens > MOST_TOKENS {
        return None;
    }
    let work = Work {
        tokens,
        rows,
        chunks,
        passes: product.passes(),
        bytes: product.pieces.iter().map(|piece| piece.bytes).sum(),
        cores: hardware.cores,
        costs: hardware.tiles.wgmma_costs,
    };
    let span = |splits: usize| chunks.div_ceil(splits).next_multiple_of(4);
    let small = [TOKENS, 2 * TOKENS].into_iter().filter(|&tile| tile <= tokens.max(TOKENS));
    let small = small.map(|tile| {
        let plan = Plan { kernel: Tiled::small_batch(tile), span: span(1) };
        (work.small_batch(hardware, product, tile), plan)
    });
    let most_splits = (MOST_PARTS / (tokens * rows)).clamp(1, PRODUCT_SPLITS);
    let tiles = hardware.tiles.wgmma_narrow.iter().filter(|tile| tile.tokens <= tokens.max(8));
    let tiled = tiles.flat_map(|tile| (1..=most_splits).map(move |splits| (tile, span(splits))));
    let tiled =
        tiled.map(|(tile, span)| (work.wgmma(tile, span), Plan { kernel: tile.into(), span }));
    small.chain(tiled).min_by_key(|(cycles, _)| *cycles).map(|(_, plan)| plan)
}
