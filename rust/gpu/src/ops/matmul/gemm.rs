//! A product for many tokens, on any device.
//!
//! A cube makes a tile of 16 to 128 tokens by 32 to 256 rows (`tiles.json`), in stages of 32 or 64
//! columns. A stage loads into registers while the one before is multiplied, and its weights are then
//! unpacked to halves in shared memory, since portable matrix fragments load only from there. The matrix
//! units multiply them, or plain lanes where a device has none.

use cubecl::prelude::*;
use half::f16;

use super::batch::{
    Batch, Part, cube_within, destination, expert_of, own_bias, own_steps, weight_chunk,
};
use crate::cubecl_ext::shuffle::plane_size;
use crate::ops::common::math::{Join, dot, join, put_halves, unrolls};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{NONE, Sink, finish, operands};
use crate::ops::common::{Floats, Halves, Quad};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// The shape that a device's matrix units multiply, and the size of its planes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixUnit {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The widest that a plane can be. A cube is sized for that, and idles any spare planes.
    pub plane: usize,
    pub plane_is_fixed: bool,
    /// Sums can be stored to an array of halves, as SPIR-V allows.
    pub stores_anywhere: bool,
}

/// What one cube computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiling {
    pub tokens: usize,
    pub rows: usize,
    /// What one plane computes of that.
    pub plane_tokens: usize,
    pub plane_rows: usize,
    /// Chunks in a stage.
    pub depth: usize,
    /// Buffers in shared memory: 1 or 2.
    pub stages: usize,
    /// Stages on their way from memory, in registers. Times `depth`, it divides 4.
    pub ahead: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub tiling: Tiling,
    /// Without one, 16 x 16 units stand in for one plane.
    pub unit: Option<MatrixUnit>,
    pub gate: Option<Join>,
}

impl Spec {
    fn planes(&self) -> usize {
        self.tiling.tokens / self.tiling.plane_tokens * (self.tiling.rows / self.tiling.plane_rows)
    }

    pub fn units(&self) -> usize {
        self.planes() * self.unit.map_or(256, |unit| unit.plane)
    }

    fn fragment(&self) -> (usize, usize) {
        self.unit.map_or((16, 16), |unit| (unit.m, unit.n))
    }

    /// Quads from one row of a stage to the next; the odd one spreads rows over the banks.
    fn pitch(&self) -> usize {
        4 * self.tiling.depth + 1
    }

    fn stage_quads(&self) -> usize {
        (self.tiling.tokens + self.tiling.rows) * self.pitch()
    }

    /// Tokens that leave through shared memory at a time.
    fn staged_tokens(&self) -> usize {
        self.fragment().0
    }

    /// Floats from one of them to the next.
    fn results_pitch(&self) -> usize {
        self.tiling.rows + 4
    }

    /// Whether they take the stages' room. NVIDIA's Vulkan driver gives all of a core's cubes 48 KiB.
    fn reuses_stages(&self) -> bool {
        self.unit.is_some_and(|unit| unit.stores_anywhere)
    }

    /// The quads of halves, and the floats, in shared memory.
    fn shared_arrays(&self) -> (usize, usize) {
        let quads = self.tiling.stages * self.stage_quads();
        let floats = self.staged_tokens() * self.results_pitch();
        if self.reuses_stages() { (quads.max(floats / 4), 0) } else { (quads, floats) }
    }

    pub fn shared_bytes(&self) -> usize {
        16 * self.shared_arrays().0 + 4 * self.shared_arrays().1
    }
}

#[cube]
pub fn plane_index(#[comptime] unit: MatrixUnit) -> usize {
    if unit.plane_is_fixed {
        UNIT_POS as usize / unit.plane
    } else {
        UNIT_POS as usize / plane_size()
    }
}

#[cube]
pub fn zeros(#[comptime] unit: MatrixUnit) -> cmma::Matrix<f32> {
    let ident = comptime![cmma::MatrixIdent::Accumulator];
    cmma::Matrix::<f32>::from_value(
        ident,
        unit.m,
        unit.n,
        unit.k,
        cmma::MatrixLayout::Undefined,
        0.0,
    )
}

