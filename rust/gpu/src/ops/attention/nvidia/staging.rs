//! Brings tiles of keys, values and queries into shared memory, as halves.
//!
//! A tile is [panel of 64 columns, row, 8 quads], and quad `q` of row `r` lies at `q ^ r % 8`. That is
//! the 128-byte swizzle of `wgmma`, and `ldmatrix` meets no bank conflict in it.
//!
//! A quantized tile takes two steps. Each unit copies codes and scales to a place of its own, and
//! widens them once they have arrived, which needs no barrier.

use cubecl::prelude::*;
use cuca_graph::PAGE;

use super::prefill::{Operands, Spec, Work};
use crate::ops::attention::cache::{Store, cache_row, quantized_row, widen};
use crate::ops::common::Quad;
use crate::ops::common::ptx::{quad_of, shared_address};
use crate::ops::common::rows::Table;

/// The address of the cube's shared memory.
#[cube]
pub fn allocate(#[comptime] spec: Spec) -> u32 {
    let mut memory = Shared::<[Quad]>::new_slice(comptime![spec.shared_bytes() / 16]);
    (shared_address::<Quad>(&mut memory) + 1023) / 1024 * 1024
}

/// The byte at which a quad lies in a tile of `rows` rows.
#[cube]
pub fn swizzled(row: u32, quad: u32, #[comptime] rows: usize) -> u32 {
    quad / 8 * comptime![128 * rows as u32] + 128 * row + 16 * ((quad % 8) ^ (row % 8))
}

/// Starts the copy of the cube's queries, if they go to shared memory.
#[cube]
pub fn stage_queries(operands: &Operands, work: &Work, memory: u32, #[comptime] spec: Spec) {
    if comptime![spec.shares_queries()] {
        let (rows, across) = comptime![(spec.queries(), spec.shape.padded() / 8)];
        for at in
            range_stepped(UNIT_POS as usize, comptime![rows * across], comptime![spec.units()])
        {
            let row = work.query_row + min(work.first_query + at / across, work.count - 1);
            let to = swizzled((at / across) as u32, (at % across) as u32, rows);
            gpu_asm!(
                "cp.async.cg.shared.global [{}], [{}], 16;",
                in(_) memory + comptime![spec.queries_at()] + to,
                mem_in(_) operands.queries[row * across + at % across..].as_ptr(),
                options(explicit_mem),
            );
        }
    }
}

/// The pages of the tile at position `first`. Past the end, the last one stands in.
#[cube]
pub fn tile_pages(table: &Table, work: &Work, first: usize, #[comptime] spec: Spec) -> Array<u32> {
    let mut pages = Array::<u32>::new(comptime![spec.keys.div_ceil(PAGE)]);
    #[unroll]
    for i in 0..comptime![spec.keys.div_ceil(PAGE)] {
        pages[i] = table.words[work.pages + min(first + comptime![i * PAGE], work.end - 1) / PAGE];
    }
    pages
}

/// A tile of keys or of values, as the units that copy it see it. Unit `8r + q` has quad `q` of each
/// panel, in row `r` and in those at multiples of an eighth of the units further down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    spec: Spec,
    values: bool,
}

impl Tile {
    pub fn keys(spec: Spec) -> Self {
        Self { spec, values: false }
    }

    pub fn values(spec: Spec) -> Self {
        Self { spec, values: true }
    }

    fn panels(&self) -> usize {
        if self.values { self.spec.slice() / 64 } else { self.spec.shape.padded().div_ceil(64) }
    }

    /// Whether all its columns are in the head.
    fn is_whole(&self) -> bool {
        let slices = if self.values { self.spec.slices() } else { 1 };
        64 * slices * self.panels() == self.spec.shape.padded()
    }

    /// Quads for each unit.
    fn copies(&self) -> usize {
        self.spec.keys * 8 / self.spec.copiers() * self.panels()
    }

    /// How many rows down a unit's copy is, and its panel.
    fn place(&self, copy: usize) -> (usize, usize) {
        (copy / self.panels() * self.spec.copiers() / 8, copy % self.panels())
    }

    fn offset(&self, copy: usize) -> usize {
        let (down, panel) = self.place(copy);
        128 * (panel * self.spec.keys + down)
    }

    /// A copy's codes and its scales, in bytes from [`own_codes`] and [`own_scales`].
    fn code_offsets(&self, copy: usize) -> (usize, usize) {
        (8 * copy * self.spec.units(), 4 * copy * self.spec.units())
    }
}

#[cube]
fn own_codes(memory: u32, #[comptime] spec: Spec) -> u32 {
    memory + comptime![spec.codes_at()] + 8 * UNIT_POS
}

#[cube]
fn own_scales(memory: u32, #[comptime] spec: Spec) -> u32 {
    let codes = comptime![8 * Tile::keys(spec).copies() * spec.units()];
    memory + comptime![spec.codes_at() + codes as u32] + 4 * UNIT_POS
}

