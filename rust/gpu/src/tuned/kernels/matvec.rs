//! A product for one token, at the speed of memory.
//!
//! Each cube takes a run of tiles. It starts loading them, rounds the input to 8 bits in shared
//! memory while they arrive, and applies the norm's divisor only to the sums. So a layer needs no
//! kernel for norms or rounding. A *team* of lanes covers 8 rows and some chunks of them, an
//! *item*; the items' sums meet in shared memory, where one unit finishes each output.

use cubecl::prelude::*;

use super::folded::{Folded, fold};
use super::math::{Crew, Join, dot, join, strided_sum, team_sum, unrolls};
use super::nvidia::overlap::{await_previous, overlaps};
use super::nvidia::prefetch::{Prefetch, request};
use super::reader::{self, Matrix};
use super::rounded::{self, round_half};
use super::route::{Router, Routing, choose};
use super::rows::{Input, Sink, finish, operands};
use super::{Floats, Quad, Real};
use crate::tuned::layout::TILE;

/// Which matrix a row of the grid multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// A token, by the matrix itself.
    Dense,
    /// A pair's token, by the expert that this kernel chooses for it.
    Route(Routing),
    /// A pair's own row, by its expert.
    Listed,
    /// Each of a token's this many pairs by its expert, summed by their shares.
    Summed(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputNorm {
    /// The columns before padding.
    pub width: usize,
    pub epsilon: Real,
    pub gain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub crew: Crew,
    pub chunks: usize,
    /// Chunks that a lane has in flight.
    pub steps: usize,
    /// The most tiles that a cube takes.
    pub tiles: usize,
    pub norm: Option<InputNorm>,
    /// Whether any part is quantized, and so needs the rounded input.
    pub rounds: bool,
    /// Tiles alternate between gate and up.
    pub gate: Option<Join>,
    pub mode: Mode,
}

impl Spec {
    fn inputs(&self) -> usize {
        if let Mode::Summed(used) = self.mode { used } else { 1 }
    }

    fn item_chunks(&self) -> usize {
        self.crew.lanes / TILE * self.steps
    }

    /// Items along one row of one matrix.
    fn segments(&self) -> usize {
        self.chunks.div_ceil(self.item_chunks())
    }

    fn tile_items(&self) -> usize {
        self.segments() * self.inputs()
    }

    fn rounded_chunks(&self) -> usize {
        if self.rounds { self.chunks * self.inputs() } else { 1 }
    }

    fn routing(&self) -> Routing {
        match self.mode {
            Mode::Route(routing) => routing,
            _ => Routing { experts: 1, used: self.inputs(), renormalise: false, scaled: false },
        }
    }

    pub fn shared_bytes(&self) -> usize {
        let routing = self.routing();
        let small = self.crew.teams() + routing.experts + routing.used;
        48 * self.rounded_chunks() + 4 * (self.tiles * TILE * self.tile_items() + small) + 128
    }
}

/// A matrix, and the cubes that multiply it.
#[derive(CubeLaunch, CubeType)]
pub struct Part {
    pub matrix: Matrix,
    pub first_cube: usize,
    pub cubes: usize,
    /// Tiles for each cube.
    pub share: usize,
    /// Tiles of one expert.
    pub tiles: usize,
    pub outputs: usize,
    /// Where its outputs start.
    pub column: usize,
    pub first_expert: usize,
    pub experts: usize,
}

#[derive(CubeType)]
struct Scratch {
    /// Two quads a chunk.
    codes: Shared<[Quad]>,
    measures: Shared<[Floats]>,
    squares: Shared<[f32]>,
    sums: Shared<[f32]>,
    keys: Shared<[u32]>,
    chosen: Shared<[u32]>,
}

#[cube]
fn gained(x: &Input, at: usize, value: Floats, #[comptime] norm: Option<InputNorm>) -> Floats {
    if comptime![norm.is_some_and(|norm| norm.gain)] { value * x.gain[at] } else { value }
}

/// The 16 values that a unit rounds in a round, times their gain, and the sum of their squares.
#[cube]
fn load_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    round: usize,
    values: &mut Array<Floats>,
    #[comptime] spec: Spec,
) -> f32 {
    let halves = comptime![2 * spec.chunks * spec.inputs()];
    let (wanted, mut squares) = (round * spec.crew.units + UNIT_POS as usize, 0.0f32.runtime());
    if wanted - UNIT_POS as usize % spec.crew.lanes < halves {
        let half = min(wanted, comptime![halves - 1]);
        #[unroll]
        for i in 0..folded.len() {
            fold(x, folded.index_mut(i), 4 * half, values, spec.crew.lanes);
        }
        #[unroll]
        for i in 0..4usize {
            let value = if folded.len() == 0 { x.values[start + 4 * half + i] } else { values[i] };
            squares = dot(value, value, squares);
            values[i] = gained(x, 4 * half + i, value, spec.norm);
        }
    }
    select(wanted < halves, squares, 0.0f32)
}