/// A fragment of rows that are `pitch` halves apart.
#[cube]
pub fn fragment(
    tile: &[Halves],
    #[comptime] pitch: usize,
    #[comptime] ident: cmma::MatrixIdent,
    #[comptime] layout: cmma::MatrixLayout,
    #[comptime] unit: MatrixUnit,
) -> cmma::Matrix<f16> {
    // SAFETY: the load fills it before any use.
    let mut matrix =
        unsafe { cmma::Matrix::<f16>::uninitialized(ident, unit.m, unit.n, unit.k, layout) };
    cmma::load(&mut matrix, tile, comptime![pitch as u32]);
    matrix
}

/// The token that quad `at` of a stage's input belongs to. Eight quads are stored together, and where those are
/// two tokens', only tokens that are four apart meet no bank twice.
#[cube]
fn token_of(at: usize, #[comptime] across: usize) -> usize {
    let nth = at / across;
    if comptime![across == 4] { nth / 8 * 8 + nth % 2 * 4 + nth / 2 % 4 } else { nth }
}

/// A stage on its way from global to shared memory.
#[derive(CubeType)]
struct InFlight {
    inputs: Array<Quad>,
    weights: Array<u32>,
}

#[cube]
fn fetch(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    cube: usize,
    step: usize,
    next: &mut InFlight,
    #[comptime] spec: Spec,
) {
    let (tiling, units) = comptime![(spec.tiling, spec.units())];
    let (across, chunks) = comptime![(4 * tiling.depth, tiling.rows * tiling.depth)];

    #[unroll]
    for i in 0..comptime![(tiling.tokens * across).div_ceil(units)] {
        let at = (comptime![i * units] + UNIT_POS as usize) % comptime![tiling.tokens * across];
        let place = CUBE_POS_X as usize * tiling.tokens + token_of(at, across);
        next.inputs[i] = batch.halves[place * batch.row_quads + step * across + at % across];
    }
    #[unroll]
    for i in 0..comptime![chunks.div_ceil(units)] {
        let at = (comptime![i * units] + UNIT_POS as usize) % chunks;
        let tile = cube * comptime![tiling.rows / TILE] + at / comptime![TILE * tiling.depth];
        let tile = expert * batch.tiles + min(tile, batch.tiles - 1);
        let start = reader::tile_start(tile, batch.chunks, comptime![matrix.layout]);
        let (chunk, _) = weight_chunk(
            batch,
            step * tiling.depth + at / TILE % tiling.depth,
            comptime![matrix.layout.passes()],
        );
        reader::load(matrix, start, at % TILE, chunk, batch.chunks, &mut next.weights, i);
    }
}

#[cube]
fn unpack(
    matrix: &Matrix,
    batch: &Batch,
    step: usize,
    next: &InFlight,
    stages: &mut [Halves],
    base: usize,
    #[comptime] spec: Spec,
) {
    let (tiling, units, pitch) = comptime![(spec.tiling, spec.units(), spec.pitch())];
    let (across, chunks) = comptime![(4 * tiling.depth, tiling.rows * tiling.depth)];
    #[unroll]
    for i in 0..comptime![(tiling.tokens * across).div_ceil(units)] {
        let at = comptime![i * units] + UNIT_POS as usize;
        if comptime![(i + 1) * units <= tiling.tokens * across].runtime()
            | (at < comptime![tiling.tokens * across])
        {
            put_halves(stages, base + token_of(at, across) * pitch + at % across, next.inputs[i]);
        }
    }
    #[unroll]
    for i in 0..comptime![chunks.div_ceil(units)] {
        let at = comptime![i * units] + UNIT_POS as usize;
        if comptime![(i + 1) * units <= chunks].runtime() | (at < chunks) {
            let (row, chunk) =
                (at / comptime![TILE * tiling.depth] * TILE + at % TILE, at / TILE % tiling.depth);
            let (own, low) =
                weight_chunk(batch, step * tiling.depth + chunk, comptime![matrix.layout.passes()]);
            let record = reader::record(&next.weights, at % TILE, own, i, comptime![matrix.layout]);
            // Larger tiles have no register to spare.
            let zero = if comptime![tiling.tokens <= 32] {
                (matrix.bias_at >> 31) as u32
            } else {
                0u32.runtime()
            };
            let words = reader::halves(matrix, &record, low, zero);
            #[unroll]
            for eight in 0..4usize {
                let mut quad = Quad::empty();
                #[unroll]
                for word in 0..4usize {
                    quad.insert(word, words[comptime![4 * eight + word]]);
                }
                put_halves(stages, base + (tiling.tokens + row) * pitch + 4 * chunk + eight, quad);
            }
        }
    }
}

