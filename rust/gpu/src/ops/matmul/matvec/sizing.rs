//! Sizes a `matvec` for the device: its kernel, and each cube's share of the tiles.

use super::spec::{Form, InputNorm, Mode, Room, Spec};
use crate::device::hardware::{Hardware, Level};
use crate::ops::common::math::Join;
use crate::weights::Piece;
use crate::weights::layout::TILE;

/// A matvec runs one cube on each core, so that the input is rounded there only once.
const UNITS: usize = 1024;

/// Words of weights that a lane of so large a cube has registers for.
const LANE_WORDS: usize = 36;

/// More would take room from the L1 cache, on cards where the two are one memory.
const SHARED_BYTES: usize = 48 << 10;

/// Tiles of outputs that a cube must have room for, before it has any for a table or for staged floats.
const FEWEST_TILES: usize = 8;

/// What a dense job's cube loads before those of the experts beside it know what to load.
const HEAD_START: usize = 72 << 10;

/// A product, but for its weights.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub chunks: usize,
    pub norm: Option<InputNorm>,
    pub gate: Option<Join>,
    pub mode: Mode,
    /// The fewest for [`Spec::fours`].
    pub fours: usize,
    /// That it can expect to run on.
    pub cores: usize,
}

/// The input is rounded where the device has dot products of bytes, and room for it in shared memory.
pub fn spec(hardware: &Hardware, pieces: &[Piece], wanted: Wanted) -> Option<Spec> {
    let Wanted { chunks, norm, gate, mode, .. } = wanted;
    let block = hardware.block(UNITS);
    let quantized = pieces.iter().any(|piece| piece.layout.float().is_none());
    let words = pieces.iter().map(|piece| piece.layout.loaded_words()).max()?;
    let (across, tiles) =
        (block.lanes / TILE, pieces.iter().map(|piece| piece.tiles).sum::<usize>());
    // As many loads in flight as registers allow, but no more than it takes to cover the matrix.
    let enough = (tiles * mode.copies() * chunks).div_ceil(across * block.teams() * wanted.cores);
    let most = (LANE_WORDS / words).clamp(1, 4);
    let most = if hardware.software { 1 } else { most.min(enough.next_power_of_two()) };
    let steps = (most.div_ceil(2)..=most)
        .rev()
        .min_by_key(|steps| chunks.next_multiple_of(across * steps))?;
    let mut plain = Spec {
        block,
        chunks,
        steps,
        tiles: 0,
        norm,
        form: if quantized && !hardware.emulates_dots { Form::Rounded } else { Form::InPlace },
        fours: 1,
        table: 0,
        gate,
        mode,
        hints: hardware.level >= Level::Mma,
        rounds: enough.div_ceil(steps).min(3),
    };
    plain.fours =
        plain.portions().div_ceil(block.units).max(wanted.fours).next_power_of_two().min(4);
    // Under NVIDIA's Vulkan driver, a table of 16 codes is the quicker in place.
    let codebooks = pieces.iter().filter(|piece| piece.layout.lookup().is_none());
    let ample = Spec {
        form: if quantized { plain.form } else { Form::Staged },
        table: codebooks.map(|piece| piece.layout.table_words()).max().unwrap_or(0),
        ..plain
    };
    let most_outputs = (block.units / TILE).min((tiles / plain.sides()).next_multiple_of(16));
    let within = |spec: Spec, fewest: usize, bytes: usize| {
        let all = (fewest..=most_outputs).rev();
        all.map(|outputs| Spec { tiles: outputs * spec.sides(), ..spec })
            .find(|spec| Room::of(&[*spec]).bytes() <= bytes.min(hardware.shared_bytes))
    };
    within(ample, FEWEST_TILES, SHARED_BYTES)
        .or_else(|| within(plain, 1, SHARED_BYTES))
        .or_else(|| within(plain, 1, usize::MAX))
        .or_else(|| {
            // Experts that are too many to sum in one kernel are better off with a kernel more.
            within(Spec { form: Form::InPlace, ..plain }, 1, usize::MAX)
                .filter(|it| !it.is_summed())
        })
}

/// The tiles for each cube of each piece, for a grid of `rows` rows. Cubes come in whole waves, and
/// the one with the most bytes gives up tiles for as long as there are cubes to take them.
pub fn shares(hardware: &Hardware, pieces: &[(&Piece, &Spec)], rows: usize) -> Vec<usize> {
    let cubes = |shares: &[usize]| -> usize {
        let each = pieces.iter().zip(shares);
        each.map(|((piece, spec), &share)| piece.tiles.div_ceil(share) * spec.choices()).sum()
    };
    let mut shares: Vec<_> =
        pieces.iter().map(|(piece, spec)| piece.tiles.min(spec.tiles)).collect();
    let most = (cubes(&shares) * rows).next_multiple_of(hardware.cores) / rows;
    let routed = pieces.iter().any(|(_, spec)| spec.mode != Mode::Dense);
    let load = |at: usize, share: usize| {
        let (piece, spec) = pieces[at];
        let start = if routed && spec.mode == Mode::Dense { HEAD_START } else { 0 };
        (share * piece.bytes / piece.tiles).saturating_sub(start)
    };
    let mut open: Vec<_> = (0..pieces.len()).collect();
    while let Some(&fullest) = open.iter().max_by_key(|&&at| load(at, shares[at])) {
        let sides = pieces[fullest].1.sides();
        shares[fullest] -= sides;
        if shares[fullest] == 0 || cubes(&shares) > most {
            shares[fullest] += sides;
            open.retain(|&it| it != fullest);
        }
    }
    shares
}
