//! Turns rows into the halves that the matrix units multiply.
//!
//! A cube of up to 512 units holds a row in its registers, so that the row is read once.
//! It is scaled to peak at 1024, so that no activation overflows, and its scale (with the
//! norm's divisor) is applied to the f32 sums. Each four columns are stored in the order 0 2 1 3,
//! as weights unpack.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::matvec::InputNorm;
use super::splits::{Parts, finish_four};
use crate::ops::common::math::{BlockShape, cube_max, cube_sum, dot, peak_bits};
use crate::ops::common::overlap::{admit_next, await_previous, prefetch_constants};
use crate::ops::common::rows::{Input, Sink};
use crate::ops::common::{Floats, Quad};
use crate::weights::reader::{high_or_low, pack};

/// Prepared rows are padded with zeros to a multiple of this many columns.
pub const PADDING: usize = 128;

/// How the rows lie, for the kernel that reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// One after another.
    Rows,
    /// [64 columns, row, quad], as `mma_pipelined` and `wgmma` want them in shared memory.
    Swizzled,
    /// As the lanes of `mma_small_batch` load them. `prepare_steps` writes these.
    Lanes,
}

/// A product's input, as `batch::Batch` has it.
#[derive(Clone)]
pub struct Prepared {
    pub halves: Handle,
    pub scales: Handle,
    pub places: usize,
    pub row_quads: usize,
    pub arrangement: Arrangement,
}

/// Where quad number `own` of a row lies when [`Arrangement::Swizzled`].
#[cube]
pub fn swizzled_quad(place: usize, own: usize, places: usize) -> usize {
    (own / 8 * places + place) * 8 + ((own % 8) ^ (place % 8))
}

/// Where this cube's row goes: to the `copies` places that `order` lists, or with none, to its own.
#[cube]
pub fn places_of(order: &[u32], #[comptime] copies: usize) -> Array<usize> {
    let mut places = Array::<usize>::new(comptime![copies.max(1)]);
    places[0usize] = CUBE_POS_X as usize;
    #[unroll]
    for copy in 0..copies {
        places[copy] = order[CUBE_POS_X as usize * copies + copy] as usize;
    }
    places
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub block: BlockShape,
    pub cols: usize,
    pub norm: Option<InputNorm>,
    pub arrangement: Arrangement,
    /// Each row is written once for each of `Layout::passes`.
    pub passes: usize,
    /// The places that an order lists for each row, or 0.
    pub copies: usize,
}

impl Spec {
    fn sixteens(&self) -> usize {
        self.cols.next_multiple_of(PADDING) / 16
    }

    /// Sixteens for each unit.
    fn rounds(&self) -> usize {
        self.sixteens().div_ceil(self.block.units)
    }

    fn has_gain(&self) -> bool {
        self.norm.is_some_and(|norm| norm.gain)
    }
}

/// One cube a row, which goes to [`places_of`].
/// If `early`, the product may start before the kernel ahead of this one has ended.
#[cube(launch_unchecked)]
pub fn prepare(
    x: &Input,
    order: &[u32],
    halves: &mut [Quad],
    scales: &mut [f32],
    places: usize,
    early: u32,
    #[comptime] spec: Spec,
) {
    if early != 0 {
        admit_next();
    }
    prefetch_constants::<Floats>(&x.gain, comptime![4 * spec.cols * usize::from(spec.has_gain())]);
    await_previous();
    let first = x.start + CUBE_POS_X as usize * x.stride;
    prepare_row(&x.values, first, &x.gain, order, halves, scales, places, spec);
}

/// As [`prepare`], for rows that are still the `parts` of the product before. It also stores them.
#[cube(launch_unchecked)]
pub fn sum_and_prepare(
    parts: &Parts,
    sink: &mut Sink,
    gain: &[Floats],
    no_order: &[u32],
    halves: &mut [Quad],
    scales: &mut [f32],
    places: usize,
    #[comptime] spec: Spec,
) {
    await_previous();
    let mut row = Shared::<[Floats]>::new_slice(comptime![spec.cols / 4]);
    for four in range_stepped(UNIT_POS as usize, comptime![spec.cols / 4], spec.block.units) {
        row[four] = finish_four(parts, sink, CUBE_POS_X as usize, 4 * four, comptime![None]);
    }
    sync_cube();
    prepare_row(&row, 0usize, gain, no_order, halves, scales, places, spec);
}

