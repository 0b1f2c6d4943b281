//! Takes slots through the rows of their journals that the draws accept. A replay's grid is
//! [a layer's state, layers, spans], and it reads and writes that state once.

use cubecl::prelude::*;
use cuca_graph::Outer;

use crate::ops::sample::accept::rejected;

/// A span's record: the slots that it is read from and written to, its first entry, the number of
/// rows to keep, its first draw, the word at which its guesses start, and their number.
pub const KEPT_WORDS: usize = 7;
/// A unit of [`replay_outer`] has so many elements of the key in each of so many columns.
pub const TILE: usize = 4;

/// Fills in the rows to keep, with a unit for each of `count` records.
#[cube(launch_unchecked)]
pub fn count_kept(kept: &mut [u32], sampled: &[u32], count: usize) {
    let number = ABSOLUTE_POS_X as usize;
    if number < count {
        let record = KEPT_WORDS * number;
        let (first_draw, guesses_at) = (kept[record + 4] as usize, kept[record + 5] as usize);
        let guesses = kept[record + 6] as usize;
        let back = rejected(sampled, first_draw, &*kept, guesses_at, guesses);
        kept[record + 3] = (1 + guesses - back) as u32;
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Places {
    kept: Box<[u32]>,
    count: usize,
    /// Floats from one layer to the next.
    state_pitch: usize,
    journal_pitch: usize,
}

/// Where the cube's two slots and its first entry start, and the rows that it keeps.
#[cube]
fn locate(places: &Places, slot: usize, entry: usize) -> (usize, usize, usize, usize) {
    let (layer, record) = (CUBE_POS_Y as usize, KEPT_WORDS * CUBE_POS_Z as usize);
    (
        layer * places.state_pitch + places.kept[record] as usize * slot,
        layer * places.state_pitch + places.kept[record + 1] as usize * slot,
        layer * places.journal_pitch + places.kept[record + 2] as usize * entry,
        places.kept[record + 3] as usize,
    )
}

/// A unit for each column.
#[cube(launch_unchecked)]
pub fn replay_shift(
    places: &Places,
    journal: &[f32],
    state: &mut [f32],
    kept: usize,
    width: usize,
) {
    let column = ABSOLUTE_POS_X as usize;
    if (column >= width) | (CUBE_POS_Z as usize >= places.count) {
        terminate!();
    }
    let (from, to, first, rows) = locate(places, kept * width, width);
    // In rising order, each row is read before it is overwritten.
    for tap in 0..kept {
        let at = to + tap * width + column;
        if rows + tap < kept {
            state[at] = state[from + (rows + tap) * width + column];
        } else {
            state[at] = journal[first + (rows + tap - kept) * width + column];
        }
    }
}

/// A unit for each tile. Its elements of the key are a quarter of that apart, so that neighbouring
/// units read neighbouring floats. It rounds as `delta` and `scan` do.
#[cube(launch_unchecked)]
pub fn replay_outer(places: &Places, journal: &[f32], state: &mut [f32], #[comptime] outer: Outer) {
    let (columns, size) = comptime![(outer.columns, outer.key_size)];
    let (bands, apart) = comptime![(columns.div_ceil(TILE), size.div_ceil(TILE))];
    let unit = ABSOLUTE_POS_X as usize;
    let (head, column) = (unit / comptime![bands * apart], unit / apart % bands * TILE);
    if (head >= outer.heads) | (CUBE_POS_Z as usize >= places.count) {
        terminate!();
    }
    let (slot, floats) = comptime![(outer.heads * columns * size, outer.floats())];
    let (from, to, first, rows) = locate(places, slot.runtime(), floats.runtime());
    // Past an edge they repeat the last, which is not written.
    let (mut own_columns, mut own_keys) = (Array::<usize>::new(TILE), Array::<usize>::new(TILE));
    #[unroll]
    for i in 0..TILE {
        own_columns[i] = head * columns + min(column + i, comptime![columns - 1]);
        own_keys[i] = min(unit % apart + comptime![i * apart], comptime![size - 1]);
    }
    let mut held = Array::<f32>::new(comptime![TILE * TILE]);
    #[unroll]
    for i in 0..comptime![TILE * TILE] {
        held[i] =
            state[from + own_columns[comptime![i / TILE]] * size + own_keys[comptime![i % TILE]]];
    }
    let key_at = head / outer.neighbours % outer.keys * size;
    for row in 0..rows {
        let entry = first + row * floats;
        let fade = journal[entry + comptime![outer.fades_at()] + head];
        let (mut key, mut update) = (Array::<f32>::new(TILE), Array::<f32>::new(TILE));
        #[unroll]
        for i in 0..TILE {
            key[i] = journal[entry + key_at + own_keys[i]];
            update[i] = journal[entry + comptime![outer.updates_at()] + own_columns[i]];
        }
        #[unroll]
        for i in 0..comptime![TILE * TILE] {
            held[i] = fma(key[comptime![i % TILE]], update[comptime![i / TILE]], held[i] * fade);
        }
    }
    #[unroll]
    for i in 0..comptime![TILE * TILE] {
        let (own, key) = comptime![(i / TILE, i % TILE)];
        if (column + own < columns) & (unit % apart + comptime![key * apart] < size) {
            state[to + own_columns[own] * size + own_keys[key]] = held[i];
        }
    }
}