/// Goes on from the first round of [`load_input`]. Two neighbouring units share a scale.
#[cube]
fn round_input(
    x: &Input,
    folded: &mut Sequence<Folded>,
    start: usize,
    values: &mut Array<Floats>,
    first_squares: f32,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) {
    let (unit, crew) = (UNIT_POS as usize, comptime![spec.crew]);
    let halves = comptime![2 * spec.chunks * spec.inputs()];
    let mut squares = first_squares;
    #[unroll(unrolls(crew.lanes))]
    for round in 0..comptime![halves.div_ceil(crew.units)] {
        if comptime![halves > crew.units] {
            if round > 0 {
                squares += load_input(x, folded, start, round, values, spec);
            }
        }
        let half = round * crew.units + unit;
        if half - unit % crew.lanes < halves {
            if spec.rounds {
                let (codes, measures) = round_half(&*values);
                if half < halves {
                    scratch.codes[half] = codes;
                    if half % 2 == 0 {
                        scratch.measures[half / 2] = measures;
                    }
                }
            }
        }
    }
    if comptime![spec.norm.is_some()] {
        squares = team_sum(squares, crew.lanes);
        if unit % crew.lanes == 0 {
            scratch.squares[unit / crew.lanes] = squares;
        }
    }
}

/// The chunk of an item's step for this lane, which may lie past the row's end.
#[cube]
fn chunk_of(item: usize, #[comptime] step: usize, #[comptime] spec: Spec) -> usize {
    let lanes = comptime![spec.crew.lanes];
    item % comptime![spec.segments()] * comptime![spec.item_chunks()]
        + comptime![step * lanes / TILE]
        + UNIT_POS as usize % lanes / TILE
}

#[cube]
fn within_row(chunk: usize, #[comptime] spec: Spec) -> usize {
    if comptime![spec.chunks % spec.item_chunks() == 0] {
        chunk
    } else {
        min(chunk, comptime![spec.chunks - 1])
    }
}

#[cube]
fn load_item(
    part: &Part,
    first_tile: usize,
    item: usize,
    scratch: &Scratch,
    raw: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    let mut tile = first_tile + item / comptime![spec.tile_items()];
    if comptime![matches!(spec.mode, Mode::Summed(_))] {
        let choice = item / comptime![spec.segments()] % comptime![spec.inputs()];
        tile += scratch.chosen[choice] as usize * part.tiles;
    }
    let start = reader::tile_start(tile, spec.chunks, comptime![part.matrix.layout]);
    #[unroll]
    for step in 0..spec.steps {
        let chunk = within_row(chunk_of(item, step, spec), spec);
        reader::load(&part.matrix, start, UNIT_POS as usize % TILE, chunk, spec.chunks, raw, step);
    }
}

#[cube]
fn item_dot(
    matrix: &Matrix,
    item: usize,
    x: &Input,
    x_start: usize,
    scratch: &Scratch,
    raw: &Array<u32>,
    #[comptime] spec: Spec,
) -> f32 {
    let layout = comptime![matrix.layout];
    let before = item / comptime![spec.segments()] % comptime![spec.inputs()] * spec.chunks;
    let mut sum = 0.0f32;
    #[unroll]
    for step in 0..spec.steps {
        let wanted = chunk_of(item, step, spec);
        let chunk = within_row(wanted, spec);
        let record = reader::record(raw, UNIT_POS as usize % TILE, chunk, step, layout);
        let mut own = 0.0f32;
        if comptime![layout.float().is_some()] {
            #[unroll]
            for four in 0..8usize {
                let at = 8 * (before + chunk) + four;
                let input = gained(x, at, x.values[x_start + at], spec.norm);
                own = dot(reader::floats(matrix, &record, four), input, own);
            }
        } else {
            let (weights, at) = (rounded::unpack(matrix, &record), before + chunk);
            let (first, second) = (scratch.codes[2 * at], scratch.codes[2 * at + 1]);
            own = rounded::product(&weights, first, second, scratch.measures[at], own, layout);
        }
        sum += select(wanted == chunk, own, 0.0f32);
    }
    sum
}

