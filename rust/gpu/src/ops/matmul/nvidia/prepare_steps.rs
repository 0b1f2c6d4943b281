//! Turns rows into the halves that `mma_small_batch` multiplies.
//!
//! Each step of 128 columns is scaled to peak at 1024 by itself, so half a plane can convert it without
//! hearing from the rest of the row. A few rows then take many cubes, and hardly longer than an empty
//! kernel. Only a norm's divisor, which goes into the scales, needs a whole row in one cube.
//!
//! The halves lie as [8 rows, step, quad of a chunk, lane], and the scales as [8 rows, step, row].

use cubecl::prelude::*;

use crate::ops::common::math::{BlockShape, cube_sum, dot, peak_bits, team_max};
use crate::ops::common::overlap::{admit_next, await_previous, prefetch_constants};
use crate::ops::common::rows::Input;
use crate::ops::common::{Floats, Quad};
use crate::ops::matmul::matvec::InputNorm;
use crate::ops::matmul::prepare::{PADDING, places_of};
use crate::weights::reader::{high_or_low, pack};

/// With more, a cube has no room beside the product ahead.
const UNITS: usize = 256;
/// Lanes that share a step. Each has an *eight* of columns, which makes a quad of halves.
const STEP_LANES: usize = PADDING / 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub cols: usize,
    pub norm: Option<InputNorm>,
    /// As in `prepare::Spec`.
    pub passes: usize,
    pub copies: usize,
}

impl Spec {
    fn steps(&self) -> usize {
        self.cols.div_ceil(PADDING)
    }

    pub fn units(&self) -> usize {
        (self.steps() * STEP_LANES).next_multiple_of(32).min(UNITS)
    }

    /// Eights for each unit.
    fn rounds(&self) -> usize {
        self.norm.map_or(1, |_| (self.steps() * STEP_LANES).div_ceil(self.units()))
    }

    /// For each row.
    pub fn cubes(&self) -> usize {
        (self.steps() * STEP_LANES).div_ceil(self.rounds() * self.units())
    }
}

/// Where the quad of a row's eight lies.
#[cube]
pub fn quad_of_lanes(place: usize, eight: usize, row_quads: usize) -> usize {
    place / 8 * 8 * row_quads + eight / 16 * 128 + eight % 4 * 32 + place % 8 * 4 + eight / 4 % 4
}

/// The grid is [rows, cubes of a row]. For `order` and `early`, see `prepare::prepare`.
#[cube(launch_unchecked)]
pub fn prepare_steps(
    x: &Input,
    order: &[u32],
    halves: &mut [Quad],
    scales: &mut [f32],
    early: u32,
    #[comptime] spec: Spec,
) {
    if early != 0 {
        admit_next();
    }
    let (units, rounds, steps) = comptime![(spec.units(), spec.rounds(), spec.steps())];
    let (first, last) =
        (CUBE_POS_Y as usize * units + UNIT_POS as usize, comptime![spec.cols / 4 - 1]);
    let gained = comptime![spec.norm.is_some_and(|norm| norm.gain)];
    prefetch_constants::<Floats>(&x.gain, comptime![4 * spec.cols * usize::from(gained)]);
    await_previous();
    let (start, places) = (x.start + CUBE_POS_X as usize * x.stride, places_of(order, spec.copies));
    let (mut values, mut squares) = (Array::<Floats>::new(comptime![2 * rounds]), 0.0f32.runtime());
    #[unroll]
    for i in 0..comptime![2 * rounds] {
        let four = 2 * first + comptime![i / 2 * 2 * units + i % 2];
        let (loaded, mut value) = (x.values[start + min(four, last)], Floats::new(0.0f32));
        if four <= last {
            value = loaded;
        }
        squares = dot(value, value, squares);
        if gained {
            value *= x.gain[min(four, last)];
        }
        values[i] = value;
    }
    let mut peaks = Array::<f32>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        let (low, high) = (values[comptime![2 * round]], values[comptime![2 * round + 1]]);
        let peak = peak_bits(low, peak_bits(high, 0x0d00_0000u32));
        peaks[round] = f32::reinterpret(team_max::<u32>(peak, STEP_LANES));
        let (inverse, eight) =
            (Floats::new(1024.0f32 / peaks[round]), first + comptime![round * units]);
        #[unroll]
        for pass in 0..spec.passes {
            let mut quad = Quad::empty();
            #[unroll]
            for word in 0..4usize {
                let mut four = if comptime![word < 2] { low * inverse } else { high * inverse };
                if comptime![spec.passes > 1] {
                    four = high_or_low(four, comptime![pass == 1].runtime());
                }
                let odd = comptime![word % 2];
                quad.insert(word, pack(four.extract(odd), four.extract(comptime![odd + 2])));
            }
            let (own, all) =
                comptime![(pass * steps * STEP_LANES, spec.passes * steps * STEP_LANES)];
            if eight < comptime![steps * STEP_LANES] {
                #[unroll]
                for copy in 0..comptime![spec.copies.max(1)] {
                    halves[quad_of_lanes(places[copy], own + eight, all.runtime())] = quad;
                }
            }
        }
    }
    let mut factor = comptime![1.0f32 / 1024.0].runtime();
    if comptime![spec.norm.is_some()] {
        let (norm, block) = comptime![(spec.norm.unwrap(), BlockShape { units, lanes: 32 })];
        let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
        let mean = cube_sum(squares, &mut parts, block) * comptime![1.0 / norm.width as f32];
        factor *= (mean + comptime![norm.epsilon.get()]).inverse_sqrt();
    }
    #[unroll]
    for round in 0..rounds {
        let step = (first + comptime![round * units]) / STEP_LANES;
        if (first % STEP_LANES == 0) & (step < steps) {
            #[unroll]
            for copy in 0..comptime![spec.copies.max(1)] {
                let place = places[copy];
                scales[(place / 8 * steps + step) * 8 + place % 8] = peaks[round] * factor;
            }
        }
    }
}