#[cube]
fn multiply_on_units(
    stages: &[Halves],
    base: usize,
    sums: &Sequence<cmma::Matrix<f32>>,
    #[comptime] spec: Spec,
) {
    let (tiling, unit, pitch) = comptime![(spec.tiling, spec.unit.unwrap(), spec.pitch())];
    let (across, plane) = (comptime![tiling.rows / tiling.plane_rows], plane_index(unit));
    let inputs = 2 * (base + plane / across * comptime![tiling.plane_tokens * pitch]);
    let weights = 2 * (base + (tiling.tokens + plane % across * tiling.plane_rows) * pitch);
    let columns = comptime![tiling.plane_rows / unit.n];
    if comptime![unit.plane_is_fixed].runtime() | (plane < comptime![spec.planes()]) {
        #[unroll]
        for slice in 0..comptime![32 * tiling.depth / unit.k] {
            let mut right = Sequence::<cmma::Matrix<f16>>::new();
            #[unroll]
            for c in 0..columns {
                let tile =
                    &stages[weights + comptime![2 * c * unit.n * pitch + slice * unit.k / 4]..];
                right.push(fragment(
                    tile,
                    comptime![8 * pitch],
                    cmma::MatrixIdent::B,
                    cmma::MatrixLayout::ColMajor,
                    unit,
                ));
            }
            #[unroll]
            for r in 0..comptime![tiling.plane_tokens / unit.m] {
                let tile =
                    &stages[inputs + comptime![2 * r * unit.m * pitch + slice * unit.k / 4]..];
                let left = fragment(
                    tile,
                    comptime![8 * pitch],
                    cmma::MatrixIdent::A,
                    cmma::MatrixLayout::RowMajor,
                    unit,
                );
                #[unroll]
                for c in 0..columns {
                    let sum = &sums[comptime![r * columns + c]];
                    cmma::execute(&left, &right[c], sum, sum);
                }
            }
        }
    }
}

#[cube]
fn multiply_on_lanes(
    stages: &[Halves],
    base: usize,
    sums: &mut Array<f32>,
    #[comptime] spec: Spec,
) {
    let (tiling, pitch) = comptime![(spec.tiling, spec.pitch())];
    let (unit, columns) = (UNIT_POS as usize, comptime![tiling.rows / 16]);
    for four in 0..comptime![8 * tiling.depth] {
        let mut weights = Array::<Floats>::new(columns);
        #[unroll]
        for c in 0..columns {
            let row = comptime![tiling.tokens + 16 * c] + unit % 16;
            weights[c] = Floats::cast_from(stages[2 * (base + row * pitch) + four]);
        }
        #[unroll]
        for r in 0..comptime![tiling.tokens / 16] {
            let input = Floats::cast_from(
                stages[2 * (base + (comptime![16 * r] + unit / 16) * pitch) + four],
            );
            #[unroll]
            for c in 0..columns {
                sums[comptime![r * columns + c]] =
                    dot(input, weights[c], sums[comptime![r * columns + c]]);
            }
        }
    }
}

/// Float number `at` of the staged results.
#[cube]
fn staged_sum(stages: &[Halves], results: &[f32], at: usize, #[comptime] spec: Spec) -> f32 {
    if comptime![spec.reuses_stages()] {
        let two = Vector::<f32, Const<2>>::reinterpret(stages[at / 2]);
        select(at % 2 == 0, two.extract(0usize), two.extract(1usize))
    } else {
        results[at]
    }
}

