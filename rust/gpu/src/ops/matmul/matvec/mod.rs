//! A product for one token, at the speed of memory.
//!
//! A core runs one cube of up to 1,024 units, which takes an equal run of the 8-row tiles. It starts
//! loading them, rounds the input to 8 bits in shared memory while they arrive, and applies the norm's
//! divisor only to the sums. So a layer needs no kernel for norms or rounding. A *team* of lanes covers
//! 8 rows and 1 to 4 chunks a lane, an *item*; the items' sums meet in shared memory, where one unit
//! finishes each output.
//!
//! A launch costs about as much as reading 6 MB, so one does the work of its node's neighbours where it
//! can: a norm before it (`folded`), a convolution after it (`convolved`), and another product, as a
//! second *job* on cubes of its own.

mod ahead;
mod convolved;
mod folded;
mod input;
mod items;
mod launch;
mod neighbours;
mod outputs;
mod pipeline;
mod sizing;
mod spec;
pub mod stream;

use cubecl::prelude::*;

use crate::cubecl_ext::baked::{Baked, bakes};
use crate::ops::common::overlap::{
    admit_next, await_previous, await_without_admitting, prefetch_constants,
};
use crate::ops::common::rows::{Input, Sink};
use crate::ops::common::{Floats, Quad};
use crate::ops::experts::route::{Router, choose};
use crate::weights::reader::Matrix;
use ahead::Ahead;
use convolved::Convolved;
use folded::Folded;
use pipeline::multiply;
use spec::Room;
pub use spec::{InputNorm, Mode, Spec};

/// A matrix, and the cubes that multiply it.
#[derive(CubeLaunch, CubeType)]
pub struct Part {
    pub matrix: Matrix,
    /// Within its job.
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
    #[cube(comptime)]
    pub biased: bool,
}

/// What a product reads. With [`Mode::Route`] its cubes take a token's choices in turn.
#[derive(CubeLaunch, CubeType)]
pub struct Job {
    pub parts: Sequence<Baked<Part>>,
    pub x: Baked<Input>,
    pub first_cube: usize,
    pub cubes: usize,
    #[cube(comptime)]
    pub spec: Spec,
}

/// What a job writes. It has at most one of each neighbour.
#[derive(CubeLaunch, CubeType)]
pub struct Results {
    pub sink: Baked<Sink>,
    pub folded: Sequence<Folded>,
    pub convolved: Sequence<Convolved>,
}

bakes!(Job: [first_cube, cubes], []);
bakes!(Part: [first_cube, cubes, share, tiles, outputs, column, first_expert, experts], []);
bakes!(Input: [stride], [start = 0usize]);
bakes!(Router: [logits.start, logits.stride], []);
bakes!(Sink: [stride, factor.stride, residual.stride], [
    start = 0usize, factor.start = 0usize, residual.start = 0usize, scale = 1f32, total_scale = 1f32
]);

/// A cube's place in its job.
#[derive(CubeType)]
pub struct Place {
    pub cube: usize,
    /// Of the output: a token, or a pair.
    pub row: usize,
    pub expert: usize,
}

/// See [`Room`].
#[derive(CubeType)]
pub struct Scratch {
    codes: Shared<[Quad]>,
    floats: Shared<[Floats]>,
    squares: Shared<[f32]>,
    sums: Shared<[f32]>,
    table: Shared<[u32]>,
    keys: Shared<[u32]>,
    chosen: Shared<[u32]>,
}

/// Finds which expert the cube multiplies, for which it may wait for the kernel ahead.
#[cube]
fn locate(
    cube: usize,
    router: &mut Router,
    scratch: &mut Scratch,
    #[comptime] spec: Spec,
) -> Place {
    let (row, routing) = (CUBE_POS_Y as usize, comptime![spec.routing()]);
    if comptime![matches!(spec.mode, Mode::Route(_))] {
        prefetch_constants::<f32>(&router.scales, comptime![routing.constant_bytes()]);
        await_without_admitting();
        let (choice, publish) = (cube % routing.used, cube == comptime![routing.used - 1]);
        choose(
            router,
            row,
            choice + 1,
            publish,
            &mut scratch.keys,
            &mut scratch.chosen,
            routing,
            spec.block,
        );
        // Only now, so that the next kernel's guess finds these routes.
        admit_next();
        let expert = scratch.chosen[choice] as usize;
        Place { cube: cube / routing.used, row: row * routing.used + choice, expert }
    } else if comptime![spec.mode == Mode::Listed] {
        await_previous();
        Place { cube, row, expert: router.routes[2 * row] as usize }
    } else {
        let heads = comptime![if let Mode::Heads(heads) = spec.mode { heads } else { 1 }];
        Place { cube, row, expert: row % heads }
    }
}

/// The grid is [cubes of all jobs, tokens], or for [`Mode::Listed`] and [`Mode::Heads`], pairs.
#[cube(launch_unchecked)]
pub fn matvec(
    jobs: Sequence<Baked<Job>>,
    results: &mut Sequence<Results>,
    router: &mut Baked<Router>,
    ahead: Sequence<Ahead>,
    #[comptime] room: Room,
) {
    let mut scratch = Scratch {
        codes: Shared::<[Quad]>::new_slice(room.codes),
        floats: Shared::<[Floats]>::new_slice(room.floats),
        squares: Shared::<[f32]>::new_slice(room.squares),
        sums: Shared::<[f32]>::new_slice(room.sums),
        table: Shared::<[u32]>::new_slice(room.table),
        keys: Shared::<[u32]>::new_slice(room.keys),
        chosen: Shared::<[u32]>::new_slice(room.chosen),
    };
    #[unroll]
    for number in 0..jobs.len() {
        let job = &jobs[number];
        let spec = comptime![job.spec];
        // Under Vulkan, scalars are read from memory, and each test of them is a wait before the first
        // weights are asked for. So there is none where the outcome is certain.
        let (job_count, part_count) = (jobs.len(), job.parts.len());
        let only_job = comptime![job_count == 1];
        let only_part = comptime![only_job && part_count == 1 && spec.mode == Mode::Dense];
        // These differences wrap around where the cube belongs to a later job or part.
        let cube = CUBE_POS_X as usize - job.first_cube;
        if only_job.runtime() | (cube < job.cubes) {
            prefetch_constants::<Floats>(&job.x.gain, comptime![spec.gain_bytes()]);
            let place = locate(cube, router, &mut scratch, spec);
            #[unroll]
            for i in 0..job.parts.len() {
                let part = &job.parts[i];
                let own = (place.cube - part.first_cube < part.cubes)
                    & (place.expert - part.first_expert < part.experts);
                if only_part.runtime() | own {
                    let results = results.index_mut(number);
                    multiply(part, &place, &job.x, &*router, &ahead, results, &mut scratch, spec);
                }
            }
        }
    }
}
