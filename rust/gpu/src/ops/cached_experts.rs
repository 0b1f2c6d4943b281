//! The device's part of an experts node that goes through `weights::expert_cache`.
//!
//! | Buffer | Holds |
//! |---|---|
//! | `table` | A flag for each token row and each output row, 0 where it must miss; then each entry's slot, or [`NONE`] |
//! | `routes` | For each pair its slot and its share, so that to `matvec` a slot is an expert. It skips a miss |
//! | `report` | For the host. For each row: each pair's expert, share and slot, and then the row's input |
//! | `inputs`, `hidden`, `outputs` | A row for each pair |
//! | `missed` | From the host. For each row, the sum of its misses; stale where it has none |
//!
//! No launch depends on what the cache holds, so captured graphs stay valid.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{Activation, CACHED_ROWS, Error, Result, Rows};

use super::common::Quad;
use super::common::math::{BlockShape, Join};
use super::common::overlap::await_previous;
use super::common::rows::{NONE, Sink, Source, put, read};
use super::experts::route::{Router, Routing, choose};
use super::matmul::matvec::{InputNorm, Mode};
use super::matmul::{Operand, Routes};
use super::{ACROSS, Columns, Pass, Target, buffer, grid, units};
use crate::exec::resident::Resident;
use crate::weights::Piece;
use crate::weights::expert_cache::Layer;

/// Words of the table before its first entry.
pub const ROW_FLAGS: usize = 2 * CACHED_ROWS;
/// Words that a pair has in the report.
pub const PAIR_WORDS: usize = 3;
/// Cubes that copy one expert.
const COPYING_CUBES: usize = 32;

/// Where the flags of these rows start.
pub fn flags_at(rows: Rows) -> usize {
    if rows == Rows::Tokens { 0 } else { CACHED_ROWS }
}

/// The grid is [rows, used + 2]. A row's cubes copy its input for each pair, copy it for the host, and
/// choose its experts. The copies are padded with zeros to `padded` columns.
#[cube(launch_unchecked)]
fn look_up_experts(
    router: &mut Router,
    x: &Source,
    table: &[u32],
    report: &mut [u32],
    inputs: &mut [f32],
    flags_at: usize,
    entries_at: usize,
    width: usize,
    padded: usize,
    #[comptime] routing: Routing,
    #[comptime] block: BlockShape,
) {
    await_previous();
    let (unit, row, task) = (UNIT_POS as usize, CUBE_POS_X as usize, CUBE_POS_Y as usize);
    let pair_words = comptime![PAIR_WORDS * routing.used];
    let own = row * (padded + pair_words);
    let mut keys = Shared::<[u32]>::new_slice(routing.experts);
    let mut chosen = Shared::<[u32]>::new_slice(routing.used);
    if task > routing.used {
        choose(router, row, routing.used.runtime(), true, &mut keys, &mut chosen, routing, block);
        if unit < routing.used {
            // This unit has just written that pair's route.
            let (pair, expert) = (row * routing.used + unit, chosen[unit]);
            let found = table[entries_at + expert as usize];
            let slot = select(table[flags_at + row] == 0, NONE, found);
            report[own + PAIR_WORDS * unit] = expert;
            report[own + PAIR_WORDS * unit + 1] = router.routes[2 * pair + 1];
            report[own + PAIR_WORDS * unit + 2] = slot;
            router.routes[2 * pair] = slot;
        }
    } else {
        for column in range_stepped(unit, padded, block.units) {
            let value = select(column < width, read(x, row, min(column, width - 1)), 0.0f32);
            if task < routing.used {
                inputs[(row * routing.used + task) * padded + column] = value;
            } else {
                report[own + pair_words + column] = u32::reinterpret(value);
            }
        }
    }
}

/// Sums each row's hits by their shares, and its misses. The grid is [columns, rows].
#[cube(launch_unchecked)]
fn mix_cached(
    hits: &Source,
    missed: &Source,
    routes: &[u32],
    sink: &mut Sink,
    width: usize,
    #[comptime] used: usize,
) {
    await_previous();
    let (row, column) = (CUBE_POS_Y as usize, ABSOLUTE_POS_X as usize);
    if column < width {
        let (mut sum, mut misses) = (0.0f32.runtime(), 0u32.runtime());
        #[unroll]
        for choice in 0..used {
            let pair = row * used + choice;
            let share = f32::reinterpret(routes[2 * pair + 1]) * read(hits, pair, column);
            let is_miss = routes[2 * pair] == NONE;
            sum += select(is_miss, 0.0f32, share);
            misses += u32::cast_from(is_miss);
        }
        sum += select(misses > 0, read(missed, row, column), 0.0f32);
        put(sink, row, column, sum);
    }
}

