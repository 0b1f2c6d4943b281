//! Chooses how a product is cut into cubes, from the device's properties and the product's shape.
//!
//! A choice depends on the number of tokens only through its next power of two, so the warm-up at
//! load meets every kernel that a request can.

use super::dp4a_small_batch;
use super::nvidia::ring::{MOST_SLOTS, Ring};
use super::nvidia::spread::Run;
use super::nvidia::{mma_pipelined, mma_small_batch, wgmma};
use super::prepare::Arrangement;
use super::splits::PRODUCT_SPLITS;
use super::{gemm, gemm_int8};
use crate::device::hardware::{Hardware, Level};
use crate::device::tiles::{PlaneTile, WarpgroupTile};
use crate::weights::layout::{Layout, TILE};
use crate::weights::{Piece, Product};

/// A product with more outputs is not split: its partial sums would cost more than it gains.
const SPLIT_OUTPUTS: usize = 1 << 20;

/// Planes of `dp4a_small_batch` that a core surely has registers for at once.
const DP4A_PLANES: usize = 32;
/// Rows of so many steps are shared by at least 4 of them.
const DP4A_LONG_STEPS: usize = 32;
/// The most tokens in a tile of `dp4a_small_batch`. Two such tiles are as quick as one of twice the size.
const DP4A_TILE: usize = 4;

/// Whether a small F32 matrix, such as a router, is sooner read again for each of a few tokens than
/// multiplied in three passes.
pub fn is_slight(hardware: &Hardware, product: &Product, tokens: usize) -> bool {
    let bytes: usize = product.pieces.iter().map(|piece| piece.bytes).sum();
    let tokens = tokens.next_power_of_two();
    product.pieces.iter().all(|piece| piece.layout.passes() > 1)
        && tokens <= 32
        && tokens * bytes <= hardware.cores << 18
}

/// A kernel for many tokens.
#[derive(Clone, Copy)]
pub enum Tiled {
    Dp4aSmallBatch(dp4a_small_batch::Spec),
    Gemm(gemm::Spec),
    GemmInt8(gemm_int8::Spec),
    MmaSmallBatch(mma_small_batch::Spec),
    MmaPipelined(mma_pipelined::Spec),
    Wgmma(wgmma::Spec),
}

impl Tiled {
    /// Before it is [spread](Self::spread).
    pub fn small_batch(tokens: usize) -> Self {
        let (teams, planes, pairs) = (1, 1, 1);
        Self::MmaSmallBatch(mma_small_batch::Spec {
            tokens,
            teams,
            planes,
            pairs,
            ring: 0,
            gate: None,
        })
    }

    /// The tokens and the rows of a cube.
    pub fn tile(&self) -> (usize, usize) {
        match self {
            Self::Gemm(spec) => (spec.tiling.tokens, spec.tiling.rows),
            Self::GemmInt8(spec) => (spec.tokens, spec.units()),
            Self::Dp4aSmallBatch(spec) => (spec.tokens, dp4a_small_batch::TILES * TILE),
            Self::MmaSmallBatch(spec) => (spec.tokens, spec.rows()),
            Self::MmaPipelined(spec) => (spec.tokens, spec.rows()),
            Self::Wgmma(spec) => (spec.tokens, spec.rows()),
        }
    }

    /// How its planes get weights of this layout. A kernel without rings has one of no slots.
    pub fn ring(&self, layout: Layout, chunks: usize) -> Ring {
        match self {
            Self::MmaSmallBatch(spec) => {
                Ring::within(spec.ring, 1..=MOST_SLOTS, 2 * spec.pairs, layout, chunks)
            }
            Self::Wgmma(spec) => Ring::within(spec.ring, 2..=MOST_SLOTS, 2, layout, chunks),
            _ => Ring::within(0, 1..=1, 2, layout, chunks),
        }
    }

    /// If its input is rounded to 8 bits by `round_rows`: the tokens in a tile of that.
    pub fn rounded_tokens(&self) -> Option<usize> {
        match self {
            Self::Dp4aSmallBatch(spec) => Some(spec.tokens),
            Self::GemmInt8(_) => Some(gemm_int8::ROUNDED_TOKENS),
            _ => None,
        }
    }

