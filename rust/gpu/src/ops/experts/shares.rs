//! Routing as a node of its own: any score, a bias on the choice, and groups of experts.
//!
//! A cube takes one token, and keeps its scores and keys in shared memory. It writes a share for
//! every expert, so that the experts' kernels choose from those just as they do from logits, and
//! never take an index from a value.

use cubecl::prelude::*;
use cuca_graph::{Groups, Route, Score};

use super::route::rank;
use crate::ops::common::math::{
    BlockShape, LOWEST, cube_max, cube_sum, from_ordinal, ordinal, sigmoid,
};
use crate::ops::common::overlap::await_previous;
use crate::ops::common::rows::{Sink, Source, put, read};
use crate::ops::{Pass, Target, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    block: BlockShape,
    experts: usize,
    used: usize,
    softmax: bool,
    renormalise: bool,
    biased: bool,
    groups: Option<Groups>,
}

/// How many of `count` keys from `first` on come before the one at `own`.
#[cube]
fn ahead_of(keys: &[u32], own: usize, first: usize, #[comptime] count: usize) -> usize {
    let mut ahead = 0u32;
    for other in first..first + count {
        let (key, mine) = (keys[other], keys[own]);
        ahead += u32::cast_from((key > mine) | ((key == mine) & (other < own)));
    }
    ahead as usize
}

/// Gives the lowest key to the experts of all but the best groups.
#[cube]
fn exclude(keys: &mut [u32], #[comptime] groups: Groups, #[comptime] spec: Spec) {
    let (unit, size) = (UNIT_POS as usize, comptime![spec.experts / groups.count]);
    let mut best = Shared::<[f32]>::new_slice(comptime![groups.count * groups.best]);
    let mut worth = Shared::<[u32]>::new_slice(groups.count);
    for expert in range_stepped(unit, spec.experts, spec.block.units) {
        let place = ahead_of(&*keys, expert, expert / size * size, size);
        if place < groups.best {
            best[expert / size * groups.best + place] = from_ordinal(keys[expert]);
        }
    }
    sync_cube();
    for group in range_stepped(unit, groups.count, spec.block.units) {
        let mut sum = 0.0f32;
        for place in 0..groups.best {
            sum += best[group * groups.best + place];
        }
        worth[group] = ordinal(sum);
    }
    sync_cube();
    for expert in range_stepped(unit, spec.experts, spec.block.units) {
        if ahead_of(&worth, expert / size, 0usize, groups.count) >= groups.used {
            keys[expert] = 0u32;
        }
    }
    sync_cube();
}

/// A score, or for a softmax its numerator.
#[cube]
fn mass(logit: f32, peak: f32, #[comptime] spec: Spec) -> f32 {
    if spec.softmax { (logit - peak).exp() } else { sigmoid(logit) }
}

#[cube(launch_unchecked)]
pub fn shares(logits: &Source, bias: &[f32], sink: &mut Sink, #[comptime] spec: Spec) {
    await_previous();
    let (unit, token, block) = (UNIT_POS as usize, CUBE_POS_X as usize, comptime![spec.block]);
    let mut peak = LOWEST.runtime();
    if spec.softmax {
        for expert in range_stepped(unit, spec.experts, block.units) {
            peak = max(peak, read(logits, token, expert));
        }
        let mut peaks = Shared::<[f32]>::new_slice(comptime![block.teams()]);
        peak = cube_max::<f32>(peak, &mut peaks, block);
    }
    let mut masses = 0.0f32;
    for expert in range_stepped(unit, spec.experts, block.units) {
        masses += mass(read(logits, token, expert), peak, spec);
    }
    let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
    let all = cube_sum(masses, &mut parts, block);

    let mut scores = Shared::<[f32]>::new_slice(spec.experts);
    let mut keys = Shared::<[u32]>::new_slice(spec.experts);
    for expert in range_stepped(unit, spec.experts, block.units) {
        let mut key = read(logits, token, expert);
        let mut score = mass(key, peak, spec);
        if spec.softmax {
            score /= all;
        }
        if spec.biased {
            key = score + bias[expert];
        } else if comptime![spec.groups.is_some()] {
            key = score;
        }
        scores[expert] = score;
        keys[expert] = ordinal(key);
    }
    sync_cube();
    if comptime![spec.groups.is_some()] {
        exclude(&mut keys, comptime![spec.groups.unwrap()], spec);
    }
    let mut chosen = Shared::<[u32]>::new_slice(spec.used);
    rank(&keys, &mut chosen, spec.used.runtime(), spec.experts, block.lanes);

    let mut total = f32::new(comptime![if spec.renormalise { Route::TINY } else { 1.0 }]);
    if spec.renormalise {
        for i in 0..spec.used {
            total += scores[chosen[i] as usize];
        }
    }
    // By its bits, since a compiler may assume that no float is a NaN.
    let is_nan = (u32::reinterpret(all) & 0x7fff_ffffu32) > 0x7f80_0000u32;
    for expert in range_stepped(unit, spec.experts, block.units) {
        let mut share = 0.0f32;
        for i in 0..spec.used {
            share = select(chosen[i] as usize == expert, scores[expert] / total, share);
        }
        put(sink, token, expert, select(is_nan, all, share));
    }
}

impl Pass<'_> {
    pub fn route(&self, op: &Route, out: &Target) {
        let spec = Spec {
            block: self.hardware.block(op.logits.width),
            experts: op.logits.width,
            used: op.used,
            softmax: op.score == Score::Softmax,
            renormalise: op.renormalise,
            biased: op.bias.is_some(),
            groups: op.groups,
        };
        // SAFETY: see the note in `ops`.
        self.launch("shares", 0, [self.count, 1, 1], |grid| unsafe {
            shares::launch_unchecked(
                self.client,
                grid,
                units(spec.block.units),
                self.source(Some(op.logits)),
                self.constant(0),
                self.sink(out),
                spec,
            );
        });
    }
}