/// Copies the experts that have one of a piece's `slots` slots. An expert has `quads` quads, and in
/// both buffers the first starts at quad `start`. The grid is [`COPYING_CUBES`, experts].
#[cube(launch_unchecked)]
fn copy_cached(
    table: &[u32],
    from: &[Quad],
    to: &mut [Quad],
    entries_at: usize,
    first_slot: u32,
    slots: u32,
    start: usize,
    quads: usize,
) {
    let expert = CUBE_POS_Y as usize;
    // This wraps around for an earlier piece's slot.
    let slot = table[entries_at + expert] - first_slot;
    if slot < slots {
        for at in range_stepped(ABSOLUTE_POS_X as usize, quads, comptime![COPYING_CUBES * ACROSS]) {
            to[start + expert * quads + at] = from[start + slot as usize * quads + at];
        }
    }
}

/// `from` is a pool's piece, and `to` the like piece of a layer whose entries start at `first_entry`.
pub fn copy_out(model: &Resident, table: &Handle, first_entry: usize, from: &Piece, to: &Piece) {
    // SAFETY: the table has the layer's entries, and the kernel keeps to each piece's experts.
    unsafe {
        copy_cached::launch_unchecked(
            &model.memory.client,
            grid([COPYING_CUBES, to.experts, 1]),
            units(ACROSS),
            buffer(table),
            buffer(&from.handle),
            buffer(&to.handle),
            ROW_FLAGS + first_entry + to.first_expert,
            from.first_expert as u32,
            from.experts as u32,
            to.layout.table_words() / 4,
            to.bytes / 16,
        );
    }
}

impl Pass<'_> {
    fn cached_routes(&self, layer: Layer) -> Routes {
        Routes { logits: layer.op.logits, routes: layer.pools.routes.clone() }
    }

    pub fn look_up_experts(&self, layer @ Layer { op, pools, .. }: Layer) {
        let routing = Routing::of(op);
        let block = self.hardware.block(op.used.max(4 * ACROSS));
        // SAFETY: see the note in `ops`. `Pools::new` sized its buffers for this many rows.
        self.launch("look up", 0, [self.count, op.used + 2, 1], |grid| unsafe {
            look_up_experts::launch_unchecked(
                self.client,
                grid,
                units(block.units),
                self.router(Some(&self.cached_routes(layer))),
                self.source(Some(op.x)),
                buffer(&pools.table),
                buffer(&pools.report),
                buffer(&pools.inputs),
                flags_at(self.rows),
                ROW_FLAGS + layer.first_entry,
                op.x.width,
                op.x.width.next_multiple_of(CHUNK),
                routing,
                block,
            );
        });
    }

    pub fn multiply_cached(&self, layer @ Layer { op, pools, pool, .. }: Layer) -> Result<()> {
        let (up, down) = (&pool.products[0], &pool.products[1]);
        let (routes, pairs) = (self.cached_routes(layer), self.count * op.used);
        let multiply = |product, x: &Operand, gate, out: &Target| {
            let specs = self.matvec_specs(product, x, gate, Mode::Listed).ok_or_else(|| {
                Error::Config(
                    "these experts are too wide for this GPU's cache: set expert_cache=0".into(),
                )
            })?;
            self.matvec(product, x, &specs, Some(&routes), pairs, out);
            Ok(())
        };
        let norm = op.norm.map(InputNorm::of);
        let columns = Columns::whole(pools.inputs.clone(), op.x.width.next_multiple_of(CHUNK));
        let (x, gate) = (Operand { columns, norm }, op.gate.map(|_| Join::from(op.join)));
        let width = if up.interleaved || gate.is_none() { up.outputs } else { up.outputs / 2 };
        let hidden = Operand { columns: Columns::whole(pools.hidden.clone(), width), norm: None };
        let mut into_hidden = Target::from(hidden.columns.clone());
        into_hidden.epilogue.activation = gate.is_none().then_some(Activation::SquaredRelu);
        self.gated(up, gate, pairs, &into_hidden, |gate, out| multiply(up, &x, gate, out))?;
        multiply(down, &hidden, None, &Columns::whole(pools.outputs.clone(), down.outputs).into())
    }

    pub fn mix_cached(&self, Layer { op, pools, .. }: Layer) {
        let out = self.target();
        let width = out.columns.width;
        let rows = |handle: &Handle| Columns::whole(handle.clone(), width).source();
        // SAFETY: as in `look_up_experts`.
        self.launch("mix", 0, [width.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            mix_cached::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                rows(&pools.outputs),
                rows(&pools.missed),
                buffer(&pools.routes),
                self.sink(&out),
                width,
                op.used,
            );
        });
    }
}