    /// Otherwise, how `prepare` lays it out.
    pub fn arrangement(&self) -> Arrangement {
        match self {
            Self::Gemm(_) | Self::GemmInt8(_) | Self::Dp4aSmallBatch(_) => Arrangement::Rows,
            Self::MmaSmallBatch(_) => Arrangement::Lanes,
            Self::MmaPipelined(_) | Self::Wgmma(_) => Arrangement::Swizzled,
        }
    }

    /// Fits a kernel to the pieces of a launch, for `tokens` tokens or else for experts: with few tokens, enough
    /// planes share each row to fill the device.
    pub fn spread(
        self,
        hardware: &Hardware,
        pieces: &[Piece],
        chunks: usize,
        tokens: Option<usize>,
    ) -> Self {
        let across = |tile: usize| tokens.map(|tokens| tokens.next_power_of_two().div_ceil(tile));
        match self {
            Self::MmaSmallBatch(mma_small_batch::Spec { tokens, .. }) => {
                let run = Run { pieces, chunks, tokens, across: across(tokens) };
                Self::MmaSmallBatch(run.spread(hardware).0)
            }
            Self::Dp4aSmallBatch(spec) => {
                let matrices = across(2 * DP4A_TILE).unwrap_or(pieces[0].experts);
                let cubes = matrices * pieces[0].tiles.div_ceil(dp4a_small_batch::TILES);
                let steps = chunks.div_ceil(hardware.lanes / TILE);
                // Cubes that last long leave much of the device idle in their last wave.
                let fewest = if steps >= DP4A_LONG_STEPS { 4 } else { 2 };
                let wanted = (DP4A_PLANES * hardware.cores / cubes).max(fewest).min(steps);
                let planes = [16, 8, 4].into_iter().find(|&planes| planes <= wanted).unwrap_or(2);
                let block = hardware.block(hardware.lanes * planes);
                Self::Dp4aSmallBatch(dp4a_small_batch::Spec { block, ..spec })
            }
            _ => self,
        }
    }

    /// For `groups` experts of `rows` rows, each multiplied by about `tokens` tokens.
    pub fn grouped(
        hardware: &Hardware,
        quantized: bool,
        tokens: usize,
        rows: usize,
        groups: usize,
    ) -> Self {
        let hopper = hardware.level == Level::Wgmma;
        if hopper && tokens <= hardware.tiles.small_experts {
            return Self::small_batch(tokens.next_power_of_two().max(mma_small_batch::TOKENS));
        }
        let holds = |tile: &&WarpgroupTile| hopper && tile.tokens >= tokens;
        let narrowest = hardware.tiles.wgmma_grouped.iter().find(holds);
        narrowest
            .map_or_else(|| Self::choose(hardware, quantized, tokens, rows, groups), Self::from)
    }

    /// For `groups` matrices of `rows` rows, each multiplied by about `tokens` tokens: the largest
    /// tile that fills the device.
    pub fn choose(
        hardware: &Hardware,
        quantized: bool,
        tokens: usize,
        rows: usize,
        groups: usize,
    ) -> Self {
        let tokens = tokens.next_power_of_two();
        let in_bytes = quantized && !hardware.emulates_dots;
        let choices = choices(hardware, in_bytes, tokens);
        if hardware.level >= Level::Mma && tokens <= mma_small_batch::TOKENS {
            return Self::small_batch(mma_small_batch::TOKENS);
        }
        if in_bytes && tokens <= if hardware.matrix_unit.is_some() { 8 } else { 32 } {
            let (block, tokens) = (hardware.block(1), tokens.clamp(2, DP4A_TILE));
            return Self::Dp4aSmallBatch(dp4a_small_batch::Spec { block, tokens, gate: None });
        }
        let suits = |choice: &&Self| {
            let (tile_tokens, tile_rows) = choice.tile();
            let cubes = groups * tokens.div_ceil(tile_tokens) * rows.div_ceil(tile_rows);
            // A core holds only one of the widest portable tiles, which pays only over many waves.
            let alone = matches!(choice, Self::Gemm(_)) && tile_rows > 128;
            tile_tokens <= tokens.max(32)
                && 10 * cubes >= hardware.cores * if alone { 40 } else { 7 }
        };
        let choice = *choices.iter().find(suits).unwrap_or(&choices[choices.len() - 1]);
        if groups == 1 && tokens <= 32 { choice.evened(hardware, rows) } else { choice }
    }

