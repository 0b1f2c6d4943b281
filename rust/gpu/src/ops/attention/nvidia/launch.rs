//! Chooses among these kernels, and splits their keys so that they fill the device.

use cuca_graph::{Attention, Mask, Result};

use super::prefill::{self, OperandsLaunch};
use super::{decode_mma, flash_mma, flash_wgmma};
use crate::device::hardware::Level;
use crate::device::tiles::{AttentionTile, for_head};
use crate::exec::resident::Scratch;
use crate::ops::attention::TYPICAL_SPAN;
use crate::ops::attention::attend::MAX_SPLITS;
use crate::ops::attention::heads::Shape;
use crate::ops::{Pass, Target, buffer, units};

/// The most sums that a lane of `decode_mma` has registers for, beside a tile of keys and values.
const LANE_SUMS: usize = 64;

impl Pass<'_> {
    /// These kernels share their code between keys and values, which must be equally far apart.
    /// They have neither a bias nor a choice of blocks.
    fn has_mma(&self, shape: Shape) -> bool {
        self.hardware.level >= Level::Mma
            && (shape.size == shape.value_size || shape.latent.is_some())
            && shape.bias.is_none()
            && shape.sparse.is_none()
    }

    pub fn decode_spec(&self, shape: Shape) -> Option<decode_mma::Spec> {
        let suits = self.has_mma(shape) && shape.latent.is_none();
        if !suits || shape.mask != Mask::Causal || self.span_rows() > TYPICAL_SPAN {
            return None;
        }
        let single = self.span_rows() == 1;
        let most = if shape.padded() / 2 <= LANE_SUMS { 16 } else { 8 };
        let queries = if single { shape.group.div_ceil(shape.group.div_ceil(most)) } else { most };
        for_head(&self.hardware.tiles.decode_mma, shape.padded())
            .filter(|tile| !tile.light || (shape.quantized && queries <= 8))
            .map(|&AttentionTile { planes, keys, .. }| decode_mma::Spec {
                shape,
                planes,
                keys,
                queries,
                single,
            })
            .find(|spec| spec.shared_bytes() <= self.hardware.shared_bytes)
    }

    pub fn decode(&self, op: &Attention, spec: decode_mma::Spec, out: &Target) -> Result<()> {
        let (shape, writes) = (spec.shape, op.write.is_some() && self.shape.longest == 1);
        if op.write.is_some() && !writes {
            self.place_heads(op, shape, None);
        }
        let tiles = |rows: usize| (rows * shape.group).div_ceil(spec.queries);
        let (sequences, busy) = if spec.single {
            (self.count, self.count * tiles(1))
        } else {
            (self.shape.spans, tiles(self.count))
        };
        // A core has registers for one cube, which keeps its share of the memory busy.
        let idle = self.hardware.cores / (busy * shape.kv_heads);
        let splits = idle.min(self.seen(op).div_ceil(spec.planes * spec.keys)).clamp(1, MAX_SPLITS);
        let partial = self.partial(shape, splits)?;
        let cubes = [tiles(self.span_rows()) * shape.kv_heads, splits, sequences];
        let [keys, values] = &self.model.caches[&op.cache];
        // SAFETY: see the note in `ops`.
        self.launch("decode", self.cache_bytes(op, shape), cubes, |grid| unsafe {
            decode_mma::decode_mma::launch_unchecked(
                self.client,
                grid,
                units(spec.units()),
                self.heads(op),
                self.table(),
                self.reach(op),
                buffer(keys),
                buffer(values),
                buffer(&partial),
                self.sink(out),
                u32::from(writes),
                spec,
            );
        });
        self.merge(&partial, shape, splits, out);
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

    pub fn prefill(&self, op: &Attention, spec: prefill::Spec, out: &Target) -> Result<()> {
        let shape = spec.shape;
        let bytes = 2 * shape.heads() * self.count * shape.padded();
        let queries = self.model.scratch(Scratch::Halves, bytes)?;
        self.place_heads(op, shape, Some(&queries));
        let splits = self.flash_splits(op, shape, spec.queries(), spec.keys, spec.slices());
        let (spans, tiles) = (self.shape.spans, self.count * shape.group / spec.queries());
        let cubes = [splits * shape.kv_heads * spec.slices(), tiles + spans, 1];
        let partial = self.partial(shape, splits)?;
        let (name, launch) = if self.hardware.level == Level::Wgmma {
            let launch = flash_wgmma::flash_wgmma::launch_unchecked;
            ("flash wgmma", launch as unsafe fn(_, _, _, _, _, _, _, _, _, _))
        } else {
            ("flash mma", flash_mma::flash_mma::launch_unchecked as _)
        };
        // SAFETY: see the note in `ops`.
        self.launch(name, 0, cubes, |grid| unsafe {
            let (quads, words) = (buffer(&queries), buffer(&queries));
            launch(
                self.client,
                grid,
                units(spec.units()),
                OperandsLaunch::new(quads, words, self.count, self.constant(0), splits, spans),
                self.table(),
                self.reach(op),
                self.cache(op),
                buffer(&partial),
                self.sink(out),
                spec,
            );
        });
        self.merge(&partial, shape, splits, out);
        Ok(())
    }
}