/// One row's product, from its items' sums.
#[cube]
fn row_total(
    part: &Part,
    first_tile: usize,
    row: usize,
    divisor: f32,
    scratch: &Scratch,
    shares: &Array<f32>,
    #[comptime] spec: Spec,
) -> f32 {
    let mut total = 0.0f32;
    #[unroll]
    for input in 0..comptime![spec.inputs()] {
        let first = (row / TILE * comptime![spec.inputs()] + input) * comptime![spec.segments()];
        let mut sum = 0.0f32;
        #[unroll(unrolls(spec.crew.lanes))]
        for segment in 0..comptime![spec.segments()] {
            sum += scratch.sums[(first + segment) * TILE + row % TILE];
        }
        let mut tile = first_tile;
        if comptime![matches!(spec.mode, Mode::Summed(_))] {
            tile += scratch.chosen[input] as usize * part.tiles;
        }
        total += shares[input] * fma(sum, divisor, reader::bias(&part.matrix, tile * TILE + row));
    }
    total
}

#[cube]
fn multiply(
    part: &Part,
    expert: usize,
    x: &Input,
    folded: &mut Sequence<Folded>,
    router: &Router,
    prefetch: &Sequence<Prefetch>,
    sink: &mut Sink,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) {
    let (unit, row, crew) = (UNIT_POS as usize, CUBE_POS_Y as usize, comptime![spec.crew]);
    let own_tile = (CUBE_POS_X as usize - part.first_cube) * part.share;
    let tiles = min(part.share, part.tiles - own_tile);
    let first_tile = expert * part.tiles + own_tile;
    let items = tiles * comptime![spec.tile_items()];
    let x_row = row * comptime![spec.inputs()]
        / comptime![if let Mode::Route(routing) = spec.mode { routing.used } else { 1 }];
    let x_start = x.start + x_row * x.stride;
    let overlapping = overlaps();
    let weights_first = comptime![overlapping && spec.mode == Mode::Dense];
    let loads_input = comptime![spec.rounds || spec.norm.is_some()];
    // Loads return in order, so the input's must not queue behind the weights', unless the input is
    // not ready. Declaring `raw` above these loads costs NVIDIA's Vulkan driver up to 7%.
    let (mut values, mut squares) = (Array::<Floats>::new(4usize), 0.0f32.runtime());
    if comptime![loads_input && !weights_first] {
        squares = load_input(x, folded, x_start, 0usize, &mut values, spec);
    }
    // The first teams are busy with the input.
    let mut item = comptime![crew.teams() - 1] - unit / crew.lanes;
    let mut raw = Array::<u32>::new(comptime![spec.steps * part.matrix.layout.loaded_words()]);
    if item < items {
        load_item(part, first_tile, item, &*scratch, &mut raw, spec);
    }
    if weights_first {
        await_previous();
        if loads_input {
            squares = load_input(x, folded, x_start, 0usize, &mut values, spec);
        }
    }

    let sides = comptime![if spec.gate.is_some() { 2usize } else { 1usize }];
    let output = own_tile / sides * TILE + unit;
    let finishes = (unit < tiles / sides * TILE) & (output < part.outputs);
    let (mut factor, mut residual) = (1.0f32.runtime(), 0.0f32.runtime());
    if finishes {
        let (loaded_factor, loaded_residual) = operands(&*sink, row, part.column + output);
        factor = loaded_factor;
        residual = loaded_residual;
    }

    if comptime![loads_input] {
        round_input(x, folded, x_start, &mut values, squares, scratch, spec);
        sync_cube();
    }
    while item < items {
        let own = item_dot(&part.matrix, item, x, x_start, &*scratch, &raw, spec);
        let at = item * TILE + unit % TILE;
        item += comptime![crew.teams()];
        if item < items {
            load_item(part, first_tile, item, &*scratch, &mut raw, spec);
        }
        let sum = strided_sum(own, TILE, crew.lanes);
        if unit % crew.lanes < TILE {
            scratch.sums[at] = sum;
        }
    }
    request(prefetch, CUBE_POS_X as usize * crew.units + unit);
    sync_cube();

    if finishes {
        let mut divisor = 1.0f32;
        if comptime![spec.norm.is_some()] {
            let norm = comptime![spec.norm.unwrap()];
            let mut squares = 0.0f32;
            #[unroll]
            for team in 0..comptime![(2 * spec.chunks).div_ceil(crew.lanes).min(crew.teams())] {
                squares += scratch.squares[team];
            }
            divisor =
                fma(squares, comptime![1.0 / norm.width as f32], comptime![norm.epsilon.get()])
                    .inverse_sqrt();
        }
        let mut shares = Array::<f32>::new(comptime![spec.inputs()]);
        #[unroll]
        for input in 0..comptime![spec.inputs()] {
            shares[input] = 1.0f32;
            if comptime![matches!(spec.mode, Mode::Summed(_))] {
                shares[input] = f32::reinterpret(router.routes[2 * (x_row + input) + 1]);
            }
        }
        let first = unit / TILE * comptime![sides * TILE] + unit % TILE;
        let mut value = row_total(part, first_tile, first, divisor, &*scratch, &shares, spec);
        if comptime![spec.gate.is_some()] {
            let up = row_total(part, first_tile, first + TILE, divisor, &*scratch, &shares, spec);
            value = join(value, up, comptime![spec.gate.unwrap()]);
        }
        finish(sink, row, part.column + output, value, factor, residual);
    }
}

