//! Launches an attention node: `attend` for a few rows, `flash` for more or for a span far along.
//! NVIDIA's cards have faster kernels for both, in `nvidia`.

mod attend;
pub mod cache;
mod extras;
mod flash;
mod flash_lanes;
pub mod heads;
mod nvidia;
mod splits;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Attention, Error, Graph, Mask, Norm, Result};

use super::common::Real;
use super::{Pass, Target, buffer, units};
use crate::device::tiles::for_head;
use crate::exec::resident::Scratch;
use cache::{CacheLaunch, StoreLaunch, head_words};
use extras::{Bias, Sparse};
use heads::{HeadNorm, HeadsLaunch, ReachLaunch, Rotation, Shape, place_heads};
pub use nvidia::cascades;
use splits::{MAX_SPLITS, MERGE_COLUMNS, Role, merge_splits};

/// The most rows that `attend` takes.
const FEW_ROWS: usize = 32;
/// The most keys that `flash` does not split, and that `attend` reads for several rows of a span.
const SHORT_KEYS: usize = 512;
/// Rows in a span that checks drafts.
const TYPICAL_SPAN: usize = 8;
/// The most keys and values that one cube reads sooner than a second kernel could merge splits.
const SHORT_BYTES: usize = 256 << 10;
/// Columns of a head beyond which `decode_mma` has too few planes for a short context.
const WIDE_HEAD: usize = 128;
/// Units of `attend` that a core has registers for, and heads whose sums a lane has.
const CORE_UNITS: usize = 512;
const LANE_HEADS: usize = 4;

/// The kernel for a node's step.
enum Path {
    Attend,
    Decode(nvidia::decode_mma::Spec),
    Prefill(nvidia::prefill::Spec),
    Flash(flash::Spec),
    FlashLanes(flash_lanes::Spec),
}

fn shape_of(graph: &Graph, op: &Attention) -> Shape {
    let cache = graph.kv(op);
    let norm = |norm: Option<Norm>| {
        norm.map(|norm| HeadNorm { epsilon: Real::new(norm.epsilon), gain: norm.gain.is_some() })
    };
    Shape {
        size: cache.head_size,
        value_size: cache.value_size,
        // `Reach` has the chunks.
        mask: if op.mask == Mask::Chunked { Mask::Causal } else { op.mask },
        kv_heads: cache.heads,
        group: op.heads(&cache) / cache.heads,
        norms: [
            op.q_norm,
            op.write.and_then(|write| write.k_norm),
            op.write.and_then(|write| write.v_norm),
        ]
        .map(norm),
        rotation: op.rope.map(|rope| Rotation {
            pairs: rope.pairs,
            count: graph.constants[rope.frequencies].len(),
            magnitude: Real::new(rope.magnitude),
            lead: rope.lead.into(),
            long: rope.long.map(|long| Real::new(long.magnitude)),
            axes: rope.axes.is_some(),
            before_gains: rope.before_gains,
        }),
        scale: Real::new(op.scale),
        position_scale: op.position_scale.map(|it| (Real::new(it.beta), it.period, it.lead)),
        softcap: op.softcap.map(Real::new),
        sinks: op.sinks.is_some(),
        bias: op.relative.map(|it| Bias { rank: it.rank(), extent: it.extent(graph) }),
        sparse: op.blocks.map(|it| Sparse { size: it.size, budget: it.chosen.width }),
        quantized: cache.quantized,
        latent: op.q_tail.map(|tail| tail.width / op.heads(&cache)),
    }
}

/// A node's constants in one buffer, since its kernels have many buffers already.
pub fn packed_constants(
    graph: &Graph,
    op: &Attention,
    constants: impl Iterator<Item = Vec<f32>>,
) -> Vec<f32> {
    let (shape, mut all) = (shape_of(graph, op), vec![]);
    for (which, constant) in constants.enumerate().filter(|(_, constant)| !constant.is_empty()) {
        all.resize(shape.constant_at(which), 0.0);
        all.extend(constant);
    }
    all
}

