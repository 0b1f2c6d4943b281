//! Sizes a `matvec` for the device, and launches it.

use cubecl::prelude::*;

use super::{InputNorm, Mode, PartLaunch};
use crate::device::hardware::Hardware;
use crate::ops::common::math::Join;
use crate::ops::matmul::{Operand, Routes, matvec};
use crate::ops::{Pass, Target, matrix, units};
use crate::weights::layout::TILE;
use crate::weights::{Piece, Product};

/// The most matrices that one `matvec` takes.
const PARTS: usize = 3;

/// A matvec runs one cube on each core, so that the input is rounded there only once.
const MATVEC_UNITS: usize = 1024;

/// Words of weights that a lane of so large a cube has registers for.
const LANE_WORDS: usize = 36;

/// More would take room from the L1 cache, on cards where the two are one memory.
const MATVEC_SHARED_BYTES: usize = 48 << 10;

/// The input is rounded where the device has dot products of bytes, and room for it in shared memory.
fn matvec_spec(
    hardware: &Hardware,
    pieces: &[Piece],
    chunks: usize,
    norm: Option<InputNorm>,
    gate: Option<Join>,
    mode: Mode,
) -> Option<matvec::Spec> {
    let block = hardware.block(MATVEC_UNITS);
    let quantized = pieces.iter().any(|piece| piece.layout.float().is_none());
    let sides = 1 + usize::from(gate.is_some());
    let words = pieces.iter().map(|piece| piece.layout.loaded_words()).max()?;
    let (across, tiles) =
        (block.lanes / TILE, pieces.iter().map(|piece| piece.tiles).sum::<usize>());
    let copies = match mode {
        Mode::Route(routing) => routing.used,
        Mode::Summed(count) | Mode::Heads(count) => count,
        Mode::Dense | Mode::Listed => 1,
    };
    // As many loads in flight as registers allow, but no more than it takes to cover the matrix.
    let enough = (tiles * copies * chunks).div_ceil(across * block.teams() * hardware.cores);
    let most = (LANE_WORDS / words).clamp(1, 4).min(enough.next_power_of_two());
    let most = if hardware.software { 1 } else { most };
    let steps = (most.div_ceil(2)..=most)
        .rev()
        .min_by_key(|steps| chunks.next_multiple_of(across * steps))?;
    let specs = (1..=block.units / TILE).rev().map(|outputs| matvec::Spec {
        block,
        chunks,
        steps,
        tiles: outputs * sides,
        norm,
        rounds: quantized && !hardware.emulates_dots,
        gate,
        mode,
    });
    let fits =
        |spec: &matvec::Spec, bytes: usize| spec.shared_bytes() <= bytes.min(hardware.shared_bytes);
    let within = |bytes: usize| specs.clone().find(|spec| fits(spec, bytes));
    within(MATVEC_SHARED_BYTES).or_else(|| within(usize::MAX)).or_else(|| {
        // Experts that are too many to sum in one kernel are better off with a kernel more.
        let mut unrounded = specs.clone().map(|spec| matvec::Spec { rounds: false, ..spec });
        unrounded.find(|spec| fits(spec, usize::MAX) && !matches!(mode, Mode::Summed(_)))
    })
}

/// The tiles for each cube of each piece: about equal bytes, in whole waves of cubes.
fn shares(hardware: &Hardware, pieces: &[Piece], spec: &matvec::Spec, rows: usize) -> Vec<usize> {
    let sides = 1 + usize::from(spec.gate.is_some());
    let bytes: usize = pieces.iter().map(|piece| piece.bytes).sum();
    let cut = |waves: usize| {
        let cubes = waves * hardware.cores / rows;
        let share = |piece: &Piece| {
            piece.tiles.div_ceil((cubes * piece.bytes / bytes).max(1)).next_multiple_of(sides)
        };
        pieces.iter().map(share).collect::<Vec<_>>()
    };
    (1..)
        .map(cut)
        .find(|shares| shares.iter().all(|&share| share <= spec.tiles))
        .unwrap_or_default()
}

impl Pass<'_> {
    /// One for each launch; nothing where `matvec` cannot take this product.
    pub fn matvec_specs(
        &self,
        product: &Product,
        x: &Operand,
        gate: Option<Join>,
        mode: Mode,
    ) -> Option<Vec<matvec::Spec>> {
        let spec = |pieces| matvec_spec(self.hardware, pieces, product.chunks, x.norm, gate, mode);
        product.pieces.chunks(PARTS).map(spec).collect()
    }

    pub fn matvec(
        &self,
        product: &Product,
        x: &Operand,
        specs: &[matvec::Spec],
        routes: Option<&Routes>,
        rows: usize,
        out: &Target,
    ) {
        for (pieces, spec) in product.pieces.chunks(PARTS).zip(specs) {
            let (mut parts, mut end) = (SequenceArg::new(), 0);
            for (piece, share) in pieces.iter().zip(shares(self.hardware, pieces, spec, rows)) {
                let cubes = piece.tiles.div_ceil(share);
                parts.push(PartLaunch::new(
                    matrix(piece),
                    end,
                    cubes,
                    share,
                    piece.tiles,
                    piece.outputs,
                    piece.column,
                    piece.first_expert,
                    piece.experts,
                ));
                end += cubes;
            }
            let (mut input, mut folded) = (self.input(x), SequenceArg::new());
            if let Some((columns, rest)) =
                self.index.checked_sub(1).and_then(|index| self.folded(index))
            {
                input = self.input(&Operand { columns, norm: x.norm });
                folded.push(rest);
            }
            let reads = match spec.mode {
                Mode::Dense => 1,
                Mode::Summed(used) => rows * used,
                Mode::Route(_) | Mode::Listed | Mode::Heads(_) => rows,
            };
            let bytes = reads * pieces.iter().map(|piece| piece.bytes).sum::<usize>();
            let kernel = match spec.mode {
                Mode::Listed | Mode::Summed(_) => "matvec down",
                Mode::Dense | Mode::Route(_) | Mode::Heads(_) => "matvec",
            };
            // SAFETY: see the note in `ops`.
            self.launch(kernel, bytes, [end, rows, 1], |grid| unsafe {
                let dim = units(spec.block.units);
                matvec::matvec::launch_unchecked(
                    self.client,
                    grid,
                    dim,
                    parts,
                    input,
                    folded,
                    self.router(routes),
                    self.prefetch(self.next_product()).0,
                    self.sink(out),
                    *spec,
                );
            });
        }
    }
}