/// The grid is [cubes of all parts, output rows].
#[cube(launch_unchecked)]
pub fn matvec(
    parts: Sequence<Part>,
    x: &Input,
    folded: &mut Sequence<Folded>,
    router: &mut Router,
    prefetch: Sequence<Prefetch>,
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    let (unit, row, routing) = (UNIT_POS as usize, CUBE_POS_Y as usize, comptime![spec.routing()]);
    let mut scratch = Scratch {
        codes: Shared::<[Quad]>::new_slice(comptime![2 * spec.rounded_chunks()]),
        measures: Shared::<[Floats]>::new_slice(comptime![spec.rounded_chunks()]),
        squares: Shared::<[f32]>::new_slice(comptime![spec.crew.teams()]),
        sums: Shared::<[f32]>::new_slice(comptime![spec.tiles * TILE * spec.tile_items()]),
        keys: Shared::<[u32]>::new_slice(routing.experts),
        chosen: Shared::<[u32]>::new_slice(routing.used),
    };
    // Which expert to load depends on the kernel ahead. A dense product waits in `multiply`.
    if comptime![spec.mode != Mode::Dense] {
        await_previous();
    }
    let mut expert = 0usize;
    if comptime![matches!(spec.mode, Mode::Route(_))] {
        let publish = (CUBE_POS_X == 0) & (row % routing.used == 0);
        choose(
            router,
            row / routing.used,
            publish,
            &mut scratch.keys,
            &mut scratch.chosen,
            routing,
            spec.crew.units,
        );
        expert = scratch.chosen[row % routing.used] as usize;
    } else if comptime![spec.mode == Mode::Listed] {
        expert = router.routes[2 * row] as usize;
    } else if comptime![spec.mode != Mode::Dense] {
        if unit < routing.used {
            scratch.chosen[unit] = router.routes[2 * (row * routing.used + unit)];
        }
        sync_cube();
    }
    #[unroll]
    for i in 0..parts.len() {
        let part = &parts[i];
        // Both differences wrap around where this cube belongs to another part.
        let own_expert = expert - part.first_expert;
        if (CUBE_POS_X as usize - part.first_cube < part.cubes) & (own_expert < part.experts) {
            multiply(part, own_expert, x, folded, &*router, &prefetch, sink, &mut scratch, spec);
        }
    }
}
