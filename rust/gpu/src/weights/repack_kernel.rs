//! Re-lays a file's rows into tiles on the device, by the same moves as `Repack` makes on the host.
//! Weights that are streamed travel as the file has them, since the host could not re-lay them in time.

use cubecl::prelude::*;
use cuca_graph::format::CHUNK;

use super::layout::{Layout, TILE};
use super::reader::tile_start;
use super::repack::DIGITS;
use crate::ops::common::rows::NONE;

/// Chunks of a tile for each cube.
pub const CHUNKS: usize = 8;

/// Words that describe a run of tiles: the word at which it starts, its first tile, and its tiles.
pub const RUN_WORDS: usize = 3;

/// One transfer. Its buffer holds the moves, the runs' descriptions, and then the runs. A run has the
/// byte at which each of its rows starts within it, and then the rows.
#[derive(CubeLaunch, CubeType)]
pub struct Raw {
    pub words: Box<[u32]>,
    /// For each chunk of a block. A move is its mask, then a byte each for its other four fields.
    pub moves: usize,
    pub runs_at: usize,
    pub row_bytes: usize,
}

/// As `cuca_graph::format::ternary_digits`.
#[cube]
fn ternary_digits(bytes: u32, power: u32) -> u32 {
    let even = ((bytes & 0x00ff_00ffu32) * power) & 0x00ff_00ffu32;
    let odd = (((bytes >> 8u32) & 0x00ff_00ffu32) * power) & 0x00ff_00ffu32;
    (((even * 3u32) >> 8u32) & 0x0003_0003u32) | ((odd * 3u32) & 0x0300_0300u32)
}

/// Fills the unit's record, which begins at `own`.
#[cube]
fn gather(
    raw: &Raw,
    run: usize,
    chunk: usize,
    chunks: usize,
    records: &mut [u32],
    own: usize,
    #[comptime] layout: Layout,
) {
    let each = comptime![layout.chunks_per_block()];
    let start = raw.words[run + CUBE_POS_Y as usize * TILE + UNIT_POS as usize % TILE];
    if (start != NONE) & (chunk < chunks) {
        let block = chunk / each * comptime![layout.0.bytes * each * CHUNK / layout.0.block];
        for number in 0..raw.moves {
            let at = 2 * (chunk % each * raw.moves + number);
            let (mask, fields) = (raw.words[at], raw.words[at + 1]);
            let (byte, from) = (block + (fields & 255u32) as usize, (fields >> 8u32) & 255u32);
            // A row of floats may end within a chunk.
            if byte + from as usize / 8 < raw.row_bytes {
                let address = 4 * run + start as usize + byte;
                let skipped = (address % 4 * 8) as u32;
                let source = (raw.words[address / 4] >> skipped)
                    | (raw.words[address / 4 + 1] << 1u32 << (31u32 - skipped));
                let word = min(
                    ((fields >> 16u32) & 255u32) as usize,
                    comptime![layout.bits().div_ceil(32)],
                );
                if comptime![layout.is_ternary()] {
                    let digits = ternary_digits(source, mask);
                    let bits = select(fields >= DIGITS, digits, (source >> from) & mask);
                    records[own + word] |= bits << ((fields >> 24u32) & 31u32);
                } else {
                    records[own + word] |= ((source >> from) & mask) << (fields >> 24u32);
                }
            }
        }
    }
}

/// One word of a plane: `width` bits from bit `at` of each of the records from `own` on.
#[cube]
fn packed(
    records: &[u32],
    own: usize,
    #[comptime] at: usize,
    #[comptime] width: usize,
    #[comptime] pitch: usize,
) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for i in 0..comptime![32 / width] {
        let item = records[own + comptime![i * pitch + at / 32]] >> comptime![at as u32 % 32];
        word |= (item & comptime![u32::MAX >> (32 - width)]) << comptime![(i * width) as u32];
    }
    word
}

/// The grid is [groups of chunks, the most tiles of a run, runs], with a unit for each chunk of each row.
#[cube(launch_unchecked)]
pub fn repack(raw: &Raw, out: &mut [u32], chunks: usize, #[comptime] layout: Layout) {
    let (unit, pitch) = (UNIT_POS as usize, comptime![layout.bits().div_ceil(32) + 1]);
    let (item, own) = (ABSOLUTE_POS_X as usize, unit * pitch);
    let mut records = Shared::<[u32]>::new_slice(comptime![CHUNKS * TILE * pitch]);
    #[unroll]
    for word in 0..pitch {
        records[own + word] = 0u32;
    }
    let run = raw.runs_at + RUN_WORDS * CUBE_POS_Z as usize;
    let within = CUBE_POS_Y < raw.words[run + 2];
    if within {
        gather(raw, raw.words[run] as usize, item / TILE, chunks, &mut records, own, layout);
    }
    sync_cube();
    if within & (item / TILE < chunks) {
        let first_tile = raw.words[run + 1] as usize;
        let start = tile_start(first_tile + CUBE_POS_Y as usize, chunks, layout);
        #[unroll]
        for word in 0..comptime![layout.bits() / 128 * 4] {
            out[start + chunks * comptime![word / 4 * 4 * TILE] + 4 * item + comptime![word % 4]] =
                records[own + word];
        }
        #[unroll]
        for i in 0..comptime![layout.narrow_planes().len()] {
            let plane = comptime![layout.narrow_planes()[i]];
            if item % comptime![32 / plane.width] == 0 {
                out[start
                    + chunks * comptime![plane.at / 4]
                    + item / comptime![32 / plane.width]] =
                    packed(&records, own, plane.at, plane.width, pitch);
            }
        }
        if comptime![layout.block_bits() > 0] {
            let (each, together) = comptime![(layout.chunks_per_block(), 32 / layout.block_bits())];
            if (item / TILE % each == 0) & (item % together == 0) {
                let at = (chunks * comptime![layout.bits()] + 3) / 4
                    + (item / TILE / each * TILE + item % TILE) / together;
                out[start + at] = packed(
                    &records,
                    own,
                    comptime![32 * (pitch - 1)],
                    comptime![layout.block_bits()],
                    pitch,
                );
            }
        }
    }
}