#[cube]
fn own_quad(to: u32, #[comptime] spec: Spec) -> u32 {
    let unit = UNIT_POS % comptime![spec.copiers() as u32];
    to + swizzled(unit / 8, unit % 8, spec.keys)
}

/// Starts a copy of `bytes` bytes, or unless `real` of zeros. The offsets are bytes too.
#[cube]
fn copy_async<T: CubePrimitive>(
    from: &[T],
    to: u32,
    real: bool,
    #[comptime] skip: usize,
    #[comptime] offset: usize,
    #[comptime] bytes: usize,
) {
    // Only whole quads may bypass the L1 cache.
    let level = comptime![if bytes == 16 { "cg" } else { "ca" }];
    gpu_asm!(
        "{{ .reg .pred blank; setp.eq.u32 blank, {real}, 0; ",
        "cp.async.{level}.shared.global [{to}+{offset}], [{from}+{skip}], {bytes}, blank; }}",
        real = in(_) u32::cast_from(real), to = in(_) to, from = mem_in(_) from.as_ptr(),
        options(explicit_mem),
    );
}

/// Starts the copy of the tile at position `first` to address `to`.
///
/// Rows that no query sees may never have been written, and a NaN there would survive a weight of 0.
/// So they arrive as zeros.
#[cube]
pub fn start_tile(
    store: &Store,
    pages: &Array<u32>,
    work: &Work,
    first: usize,
    memory: u32,
    to: u32,
    #[comptime] tile: Tile,
) {
    let (spec, across) = comptime![(tile.spec, tile.spec.shape.padded() / 8)];
    let unit = UNIT_POS as usize % comptime![spec.copiers()];
    let first_quad = unit % 8 + work.from / 8 * comptime![usize::from(tile.values)];
    #[unroll]
    for copy in 0..comptime![tile.copies()] {
        let (down, panel) = comptime![tile.place(copy)];
        let position = first + unit / 8;
        let row = cache_row(pages[comptime![down / PAGE]], work.kv_head, position, spec.shape);
        let real = (position + down < work.end)
            & (comptime![tile.is_whole()].runtime() | (first_quad + comptime![8 * panel] < across));
        let quads = comptime![down % PAGE * across + 8 * panel];
        if spec.shape.quantized {
            let (codes, scales) = quantized_row(row, spec.shape);
            let (codes_offset, scales_offset) = comptime![tile.code_offsets(copy)];
            let (from, own) = (&store.words[codes + 2 * first_quad..], own_codes(memory, spec));
            copy_async::<u32>(from, own, real, comptime![8 * quads], codes_offset, 8usize);
            let (from, own) = (&store.words[scales + first_quad / 8..], own_scales(memory, spec));
            let skip = comptime![4 * (down % PAGE * across.div_ceil(8) + panel)];
            copy_async::<u32>(from, own, real, skip, scales_offset, 4usize);
        } else {
            let (from, own) = (&store.quads[row * across + first_quad..], own_quad(to, spec));
            let (skip, offset) = comptime![(16 * quads, tile.offset(copy))];
            copy_async::<Quad>(from, own, real, skip, offset, 16usize);
        }
    }
}

/// Waits for this unit's part of a tile, and leaves it at address `to` as halves.
#[cube]
pub fn finish_tile(memory: u32, to: u32, #[comptime] tile: Tile) {
    gpu_asm!("cp.async.wait_all;");
    let spec = comptime![tile.spec];
    // All of a batch's loads come first, so that their latencies overlap.
    let together = comptime![tile.copies().min(4)];
    #[unroll]
    for round in
        0..comptime![if spec.shape.quantized { tile.copies().div_ceil(together) } else { 0 }]
    {
        let count = comptime![together.min(tile.copies() - round * together)];
        let mut loaded = Array::<Quad>::new(count);
        #[unroll]
        for i in 0..count {
            let (codes_offset, scales_offset) = comptime![tile.code_offsets(round * together + i)];
            let codes: Vector<u32, Const<2>>;
            gpu_asm!("ld.shared.v2.b32 {}, [{}+{codes_offset}];", out(_) codes, in(_) own_codes(memory, spec));
            let scales: u32;
            gpu_asm!("ld.shared.b32 {}, [{}+{scales_offset}];", out(_) scales, in(_) own_scales(memory, spec));
            let shift = UNIT_POS / 4 % 2 * 16;
            loaded[i] = quad_of(codes.extract(0usize), codes.extract(1usize), scales, shift);
        }
        #[unroll]
        for i in 0..count {
            let (eight, offset) =
                (widen(loaded[i], spec.shape), comptime![tile.offset(round * together + i)]);
            gpu_asm!(
                "st.shared.v4.b32 [{}+{offset}], {{{}, {}, {}, {}}};",
                in(_) own_quad(to, spec), in(_) eight.extract(0usize), in(_) eight.extract(1usize),
                in(_) eight.extract(2usize), in(_) eight.extract(3usize),
            );
        }
    }
}