/// Finishes one fragment's height of tokens, number `round`.
#[cube]
fn write_out(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    cube: usize,
    stages: &[Halves],
    results: &[f32],
    round: usize,
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    let (tiling, m) = comptime![(spec.tiling, spec.fragment().0)];
    let sides = comptime![if spec.gate.is_some() { 2usize } else { 1usize }];
    let outputs = comptime![tiling.rows / sides];
    let across = comptime![outputs.min(spec.units())];
    let down = comptime![(spec.units() / across).min(spec.staged_tokens())];
    let unrolled = unrolls();
    let together = comptime![if !unrolled { 1 } else { (spec.staged_tokens() / down).min(8) }];
    for local in range_stepped(UNIT_POS as usize % across, outputs, across) {
        let output = cube * outputs + local;
        let own_row = local / TILE * comptime![sides * TILE] + local % TILE;
        if (output < batch.outputs) & (UNIT_POS as usize / across < down) {
            let row = expert * batch.tiles * TILE + cube * tiling.rows + own_row;
            let (bias, up_bias) =
                (own_bias(matrix, row), own_bias(matrix, row + comptime![(sides - 1) * TILE]));
            let own_factor = reader::row_factor(matrix, row);
            let up_factor = reader::row_factor(matrix, row + comptime![(sides - 1) * TILE]);
            for first in range_stepped(
                UNIT_POS as usize / across,
                comptime![spec.staged_tokens()],
                comptime![down * together],
            ) {
                // All loads come first, so that their latencies overlap.
                let mut targets = Array::<u32>::new(together);
                let mut loaded = Array::<f32>::new(comptime![3 * together]);
                #[unroll]
                for i in 0..together {
                    let staged = first + comptime![i * down];
                    let place = CUBE_POS_X as usize * tiling.tokens + round * m + staged;
                    targets[i] = destination(batch, place);
                    let target = select(targets[i] == NONE, 0usize, targets[i] as usize);
                    let (factor, residual) = operands(&*sink, target, batch.column + output);
                    loaded[comptime![3 * i]] = batch.scales[place];
                    loaded[comptime![3 * i + 1]] = factor;
                    loaded[comptime![3 * i + 2]] = residual;
                }
                #[unroll]
                for i in 0..together {
                    let at =
                        (first + comptime![i * down]) * comptime![spec.results_pitch()] + own_row;
                    let mut value = fma(
                        staged_sum(stages, results, at, spec) * own_factor,
                        loaded[comptime![3 * i]],
                        bias,
                    );
                    if comptime![spec.gate.is_some()] {
                        let up = fma(
                            staged_sum(stages, results, at + TILE, spec) * up_factor,
                            loaded[comptime![3 * i]],
                            up_bias,
                        );
                        value = join(value, up, comptime![spec.gate.unwrap()]);
                    }
                    if targets[i] != NONE {
                        let (factor, residual) =
                            (loaded[comptime![3 * i + 1]], loaded[comptime![3 * i + 2]]);
                        finish(
                            sink,
                            targets[i] as usize,
                            batch.column + output,
                            value,
                            factor,
                            residual,
                        );
                    }
                }
            }
        }
    }
}

/// The grid is [tiles of tokens, tiles of rows, splits].
#[cube(launch_unchecked)]
pub fn gemm(parts: Sequence<Part>, sink: &mut Sink, #[comptime] spec: Spec) {
    await_previous();
    let (quads, floats) = comptime![spec.shared_arrays()];
    let mut stages = Shared::<[Halves]>::new_aligned_slice(comptime![2 * quads], 32usize);
    let mut results = Shared::<[f32]>::new_aligned_slice(comptime![floats.max(1)], 32usize);
    #[unroll]
    for i in 0..parts.len() {
        let (cube, own) = cube_within(&parts[i], CUBE_POS_Y as usize, parts.len());
        if own {
            multiply_part(&parts[i], cube, &mut stages, &mut results, sink, spec);
        }
    }
}

