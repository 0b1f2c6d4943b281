//! A product for one token, at the speed of memory.
//!
//! A core runs one cube of up to 1,024 units, which takes an equal run of the 8-row tiles. It starts
//! loading them, rounds the input to 8 bits in shared memory while they arrive, and applies the norm's
//! divisor only to the sums. So a layer needs no kernel for norms or rounding. A *team* of lanes covers
//! 8 rows and 1 to 4 chunks a lane, an *item*; the items' sums meet in shared memory, where one unit
//! finishes each output.

mod folded;
mod folding;
mod input;
mod items;
mod launch;
mod pipeline;

use cubecl::prelude::*;

use super::nvidia::prefetch::Prefetch;
use crate::ops::common::math::{BlockShape, Join};
use crate::ops::common::overlap::{await_previous, prefetch_constants};
use crate::ops::common::rows::{Input, Sink};
use crate::ops::common::{Floats, Quad, Real};
use crate::ops::experts::route::{Router, Routing, choose};
use crate::weights::layout::TILE;
use crate::weights::reader::Matrix;
use folded::Folded;
use pipeline::multiply;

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
    /// One of a token's this many heads, by that head's matrix.
    Heads(usize),
}

impl Mode {
    /// Whether the weights to load depend on the kernel ahead.
    fn is_routed(self) -> bool {
        !matches!(self, Self::Dense | Self::Heads(_))
    }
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
    pub block: BlockShape,
    pub chunks: usize,
    /// Chunks that a lane has in flight.
    pub steps: usize,
    /// The most tiles that a cube takes.
    pub tiles: usize,
    pub norm: Option<InputNorm>,
    /// Whether quantized parts multiply the rounded input. Without it they multiply in floats.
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
        self.block.lanes / TILE * self.steps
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

    fn gain_bytes(&self) -> usize {
        self.norm.filter(|norm| norm.gain).map_or(0, |norm| 4 * norm.width)
    }

    fn routing(&self) -> Routing {
        match self.mode {
            Mode::Route(routing) => routing,
            _ => Routing { experts: 1, used: self.inputs(), ..Routing::default() },
        }
    }

    pub fn shared_bytes(&self) -> usize {
        let routing = self.routing();
        let small = self.block.teams() + routing.experts + routing.used;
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
pub struct Scratch {
    /// Two quads a chunk.
    codes: Shared<[Quad]>,
    measures: Shared<[Floats]>,
    squares: Shared<[f32]>,
    sums: Shared<[f32]>,
    keys: Shared<[u32]>,
    chosen: Shared<[u32]>,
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
        squares: Shared::<[f32]>::new_slice(comptime![spec.block.teams()]),
        sums: Shared::<[f32]>::new_slice(comptime![spec.tiles * TILE * spec.tile_items()]),
        keys: Shared::<[u32]>::new_slice(routing.experts),
        chosen: Shared::<[u32]>::new_slice(routing.used),
    };
    prefetch_constants::<Floats>(&x.gain, comptime![spec.gain_bytes()]);
    // Which expert to load depends on the kernel ahead. A dense product waits in `multiply`.
    if comptime![spec.mode.is_routed()] {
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
            spec.block.units,
        );
        expert = scratch.chosen[row % routing.used] as usize;
    } else if comptime![spec.mode == Mode::Listed] {
        expert = router.routes[2 * row] as usize;
    } else if comptime![matches!(spec.mode, Mode::Heads(_))] {
        expert = row % comptime![if let Mode::Heads(heads) = spec.mode { heads } else { 1 }];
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