/// Where the unit's four number `i` lies in its row, perhaps past the end.
#[cube]
fn four_at(#[comptime] i: usize, #[comptime] spec: Spec) -> usize {
    if comptime![spec.arrangement == Arrangement::Swizzled] {
        let own = comptime![i / 4 * spec.block.units] + UNIT_POS as usize;
        own / 8 * 32 + own % 8 + comptime![i % 4 * 8]
    } else {
        2 * UNIT_POS as usize + comptime![i / 2 * 2 * spec.block.units + i % 2]
    }
}

/// This cube's row starts at four number `first` of `x`.
#[cube]
fn prepare_row(
    x: &[Floats],
    first: usize,
    gain: &[Floats],
    order: &[u32],
    halves: &mut [Quad],
    scales: &mut [f32],
    places: usize,
    #[comptime] spec: Spec,
) {
    let (unit, block) = (UNIT_POS as usize, comptime![spec.block]);
    let (sixteens, rounds) = comptime![(spec.sixteens(), spec.rounds())];
    let swizzled = comptime![spec.arrangement == Arrangement::Swizzled];
    let targets = places_of(order, spec.copies);
    let mut values = Array::<Floats>::new(comptime![4 * rounds]);
    let (mut peak, mut squares) = (0x0d00_0000u32.runtime(), 0.0f32.runtime());
    #[unroll]
    for i in 0..comptime![4 * rounds] {
        let (at, mut value) = (four_at(i, spec), Floats::new(0.0f32));
        let within = min(at, comptime![spec.cols / 4 - 1]);
        let loaded = x[first + within];
        if at == within {
            value = loaded;
        }
        squares = dot(value, value, squares);
        if comptime![spec.has_gain()] {
            value *= gain[within];
        }
        peak = peak_bits(value, peak);
        values[i] = value;
    }
    let mut peaks = Shared::<[u32]>::new_slice(comptime![block.teams()]);
    let peak = f32::reinterpret(cube_max::<u32>(peak, &mut peaks, block));
    let (inverse, mut scale) = (1024.0f32 / peak, peak * comptime![1.0f32 / 1024.0]);
    if comptime![spec.norm.is_some()] {
        let norm = comptime![spec.norm.unwrap()];
        let mut parts = Shared::<[f32]>::new_slice(comptime![block.teams()]);
        let mean = cube_sum(squares, &mut parts, block) * comptime![1.0 / norm.width as f32];
        scale *= (mean + comptime![norm.epsilon.get()]).inverse_sqrt();
    }
    #[unroll]
    for copy in 0..comptime![spec.copies.max(1)] {
        let place = targets[copy];
        if unit == 0 {
            scales[place] = scale;
        }
        for pass in 0..spec.passes {
            #[unroll]
            for i in 0..comptime![2 * rounds] {
                let mut quad = Quad::empty();
                #[unroll]
                for word in 0..4usize {
                    let (four, odd) = comptime![if swizzled {
                        (word, i % 2)
                    } else {
                        (i % 2 * 2 + word / 2, word % 2)
                    }];
                    let mut value = values[comptime![i / 2 * 4 + four]] * Floats::new(inverse);
                    if comptime![spec.passes > 1] {
                        value = high_or_low(value, pass == 1);
                    }
                    quad.insert(word, pack(value.extract(odd), value.extract(comptime![odd + 2])));
                }
                let own = if swizzled {
                    2 * unit + comptime![i / 2 * 2 * block.units + i % 2]
                } else {
                    unit + comptime![i * block.units]
                };
                if own < comptime![2 * sixteens] {
                    let at = pass * comptime![2 * sixteens] + own;
                    if swizzled {
                        halves[swizzled_quad(place, at, places)] = quad;
                    } else {
                        halves[place * comptime![2 * spec.passes * sixteens] + at] = quad;
                    }
                }
            }
        }
    }
}
