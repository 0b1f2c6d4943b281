//! What every kernel for several tokens is given, and which of that is a cube's own.

use cubecl::prelude::*;

use super::nvidia::ring::Ring;
use super::prepare::PADDING;
use crate::ops::common::Quad;
use crate::ops::common::rows::NONE;
use crate::weights::reader::{self, Matrix};

/// All that a many-token product takes but its weights and its sink.
#[derive(CubeLaunch, CubeType)]
pub struct Batch {
    /// From `prepare`, with room for `places` rows.
    pub halves: Box<[Quad]>,
    pub scales: Box<[f32]>,
    pub places: usize,
    pub row_quads: usize,
    pub count: usize,
    /// From `route::sort`. `tiles_at` is 0 for a product without experts.
    pub order: Box<[u32]>,
    pub pairs_at: usize,
    pub tiles_at: usize,
    pub chunks: usize,
    /// Chunks for each split along the columns, a multiple of 4. Split `z` writes from row
    /// `z * count` on, for `sum_splits`.
    pub span: usize,
    /// Tiles of one expert.
    pub tiles: usize,
    pub outputs: usize,
    pub column: usize,
    pub first_expert: usize,
    pub experts: usize,
    /// A `tiled::Lead`.
    pub lead: u32,
}

/// This cube's expert among the matrix's own; beyond `experts` where it has no work.
#[cube]
pub fn expert_of(batch: &Batch) -> usize {
    let mut expert = 0usize;
    if batch.tiles_at != 0 {
        expert = batch.order[batch.tiles_at + CUBE_POS_X as usize] as usize - batch.first_expert;
    }
    expert
}

/// The output row of a prepared row, or [`NONE`].
#[cube]
pub fn destination(batch: &Batch, place: usize) -> u32 {
    let mut row =
        select(place < batch.count, (CUBE_POS_Z as usize * batch.count + place) as u32, NONE);
    if batch.tiles_at != 0 {
        row = batch.order[batch.pairs_at + place];
    }
    row
}

/// The steps of `depth` chunks that are this cube's.
#[cube]
pub fn own_steps(
    batch: &Batch,
    #[comptime] depth: usize,
    #[comptime] passes: usize,
) -> (usize, usize) {
    let first = CUBE_POS_Z as usize * batch.span * passes;
    let all = if comptime![passes > 1] { passes * padded_chunks(batch) } else { batch.chunks };
    (first / depth, (min(first + batch.span * passes, all) + comptime![depth - 1]) / depth)
}

#[cube]
fn padded_chunks(batch: &Batch) -> usize {
    (batch.chunks + comptime![PADDING / 32 - 1]) / comptime![PADDING / 32] * comptime![PADDING / 32]
}

/// The weights' chunk for a chunk of the prepared input, and whether their low half is meant.
/// Past a row's end the input is zeros, so any chunk will do.
#[cube]
pub fn weight_chunk(batch: &Batch, chunk: usize, #[comptime] passes: usize) -> (usize, bool) {
    let own = if comptime![passes > 1] { chunk % padded_chunks(batch) } else { chunk };
    (min(own, batch.chunks - 1), chunk >= 2 * padded_chunks(batch))
}

/// A row's bias, which only the first split adds.
#[cube]
pub fn own_bias(matrix: &Matrix, row: usize) -> f32 {
    select(CUBE_POS_Z == 0, reader::bias(matrix, row), 0.0f32)
}

/// A piece of a product, and the cubes that multiply it, counted along the rows. Pieces in
/// different formats share a launch, since a second one would start microseconds late.
#[derive(CubeLaunch, CubeType)]
pub struct Part {
    pub matrix: Matrix,
    pub batch: Batch,
    pub first_cube: usize,
    pub cubes: usize,
    /// For the kernels in `nvidia`.
    #[cube(comptime)]
    pub ring: Ring,
}

/// The number that the cube at `position` has within one of `count` parts, and whether it belongs to that part.
#[cube]
pub fn cube_within(part: &Part, position: usize, #[comptime] count: usize) -> (usize, bool) {
    let (mut cube, mut own) = (position, true.runtime());
    if comptime![count > 1] {
        // This wraps around where the cube belongs to an earlier part.
        cube -= part.first_cube;
        own = cube < part.cubes;
    }
    (cube, own)
}
