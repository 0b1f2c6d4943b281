//! Chooses among these kernels, and splits their keys so that they fill the device.

use cubecl::server::Handle;
use cuca_graph::{Attention, Mask, Result};

use super::decode_mma::Writer;
use super::prefill::{self, OperandsLaunch};
use super::{decode_mma, flash_mma, flash_wgmma};
use crate::device::hardware::{Hardware, Level};
use crate::device::tiles::{AttentionTile, for_head};
use crate::exec::openings::OPENINGS;
use crate::exec::resident::Scratch;
use crate::ops::attention::heads::Shape;
use crate::ops::attention::splits::{MAX_SPLITS, Role};
use crate::ops::attention::{SHORT_KEYS, TYPICAL_SPAN, shape_of};
use crate::ops::{Pass, Target, buffer, units};

/// The most sums that a lane of `decode_mma` has registers for, beside a tile of keys and values.
const LANE_SUMS: usize = 64;

/// Whether a card has the kernels that read a shared opening once for all its sequences.
pub fn cascades(hardware: &Hardware) -> bool {
    hardware.level >= Level::Mma
}

impl Pass<'_> {
    /// These kernels share their code between keys and values, which must be equally far apart.
    /// They have neither a bias nor a choice of blocks.
    fn has_mma(&self, shape: Shape) -> bool {
        self.hardware.level >= Level::Mma
            && (shape.size == shape.value_size || shape.latent.is_some())
            && shape.bias.is_none()
            && shape.sparse.is_none()
    }

    /// For spans of up to `rows` rows.
    pub fn decode_spec(
        &self,
        op: &Attention,
        shape: Shape,
        rows: usize,
    ) -> Option<decode_mma::Spec> {
        let suits = self.has_mma(shape) && shape.latent.is_none();
        if !suits || shape.mask != Mask::Causal || rows > TYPICAL_SPAN {
            return None;
        }
        // Over a short context a few rows are sooner done apart, each reading all of it.
        let idle = self.count * shape.kv_heads <= self.hardware.cores;
        let single = rows == 1 || (idle && self.is_short(op, shape));
        let most = if shape.padded() / 2 <= LANE_SUMS { 16 } else { 8 };
        let queries = if single { shape.group.div_ceil(shape.group.div_ceil(most)) } else { most };
        // Over a short context a cube mostly starts and ends, so small ones should share a core.
        let cubes = self.shape.spans.next_power_of_two() * shape.kv_heads;
        let crowded = single && self.seen(op) <= SHORT_KEYS;
        let crowd = if crowded { cubes.div_ceil(self.hardware.cores) } else { 0 };
        for_head(&self.hardware.tiles.decode_mma, shape.padded())
            .filter(|tile| (tile.planes <= 8 || queries <= 8) && (shape.quantized || !tile.light))
            .filter(|tile| tile.crowd <= crowd)
            .map(|&AttentionTile { planes, keys, .. }| decode_mma::Spec {
                shape,
                planes,
                keys,
                queries,
                single,
            })
            .find(|spec| spec.shared_bytes() <= self.hardware.shared_bytes)
    }

    /// The grid of `decode_mma`, for so many spans.
    fn decode_grid(&self, op: &Attention, spec: decode_mma::Spec, sequences: usize) -> [usize; 3] {
        let tiles = |rows: usize| (rows * spec.shape.group).div_ceil(spec.queries);
        let (each, busy) = if spec.single {
            (tiles(1), sequences * tiles(1))
        } else {
            (tiles(self.span_rows()), tiles(self.count))
        };
        // A core has registers for one cube, which keeps its share of the memory busy.
        let idle = self.hardware.cores / (busy * spec.shape.kv_heads);
        let turns = if self.is_short(op, spec.shape) {
            1
        } else {
            self.seen(op).div_ceil(spec.planes * spec.keys)
        };
        let splits = idle.min(turns).clamp(1, MAX_SPLITS);
        [each * spec.shape.kv_heads, splits, sequences]
    }

    fn launch_decode(
        &self,
        (op, spec): (&Attention, decode_mma::Spec),
        cubes: [usize; 3],
        (role, partial, splits): (Role, &Handle, usize),
        out: &Target,
    ) {
        let writer = match (role, op.write, spec.single) {
            (Role::All, Some(_), true) => Writer::Own,
            (Role::All, Some(_), false) => Writer::Ahead,
            _ => Writer::Unknown,
        };
        let [keys, values] = &self.model.caches[&op.cache];
        // SAFETY: see the note in `ops`.
        self.launch("decode", self.cache_bytes(op, spec.shape), cubes, |grid| unsafe {
            decode_mma::decode_mma::launch_unchecked(
                self.client,
                grid,
                units(spec.units()),
                self.heads(op),
                self.table(),
                self.reach(op),
                buffer(keys),
                buffer(values),
                buffer(partial),
                self.sink(out),
                writer as u32,
                role as u32,
                splits,
                spec,
            );
        });
    }

    pub fn decode(&self, op: &Attention, spec: decode_mma::Spec, out: &Target) -> Result<()> {
        let shape = spec.shape;
        let shared = self.shape.cascade && self.model.graph.kv(op).window.is_none();
        if let Some(wide) = self.prefill_spec(shape_of(&self.model.graph, op)).filter(|_| shared) {
            return self.cascade(op, spec, wide, out);
        }
        if op.write.is_some() && !spec.single {
            self.place_heads(op, shape, None);
        }
        let cubes =
            self.decode_grid(op, spec, if spec.single { self.count } else { self.shape.spans });
        let partial = self.partial(shape, self.count, cubes[1])?;
        self.launch_decode((op, spec), cubes, (Role::All, &partial, cubes[1]), out);
        self.merge(&partial, shape, cubes[1], out);
        Ok(())
    }

    /// The kernel for prompts reads each shared opening for all rows at once, and the one for decoding
    /// reads the rest of each row's context. They are merged as splits are.
    fn cascade(
        &self,
        op: &Attention,
        spec: decode_mma::Spec,
        wide: prefill::Spec,
        out: &Target,
    ) -> Result<()> {
        let (shape, queries) = (spec.shape, self.place_queries(op, wide.shape)?);
        let [across, own, rows] = self.decode_grid(op, spec, self.count);
        let (tiles, heads) =
            ((rows * shape.group).div_ceil(wide.queries()), shape.kv_heads * wide.slices());
        let own = own.min(MAX_SPLITS / 2);
        let shared = (self.hardware.cores / (tiles * heads)).clamp(1, MAX_SPLITS - own);
        let partial = self.partial(shape, rows, own + shared)?;
        let (role, cubes) = (Role::Cascade, [shared * heads, tiles * OPENINGS, 1]);
        self.launch_prefill((op, wide), cubes, &queries, (role, &partial, own, shared), out);
        self.launch_decode((op, spec), [across, own, rows], (role, &partial, own + shared), out);
        self.merge_as(role, &partial, shape, (own, own + shared), out);
        Ok(())
    }

    pub fn prefill_spec(&self, shape: Shape) -> Option<prefill::Spec> {
        let (hardware, hopper) = (self.hardware, self.hardware.level == Level::Wgmma);
        let tiles = if hopper { &hardware.tiles.flash_wgmma } else { &hardware.tiles.flash_mma };
        let spec = |&AttentionTile { planes, keys, .. }: &AttentionTile| prefill::Spec {
            shape,
            planes,
            keys,
            warpgroups: hopper,
        };
        let mut specs = for_head(tiles, shape.padded()).map(spec);
        specs.find(|spec| self.has_mma(shape) && spec.shared_bytes() <= hardware.shared_bytes)
    }

    /// Writes the step's keys and values, and gives its queries as the kernels for prompts read them.
    fn place_queries(&self, op: &Attention, shape: Shape) -> Result<Handle> {
        let bytes = 2 * shape.heads() * self.count * shape.padded();
        let queries = self.model.scratch(Scratch::Halves, bytes)?;
        self.place_heads(op, shape, Some(&queries));
        Ok(queries)
    }

    pub fn prefill(&self, op: &Attention, spec: prefill::Spec, out: &Target) -> Result<()> {
        let (shape, spans) = (spec.shape, self.shape.spans);
        let queries = self.place_queries(op, shape)?;
        // A decoding row would have a tile of queries to itself, and no splits of its own.
        let mask = if shape.mask == Mask::BySpan { Mask::Causal } else { shape.mask };
        let lone = self.decode_spec(op, Shape { mask, ..shape }, 1).filter(|_| spans > 1);
        let role = if lone.is_some() { Role::Rest } else { Role::All };
        let splits = self.flash_splits(op, shape, spec.queries(), spec.keys, spec.slices());
        let tiles = self.count * shape.group / spec.queries();
        let cubes = [splits * shape.kv_heads * spec.slices(), tiles + spans, 1];
        let partial = self.partial(shape, self.count, splits)?;
        self.launch_prefill((op, spec), cubes, &queries, (role, &partial, 0, splits), out);
        self.merge_as(role, &partial, shape, (splits, splits), out);
        if let Some(spec) = lone {
            let cubes @ [_, splits, _] = self.decode_grid(op, spec, spans);
            let partial = self.partial(shape, spans, splits)?;
            self.launch_decode((op, spec), cubes, (Role::Lone, &partial, splits), out);
            self.merge_as(Role::Lone, &partial, spec.shape, (splits, splits), out);
        }
        Ok(())
    }

    fn launch_prefill(
        &self,
        (op, spec): (&Attention, prefill::Spec),
        cubes: [usize; 3],
        queries: &Handle,
        (role, partial, before, splits): (Role, &Handle, usize, usize),
        out: &Target,
    ) {
        let (name, launch) = if self.hardware.level == Level::Wgmma {
            let launch = flash_wgmma::flash_wgmma::launch_unchecked;
            ("flash wgmma", launch as unsafe fn(_, _, _, _, _, _, _, _, _, _))
        } else {
            ("flash mma", flash_mma::flash_mma::launch_unchecked as _)
        };
        // SAFETY: see the note in `ops`.
        self.launch(name, 0, cubes, |grid| unsafe {
            let (quads, words) = (buffer(queries), buffer(queries));
            launch(
                self.client,
                grid,
                units(spec.units()),
                OperandsLaunch::new(
                    quads,
                    words,
                    self.count,
                    self.constant(0),
                    splits,
                    self.shape.spans,
                    role as u32,
                    before,
                ),
                self.table(),
                self.reach(op),
                self.cache(op),
                buffer(partial),
                self.sink(out),
                spec,
            );
        });
    }
}