#[cube]
fn multiply_part(
    part: &Part,
    cube: usize,
    stages: &mut [Halves],
    results: &mut [f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    let (matrix, batch) = (&part.matrix, &part.batch);
    let (tiling, units) = comptime![(spec.tiling, spec.units())];
    let (m, n) = comptime![spec.fragment()];
    let (rounds, columns) = comptime![(tiling.plane_tokens / m, tiling.plane_rows / n)];
    let expert = expert_of(batch);
    if expert >= batch.experts {
        terminate!();
    }
    let mut fragments = Sequence::<cmma::Matrix<f32>>::new();
    let mut sums =
        Array::<f32>::new(comptime![if spec.unit.is_some() { 1 } else { rounds * columns }]);
    #[unroll]
    for i in 0..comptime![rounds * columns] {
        if comptime![spec.unit.is_some()] {
            fragments.push(zeros(comptime![spec.unit.unwrap()]));
        } else {
            sums[i] = 0.0f32;
        }
    }
    let (first, end) =
        own_steps(batch, comptime![tiling.depth * tiling.ahead], comptime![matrix.layout.passes()]);
    let (last, mut flights) = (end * tiling.ahead - 1, Sequence::<InFlight>::new());
    #[unroll]
    for i in 0..tiling.ahead {
        let mut next = InFlight {
            inputs: Array::<Quad>::new(comptime![
                (4 * tiling.tokens * tiling.depth).div_ceil(units)
            ]),
            weights: Array::<u32>::new(comptime![
                (tiling.rows * tiling.depth).div_ceil(units) * matrix.layout.loaded_words()
            ]),
        };
        fetch(matrix, batch, expert, cube, first * tiling.ahead + i, &mut next, spec);
        flights.push(next);
    }
    let mut turn = first;
    while turn < end {
        #[unroll]
        for i in 0..tiling.ahead {
            let (step, next) = (turn * tiling.ahead + i, flights.index_mut(i));
            let base = step % tiling.stages * comptime![spec.stage_quads()];
            unpack(matrix, batch, step, &*next, stages, base, spec);
            sync_cube();
            fetch(matrix, batch, expert, cube, min(step + tiling.ahead, last), next, spec);
            if comptime![spec.unit.is_some()] {
                multiply_on_units(&*stages, base, &fragments, spec);
            } else {
                multiply_on_lanes(&*stages, base, &mut sums, spec);
            }
            if comptime![tiling.stages == 1] {
                sync_cube();
            }
        }
        // This adds nothing, but hides the count of turns: NVIDIA's Vulkan compiler would unroll a large
        // tile's loop past the size of the instruction cache.
        if comptime![tiling.tokens >= 128] {
            turn += turn >> 30;
        }
        turn += 1;
    }

    let pitch = comptime![spec.results_pitch()];
    for round in 0..comptime![tiling.tokens / m] {
        sync_cube();
        #[unroll]
        for r in 0..rounds {
            if round % rounds == r {
                #[unroll]
                for c in 0..columns {
                    if comptime![spec.unit.is_some()] {
                        let (across, plane) = (
                            comptime![tiling.rows / tiling.plane_rows],
                            plane_index(comptime![spec.unit.unwrap()]),
                        );
                        let at = plane % across * tiling.plane_rows + comptime![c * n];
                        if plane / across == round / rounds {
                            let sum = &fragments[comptime![r * columns + c]];
                            let layout = comptime![cmma::MatrixLayout::RowMajor];
                            if comptime![spec.reuses_stages()] {
                                let stride = comptime![2 * pitch as u32];
                                cmma::store(&mut stages[at / 2..], sum, stride, layout);
                            } else {
                                cmma::store(
                                    &mut results[at..],
                                    sum,
                                    comptime![pitch as u32],
                                    layout,
                                );
                            }
                        }
                    } else {
                        let unit = UNIT_POS as usize;
                        results[unit / 16 * pitch + comptime![16 * c] + unit % 16] =
                            sums[comptime![r * columns + c]];
                    }
                }
            }
        }
        sync_cube();
        write_out(matrix, batch, expert, cube, &*stages, &*results, round, sink, spec);
    }
}