    /// A tall portable tile with a plane less, if the busiest core then has fewer of the `rows`.
    fn evened(self, hardware: &Hardware, rows: usize) -> Self {
        let Self::Gemm(mut spec) = self else { return self };
        let busiest = |tile: usize| rows.div_ceil(tile).div_ceil(hardware.cores) * tile;
        let (tall, lower) = (spec.tiling.rows, spec.tiling.rows - spec.tiling.plane_rows);
        if tall >= 8 * spec.tiling.plane_rows && busiest(lower) < busiest(tall) {
            spec.tiling.rows = lower;
        }
        Self::Gemm(spec)
    }
}

impl From<&WarpgroupTile> for Tiled {
    fn from(
        &WarpgroupTile { tokens, groups, stages, depth, ring, parts, .. }: &WarpgroupTile,
    ) -> Self {
        let ring = ring << 10;
        Self::Wgmma(wgmma::Spec { tokens, groups, stages, depth, ring, parts, gate: None })
    }
}

/// The chunks for each split of a product. Only few tokens by few rows leave a device idle
/// enough to be worth a second kernel.
pub fn split_span(hardware: &Hardware, product: &Product, tokens: usize, rows: usize) -> usize {
    let (tokens, chunks) = (tokens.next_power_of_two(), product.chunks);
    let kernel = Tiled::choose(hardware, product.is_quantized(), tokens, rows, PRODUCT_SPLITS);
    let (tile_tokens, tile_rows) = kernel.tile();
    let cubes = tokens.div_ceil(tile_tokens) * rows.div_ceil(tile_rows);
    // Small tiles wait on memory, so as many as have room must share a core.
    let wanted = hardware.cores * if tile_tokens <= 32 { hardware.tiles.small_cubes } else { 1 };
    let whole = tokens * rows > SPLIT_OUTPUTS
        || matches!(kernel, Tiled::MmaSmallBatch(_) | Tiled::Dp4aSmallBatch(_));
    let splits = if whole { 1 } else { (wanted / cubes).clamp(1, PRODUCT_SPLITS) };
    chunks.div_ceil(splits).max(16).next_multiple_of(4)
}

/// The table's tiles that fit this device, from the largest to the smallest.
fn choices(hardware: &Hardware, in_bytes: bool, tokens: usize) -> Vec<Tiled> {
    let (tiles, unit, gate) = (&hardware.tiles, hardware.matrix_unit, None);
    let fits = |bytes: usize| bytes <= hardware.shared_bytes;
    let (mma, int8) = match hardware.level {
        Level::Mma if in_bytes => (true, &tiles.int8_mma[..]),
        Level::Lanes if in_bytes => (false, &tiles.int8_lanes[..]),
        _ => (false, &[][..]),
    };
    let specs = int8.iter().map(|&PlaneTile { tokens, planes }| gemm_int8::Spec {
        tokens,
        planes,
        mma,
        gate,
    });
    let int8: Vec<_> =
        specs.filter(|spec| fits(spec.shared_bytes())).map(Tiled::GemmInt8).collect();
    if !int8.is_empty() {
        return int8;
    }
    if hardware.level == Level::Wgmma {
        return tiles.wgmma.iter().filter(|tile| tokens >= tile.from).map(Tiled::from).collect();
    }
    if hardware.level == Level::Mma {
        let spec = |&PlaneTile { tokens, planes }: &PlaneTile| mma_pipelined::Spec {
            tokens,
            planes,
            gate,
        };
        let specs = tiles.mma_pipelined.iter().map(spec);
        return specs.filter(|spec| fits(spec.shared_bytes())).map(Tiled::MmaPipelined).collect();
    }
    let tilings = match unit {
        None => &tiles.gemm_lanes,
        Some(_) if hardware.software => &tiles.gemm_software,
        Some(unit) if unit.m < 16 || !fits(48 << 10) => &tiles.gemm_small_card,
        Some(_) => &tiles.gemm,
    };
    let specs = tilings.iter().map(|&tiling| gemm::Spec { tiling, unit, gate });
    specs.filter(|spec| fits(spec.shared_bytes())).map(Tiled::Gemm).collect()
}
