//! Keeps several steps of a plane's weights on their way from memory, in shared memory.
//!
//! A product of few tokens reads at the memory's rate only with some 50 KiB in flight for each core,
//! which registers have no room for. Each plane has a ring of its own, so no barrier is needed. A slot
//! holds the bits of two tiles as `reader::load` would load them, [tile, word, lane].

use cubecl::prelude::*;

use crate::ops::common::Quad;
use crate::ops::matmul::gemm::{Batch, weight_chunk};
use crate::weights::layout::{Layout, TILE};
use crate::weights::reader::{self, Matrix};

/// More slots gain nothing.
const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    layout: Layout,
    pub slots: usize,
}

impl Ring {
    /// The ring that fits `bytes`. It has no slots where fewer than two would fit.
    pub fn within(bytes: usize, layout: Layout) -> Self {
        let slots = (bytes / Self { layout, slots: 1 }.bytes()).min(MOST_SLOTS);
        Self { layout, slots: if slots < 2 { 0 } else { slots } }
    }

    pub fn bytes(&self) -> usize {
        self.slots * self.slot_bytes()
    }

    fn slot_bytes(&self) -> usize {
        2 * 32 * 4 * self.layout.loaded_words()
    }

    /// Where the lanes' word number `word` of a tile starts in a slot.
    fn offset(&self, side: usize, word: usize) -> u32 {
        (32 * 4 * (side * self.layout.loaded_words() + word)) as u32
    }

    fn quads(&self) -> usize {
        self.layout.bits() / 128
    }
}

/// The lane that a row's chunk of a step has in a slot. Eight rows of one chunk are written together,
/// and four chunks of two rows are read together; neither meets a bank twice.
#[cube]
fn seat(row: u32, chunk: u32) -> u32 {
    8 * chunk + (row ^ (2 * chunk))
}

/// Starts the copy of a step of rows `16 * pair..` to the slot at the address `slot`. Every step must
/// be followed by [`commit`], whether or not it was copied.
#[cube]
pub fn fill(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    pair: usize,
    step: usize,
    slot: u32,
    #[comptime] ring: Ring,
) {
    // Neighbouring lanes copy neighbouring words.
    let (row, own) = (UNIT_POS % 8, UNIT_POS % 32 / 8);
    let (chunk, _) = weight_chunk(batch, 4 * step + own as usize, comptime![ring.layout.passes()]);
    let (wide, narrow) = (slot + 16 * seat(row, own), slot + 4 * seat(row, own));
    let item = chunk * TILE + row as usize;
    #[unroll]
    for side in 0..2usize {
        let tile = expert * batch.tiles + min(2 * pair + side, batch.tiles - 1);
        let start = reader::tile_start(tile, batch.chunks, ring.layout);
        #[unroll]
        for plane in 0..comptime![ring.quads()] {
            let at = reader::quad_place(start, item, batch.chunks, plane);
            let offset = comptime![ring.offset(side, 4 * plane)];
            gpu_asm!(
                "cp.async.cg.shared.global [{}+{offset}], [{}], 16;",
                in(_) wide, mem_in(_) matrix.quads[at..].as_ptr(), options(explicit_mem),
            );
        }
        #[unroll]
        for word in comptime![4 * ring.quads()]..comptime![ring.layout.loaded_words()] {
            let at =
                reader::word_place(start, chunk, row as usize, batch.chunks, word, ring.layout);
            let offset = comptime![ring.offset(side, word)];
            gpu_asm!(
                "cp.async.ca.shared.global [{}+{offset}], [{}], 4;",
                in(_) narrow, mem_in(_) matrix.words[at..].as_ptr(), options(explicit_mem),
            );
        }
    }
}

#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits for the oldest step, and reads it from `slot` as `load_rows` would have loaded it. The slot
/// is then free.
#[cube]
pub fn take(slot: u32, raw: &mut Array<u32>, #[comptime] ring: Ring) {
    let younger = comptime![ring.slots - 1];
    gpu_asm!("cp.async.wait_group {younger};");
    sync_plane();
    let own = seat(UNIT_POS % 32 / 4, UNIT_POS % 4);
    let (wide, narrow, words) =
        (slot + 16 * own, slot + 4 * own, comptime![ring.layout.loaded_words()]);
    #[unroll]
    for side in 0..2usize {
        #[unroll]
        for plane in 0..comptime![ring.quads()] {
            let offset = comptime![ring.offset(side, 4 * plane)];
            let quad: Quad;
            gpu_asm!("ld.shared.v4.u32 {}, [{}+{offset}];", out(_) quad, in(_) wide);
            #[unroll]
            for i in 0..4usize {
                raw[comptime![side * words + 4 * plane + i]] = quad.extract(i);
            }
        }
        #[unroll]
        for word in comptime![4 * ring.quads()]..words {
            let offset = comptime![ring.offset(side, word)];
            let loaded: u32;
            gpu_asm!("ld.shared.u32 {}, [{}+{offset}];", out(_) loaded, in(_) narrow);
            raw[comptime![side * words + word]] = loaded;
        }
    }
    sync_plane();
}

/// The address of a step's slot, in the ring at `first`.
#[cube]
pub fn slot_of(first: u32, step: usize, #[comptime] ring: Ring) -> u32 {
    first + (step % comptime![ring.slots.max(1)] * comptime![ring.slot_bytes()]) as u32
}