impl Pass<'_> {
    fn heads(&self, op: &Attention) -> HeadsLaunch {
        let mut sources = SequenceArg::new();
        let third = op.q_tail.or(op.write.map(|write| write.v));
        for view in [Some(op.q), op.write.map(|write| write.k), third] {
            sources.push(self.source(view));
        }
        let rotary_at = self.shape.entries(self.rows).0 + 1;
        HeadsLaunch::new(sources, self.constant(0), buffer(&self.model.table), rotary_at)
    }

    fn reach(&self, op: &Attention) -> ReachLaunch {
        let window = self.model.graph.kv(op).window;
        let size = window.unwrap_or(usize::MAX).min(1 << 31);
        ReachLaunch::new(u32::from(window.is_some()), size, op.mask == Mask::Chunked)
    }

    fn cache(&self, op: &Attention) -> CacheLaunch {
        let [keys, values] = self.model.caches[&op.cache].each_ref().map(|handle| {
            if self.model.graph.kv(op).quantized {
                StoreLaunch::new(self.nothing(), buffer(handle))
            } else {
                StoreLaunch::new(buffer(handle), self.nothing())
            }
        });
        CacheLaunch::new(keys, values)
    }

    /// The most rows that one sequence has in this step.
    fn span_rows(&self) -> usize {
        self.shape.longest.min(self.count)
    }

    /// The most keys that a query of this step sees.
    fn seen(&self, op: &Attention) -> usize {
        let ahead =
            if matches!(op.mask, Mask::Causal | Mask::Chunked) { 0 } else { self.shape.longest };
        let window = self.model.graph.kv(op).window.or(op.blocks.map(|it| it.most_keys()));
        window.map_or(usize::MAX, |window| window + ahead).min(self.shape.depth)
    }

    /// The node as this step runs it, its shape there, and its kernel.
    fn path(&self, op: &Attention) -> (Attention, Shape, Path) {
        // While every block is chosen, the kernels of dense attention serve.
        let blocks = op.blocks.filter(|blocks| self.shape.depth > blocks.most_keys());
        let op = Attention { blocks, ..op.clone() };
        let general = shape_of(&self.model.graph, &op);
        // A span of one row has no later rows to see, so decoding keeps the causal kernels.
        let causal = op.mask == Mask::BySpan && self.shape.longest == 1;
        let shape = if causal { Shape { mask: Mask::Causal, ..general } } else { general };
        let decode = self.decode_spec(&op, shape, self.span_rows());
        // `attend` reads the context again for each row, and a latent one for each head too.
        let rereads = self.shape.longest > 1 || shape.latent.is_some();
        let shares_context = rereads && self.seen(&op) > SHORT_KEYS;
        let tiled = ((self.count > FEW_ROWS || shares_context) && blocks.is_none()).then(|| {
            (self.prefill_spec(general).map(Path::Prefill))
                .or_else(|| self.flash_spec(general).map(Path::Flash))
                .or_else(|| self.flash_lanes_spec(shape).map(Path::FlashLanes))
        });
        // For a few single rows with wide heads, a cube for each head is quicker.
        let few = self.shape.longest == 1 && self.count * shape.heads() <= self.hardware.cores;
        let slight = few && shape.padded() > WIDE_HEAD && self.is_short(&op, shape);
        let decode = decode.filter(|_| !slight).map(Path::Decode);
        (op, shape, decode.or(tiled.flatten()).unwrap_or(Path::Attend))
    }

    /// Whether the step takes the kernels for a few rows of each sequence.
    pub fn decodes(&self, op: &Attention) -> bool {
        matches!(self.path(op).2, Path::Attend | Path::Decode(_))
    }

    pub fn attention(&self, op: &Attention, out: &Target) -> Result<()> {
        let (ref op, shape, path) = self.path(op);
        match path {
            Path::Attend => self.attend(op, shape, out),
            Path::Decode(spec) => self.decode(op, spec, out),
            Path::Prefill(spec) => self.prefill(op, spec, out),
            Path::Flash(spec) => self.flash(op, spec, out),
            Path::FlashLanes(spec) => self.flash_lanes(op, spec, out),
        }
    }

    /// Over a short context a cube for each head is the quickest: it needs no second kernel.
    fn is_slight(&self, op: &Attention, shape: Shape) -> bool {
        self.is_short(op, shape) && self.count * shape.heads() <= 2 * self.hardware.cores
    }

    fn is_short(&self, op: &Attention, shape: Shape) -> bool {
        2 * shape.stores() * self.seen(op) * shape.padded() <= SHORT_BYTES
    }

    /// The keys and values that a step of single tokens reads.
    fn cache_bytes(&self, op: &Attention, shape: Shape) -> usize {
        let words = shape.kv_heads * head_words(shape.size, shape.quantized);
        4 * shape.stores() * self.shape.spans * self.seen(op) * words
    }

    /// Into how many parts a kernel with tiles of so many queries and keys splits the context.
    fn flash_splits(
        &self,
        op: &Attention,
        shape: Shape,
        queries: usize,
        keys: usize,
        slices: usize,
    ) -> usize {
        let tiles = (self.count * shape.group).div_ceil(queries);
        let (across, seen) = (shape.kv_heads * slices, self.seen(op));
        // Most of a captured graph's spans are empty, unless it decodes from a latent cache.
        let decodes = shape.latent.is_some() && self.shape.longest == 1;
        let spans =
            self.shape.spans.min(self.count.div_ceil(if decodes { 1 } else { TYPICAL_SPAN }));
        let idle = self.hardware.cores / (across * tiles.max(spans));
        // Merging costs as much for a row as a few keys do.
        let worthwhile = if seen > SHORT_KEYS { seen / (2 * self.count).max(keys) } else { 1 };
        idle.min(worthwhile).clamp(1, MAX_SPLITS)
    }

    /// Runs a kernel whose cubes each take so many queries, keys at a time and slices of a value's
    /// columns. `launch` gets its grid, the queries, room for the splits' results, and their number.
    fn in_tiles(
        &self,
        (op, shape): (&Attention, Shape),
        (tile_queries, keys, slices): (usize, usize, usize),
        out: &Target,
        launch: impl FnOnce(CubeCount, BufferArg, BufferArg, usize),
    ) -> Result<()> {
        let rows = shape.heads() * self.count + tile_queries;
        let queries = self.model.scratch(Scratch::Halves, 2 * rows * shape.padded())?;
        self.place_heads(op, shape, Some(&queries));
        let splits = self.flash_splits(op, shape, tile_queries, keys, slices);
        let tiles = (self.span_rows() * shape.group).div_ceil(tile_queries);
        let cubes = [splits * shape.kv_heads * slices, tiles, self.shape.spans];
        let partial = self.partial(shape, self.count, splits)?;
        self.launch("flash", 0, cubes, |grid| {
            launch(grid, buffer(&queries), buffer(&partial), splits)
        });
        self.merge(&partial, shape, splits, out);
        Ok(())
    }

    fn flash(&self, op: &Attention, spec: flash::Spec, out: &Target) -> Result<()> {
        let tile = (spec.queries(), spec.keys, spec.slices());
        // SAFETY: see the note in `ops`.
        self.in_tiles((op, spec.shape), tile, out, |grid, queries, partial, splits| unsafe {
            flash::flash::launch_unchecked(
                self.client,
                grid,
                units(spec.units()),
                queries,
                self.sources(op.extras()),
                self.constant(0),
                self.table(),
                self.reach(op),
                self.cache(op),
                partial,
                self.sink(out),
                self.count,
                splits,
                spec,
            );
        })
    }

    fn flash_lanes(&self, op: &Attention, spec: flash_lanes::Spec, out: &Target) -> Result<()> {
        let tile = (spec.queries(), spec.keys, 1);
        // SAFETY: see the note in `ops`.
        self.in_tiles((op, spec.shape), tile, out, |grid, queries, partial, splits| unsafe {
            flash_lanes::flash_lanes::launch_unchecked(
                self.client,
                grid,
                units(spec.block.units),
                queries,
                self.sources(op.extras()),
                self.constant(0),
                self.table(),
                self.reach(op),
                self.cache(op),
                partial,
                self.sink(out),
                self.count,
                splits,
                spec,
            );
        })
    }

    /// Its tiles hold one sequence's queries, so single tokens are left to `attend`, unless all heads
    /// share a latent cache. Two cubes should have room on a core.
    fn flash_lanes_spec(&self, shape: Shape) -> Option<flash_lanes::Spec> {
        let (hardware, block) = (self.hardware, self.hardware.block(256));
        let specs = [32, 16, 8].map(|keys| flash_lanes::Spec { shape, block, keys });
        let within = |bytes: usize| specs.into_iter().find(|spec| spec.shared_bytes() <= bytes);
        let spec = within(hardware.shared_bytes / 2).or_else(|| within(hardware.shared_bytes));
        let shared = self.shape.longest > 1 || shape.latent.is_some();
        spec.filter(|_| hardware.matrix_unit.is_none() && shared)
    }

    fn flash_spec(&self, shape: Shape) -> Option<flash::Spec> {
        let (unit, lanes) = (self.hardware.matrix_unit?, self.hardware.lanes);
        let lockstep = self.hardware.software;
        let plain = shape.softcap.is_none() && shape.bias.is_none() && shape.widest() <= 128;
        let mapped = self.hardware.maps_fragments && unit.n == unit.k && plain;
        if self.hardware.software {
            // The smallest kernel, and none for wider heads, which would take long to compile.
            return (shape.widest() <= 32).then_some(flash::Spec {
                shape,
                unit,
                lanes,
                planes: 8,
                keys: 16,
                lockstep,
                in_registers: mapped,
            });
        }
        let mut specs =
            for_head(&self.hardware.tiles.flash, shape.padded()).map(|tile| flash::Spec {
                shape,
                unit,
                lanes,
                planes: tile.planes,
                keys: tile.keys,
                lockstep,
                in_registers: mapped,
            });
        specs.find(|spec| {
            spec.shared_bytes() + 256 <= self.hardware.shared_bytes
                && spec.units() <= self.hardware.max_units
        })
    }

    /// Writes the step's keys and values, if the node has any, and the queries if asked.
    fn place_heads(&self, op: &Attention, shape: Shape, queries: Option<&Handle>) {
        let first = if queries.is_some() { 0 } else { shape.heads() };
        let end =
            shape.heads() + if op.write.is_some() { shape.stores() * shape.kv_heads } else { 0 };
        let (block, [keys, values]) = (self.hardware.block(256), &self.model.caches[&op.cache]);
        // SAFETY: see the note in `ops`.
        self.launch(
            "place heads",
            0,
            [(end - first).div_ceil(block.teams()), self.count, 1],
            |grid| unsafe {
                place_heads::launch_unchecked(
                    self.client,
                    grid,
                    units(block.units),
                    self.heads(op),
                    self.table(),
                    self.reach(op),
                    queries.map_or_else(|| self.nothing(), buffer),
                    buffer(keys),
                    buffer(values),
                    first,
                    end,
                    self.count,
                    shape,
                    block,
                );
            },
        );
    }

    fn attend(&self, op: &Attention, shape: Shape, out: &Target) -> Result<()> {
        let writes =
            op.write.is_some() && self.shape.longest == 1 && attend::Spec::can_write(shape);
        if op.write.is_some() && !writes {
            self.place_heads(op, shape, None);
        }
        let (hardware, seen) = (self.hardware, self.seen(op));
        // The software driver gets short kernels, but it is what tests the runs of chosen keys.
        let in_flight = if hardware.software && shape.sparse.is_none() { 1 } else { 4 };
        let spec = |heads: usize, units: usize| {
            let mut specs = [1, 2, 4, 8]
                .map(|part| attend::Spec {
                    shape,
                    block: hardware.block(units / part),
                    heads,
                    in_flight,
                })
                .into_iter();
            let too_wide = || {
                Error::Device(format!(
                    "heads of {} columns exceed this device's shared memory",
                    shape.size
                ))
            };
            specs.find(|spec| spec.shared_bytes() <= hardware.shared_bytes).ok_or_else(too_wide)
        };
        let alone = spec(1, hardware.tiles.attend_units)?;
        let (spec, splits) = if self.is_slight(op, shape) {
            (alone, 1)
        } else {
            let units = if hardware.fits_registers { CORE_UNITS } else { CORE_UNITS / 2 };
            let most = if hardware.software { 1 } else { (LANE_HEADS / alone.most_quads()).max(1) };
            let spec = spec(shape.group.div_ceil(shape.group.div_ceil(most)), units)?;
            let cubes = self.count * shape.kv_heads * spec.cubes_per_kv_head();
            (
                spec,
                (CORE_UNITS / units * hardware.cores / cubes)
                    .min(seen.div_ceil(spec.stride()))
                    .clamp(1, MAX_SPLITS),
            )
        };
        let partial = self.partial(shape, self.count, splits)?;
        let bytes = self.cache_bytes(op, shape);
        // SAFETY: see the note in `ops`.
        self.launch(
            "attend",
            bytes,
            [shape.kv_heads * spec.cubes_per_kv_head(), splits, self.count],
            |grid| unsafe {
                attend::attend::launch_unchecked(
                    self.client,
                    grid,
                    units(spec.block.units),
                    self.heads(op),
                    self.sources(op.extras()),
                    self.table(),
                    self.reach(op),
                    self.cache(op),
                    buffer(&partial),
                    self.sink(out),
                    u32::from(writes),
                    spec,
                );
            },
        );
        self.merge(&partial, shape, splits, out);
        Ok(())
    }

    /// Room for the results of the splits.
    fn partial(&self, shape: Shape, rows: usize, splits: usize) -> Result<Handle> {
        let floats = rows * shape.heads() * splits * (shape.values().padded() + 2);
        self.model.scratch(Scratch::Splits, if splits > 1 { 4 * floats } else { 0 })
    }

    fn merge(&self, partial: &Handle, shape: Shape, splits: usize, out: &Target) {
        self.merge_as(Role::All, partial, shape, (splits, splits), out);
    }

    /// Of `splits`, a row without a shared opening has `own`.
    fn merge_as(
        &self,
        role: Role,
        partial: &Handle,
        shape: Shape,
        (own, splits): (usize, usize),
        out: &Target,
    ) {
        if splits == 1 {
            return;
        }
        let rows = if role == Role::Lone { self.shape.spans } else { self.count };
        let ways = (self.hardware.max_units / MERGE_COLUMNS).clamp(4, 8);
        let cubes = [shape.value_size.div_ceil(MERGE_COLUMNS), shape.heads(), rows];
        // SAFETY: see the note in `ops`.
        self.launch("merge splits", 0, cubes, |grid| unsafe {
            merge_splits::launch_unchecked(
                self.client,
                grid,
                units(ways * MERGE_COLUMNS),
                buffer(partial),
                self.constant(0),
                self.table(),
                self.sink(out),
                splits,
                own,
                role as u32,
                shape,
                ways,
            );
        });
    }
}
