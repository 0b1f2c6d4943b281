//! The two options that have operands of their own: a bias by distance, and a choice of blocks.
//! Only `attend` has both. `flash` and `flash_lanes` have the bias.

use cubecl::prelude::*;

use super::heads::{DISTANCES, Shape};
use crate::ops::common::rows::{Sources, read};

/// See [`cuca_graph::Relative`]. Its two operands come first among the extras.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bias {
    pub rank: usize,
    pub extent: usize,
}

/// See [`cuca_graph::Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sparse {
    pub size: usize,
    pub budget: usize,
}

/// Floats that a lane keeps for one head's bias, where a `squad` of lanes shares it.
pub fn bias_floats(shape: Shape, squad: usize) -> usize {
    shape.bias.map_or(0, |bias| bias.rank.div_ceil(squad)) + 1
}

/// Loads a lane's part of head `number`'s operands into place `h` of `own`.
#[cube]
pub fn load_bias(
    extras: &Sources,
    row: usize,
    number: usize,
    own: &mut Array<f32>,
    #[comptime] h: usize,
    #[comptime] squad: usize,
    #[comptime] shape: Shape,
) {
    let (rank, each) = comptime![(shape.bias.unwrap().rank, bias_floats(shape, squad))];
    #[unroll]
    for i in 0..comptime![each - 1] {
        let wanted = comptime![i * squad] + UNIT_POS as usize % squad;
        let x = read(&extras.all[0usize], row, number * rank + min(wanted, comptime![rank - 1]));
        own[comptime![h * each + i]] = select(wanted < rank, x, 0.0f32);
    }
    own[comptime![h * each + each - 1]] =
        read(&extras.all[1usize], row, number) * comptime![-1.0 / squad as f32];
}

/// A lane's part of the bias of a key that is `distance` back. That wraps around for a later key.
#[cube]
pub fn lane_bias(
    own: &Array<f32>,
    constants: &[f32],
    distance: usize,
    #[comptime] h: usize,
    #[comptime] squad: usize,
    #[comptime] shape: Shape,
) -> f32 {
    let (bias, each) = comptime![(shape.bias.unwrap(), bias_floats(shape, squad))];
    let mut sum = 0.0f32;
    if distance < bias.extent {
        let column = comptime![shape.constant_at(DISTANCES) + bias.extent - 1] - distance;
        #[unroll]
        for i in 0..comptime![each - 1] {
            let part = min(i * squad + UNIT_POS as usize % squad, comptime![bias.rank - 1]);
            sum = fma(own[i + comptime![h * each]], constants[part * bias.extent + column], sum);
        }
    }
    sum + own[comptime![h * each + each - 1]]
}

/// How many keys a query sees, if the next position is `end`.
#[cube]
pub fn chosen_keys(end: usize, #[comptime] sparse: Sparse) -> usize {
    min(end / sparse.size, sparse.budget) * sparse.size + end % sparse.size
}

/// The position of a query's key `number`. Whatever the list holds, it is one that has been written.
#[cube]
pub fn key_position(
    extras: &Sources,
    row: usize,
    number: usize,
    position: usize,
    #[comptime] shape: Shape,
) -> usize {
    if comptime![shape.sparse.is_some()] {
        let sparse = comptime![shape.sparse.unwrap()];
        let list = &extras.all[comptime![if shape.bias.is_some() { 2usize } else { 0usize }]];
        let (whole, entry) = ((position + 1) / sparse.size, number / sparse.size);
        let listed = u32::cast_from(read(list, row, min(entry, comptime![sparse.budget - 1])));
        let block = select(entry < sparse.budget, min(listed as usize, whole - 1), whole);
        select(whole > sparse.budget, block * sparse.size + number % sparse.size, number)
    } else {
        number
    }
}
