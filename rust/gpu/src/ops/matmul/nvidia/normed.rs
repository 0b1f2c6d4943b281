//! Has one `mma_small_batch` write the input of the next, which norms it. No `prepare_steps` runs between them.
//!
//! A plane has only 16 columns of a row, so it cannot know what scale fits the row into halves. It writes them, with
//! the norm's gain, at each of [`RUNGS`] scales, and the sum of their squares. The reader adds those sums up for
//! the norm's divisor, and by the total it chooses the *rung* to read.
//!
//! The halves lie as [rung, what `prepare_steps` writes for 8 rows], and the squares as [16 columns, row].

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Op, Result};
use half::f16;

use super::mma_small_batch::{ROWS, TOKENS};
use super::prepare_steps::quad_of_lanes;
use crate::exec::resident::Scratch;
use crate::ops::common::Real;
use crate::ops::common::math::strided_sum;
use crate::ops::matmul::matvec::InputNorm;
use crate::ops::matmul::prepare::{Arrangement, PADDING, Prepared};
use crate::ops::{Pass, buffer};
use crate::weights::layout::TILE;

/// Rung `r` takes a row whose length is up to 2^(12r - 1), and scales that to 2^15. So no half overflows
/// below a length of 2^47, and from 2^-13 on a column has all its bits unless it is 2^17 times shorter than its row.
const RUNGS: usize = 5;
const RUNG_BITS: i32 = 12;
/// That of lengths from 0.5 to 2,048, which the reader starts to load before it knows.
pub const USUAL_RUNG: usize = 1;

fn rung_scale(rung: usize) -> f32 {
    2f32.powi(16 - RUNG_BITS * rung as i32)
}

#[derive(CubeLaunch, CubeType)]
pub struct Writer {
    halves: Box<[f16]>,
    squares: Box<[f32]>,
    gain: Box<[f32]>,
    /// Makes the largest gain 1.
    gain_scale: f32,
    row_quads: usize,
    #[cube(comptime)]
    gained: bool,
}

/// The gains of the lane's two columns of a pair of tiles.
#[cube]
pub fn load_gains(to: &Writer, pair: usize) -> Array<f32> {
    let mut gains = Array::<f32>::new(2usize);
    #[unroll]
    for side in 0..2usize {
        let column = ROWS * pair + comptime![side * TILE] + UNIT_POS as usize % 32 / 4;
        gains[side] =
            if to.gained { to.gain[min(column, 8 * to.row_quads - 1)] } else { 1.0f32.runtime() };
    }
    gains
}

/// Writes the lane's two `values` of a row. The whole plane must call this.
#[cube]
pub fn write(to: &mut Writer, pair: usize, row: usize, values: &Array<f32>, gains: &Array<f32>) {
    let (within, real) = (UNIT_POS as usize % 32 / 4, 2 * pair < to.row_quads);
    let (low, high) = (values[0usize], values[1usize]);
    let squares = strided_sum(fma(low, low, high * high), 4usize, 32usize);
    if real {
        #[unroll]
        for side in 0..2usize {
            let quad = quad_of_lanes(row, 2 * pair + side, to.row_quads);
            // Each four columns lie in the order 0 2 1 3.
            let at = 8 * quad + within / 4 * 4 + within % 2 * 2 + within / 2 % 2;
            let value = values[side] * (gains[side] * to.gain_scale);
            #[unroll]
            for rung in 0..RUNGS {
                to.halves[at + comptime![8 * TOKENS * rung] * to.row_quads] =
                    f16::cast_from(value * comptime![rung_scale(rung)]);
            }
        }
        if within == 0 {
            to.squares[TOKENS * pair + row] = squares;
        }
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Reader {
    squares: Box<[f32]>,
    largest_gain: f32,
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    epsilon: Real,
}

/// The sum of squares of row `lane % 8`, in a fixed order. The whole cube must call this.
#[cube]
pub fn row_squares(from: &Reader, #[comptime] units: usize) -> f32 {
    let (unit, count) = (UNIT_POS as usize, comptime![from.width / ROWS * TOKENS]);
    let mut sum = 0.0f32.runtime();
    #[unroll]
    for round in 0..comptime![count.div_ceil(units)] {
        let at = unit + comptime![round * units];
        sum += select(at < count, from.squares[min(at, comptime![count - 1])], 0.0f32);
    }
    sum = strided_sum(sum, TOKENS, 32usize);
    let mut planes = Shared::<[f32]>::new_slice(comptime![units / 32 * TOKENS]);
    if unit % 32 < TOKENS {
        planes[unit / 32 * TOKENS + unit % 32] = sum;
    }
    sync_cube();
    let (mut total, parts) = (0.0f32.runtime(), comptime![units / 32 * TOKENS]);
    #[unroll]
    for round in 0..comptime![parts.div_ceil(32)] {
        let at = unit % 32 + comptime![32 * round];
        total += select(at < parts, planes[min(at, comptime![parts - 1])], 0.0f32);
    }
    strided_sum(total, TOKENS, 32usize)
}

/// The rung of a row with this sum of squares, and what turns its products into those of the normed row.
#[cube]
pub fn rung_and_scale(from: &Reader, squares: f32) -> (usize, f32) {
    let (mut rung, mut scale) = (0usize.runtime(), comptime![1.0 / rung_scale(0)].runtime());
    #[unroll]
    for higher in 1..RUNGS {
        if squares > comptime![(32768.0 / rung_scale(higher - 1)).powi(2)] {
            rung = higher.runtime();
            scale = comptime![1.0 / rung_scale(higher)].runtime();
        }
    }
    let mean = squares * comptime![1.0 / from.width as f32];
    (rung, scale * from.largest_gain * (mean + comptime![from.epsilon.get()]).inverse_sqrt())
}

/// What passes from one product to the next.
pub struct Normed {
    pub input: Prepared,
    norm: InputNorm,
    gain: Handle,
    largest_gain: f32,
}

impl Normed {
    pub fn writer(&self) -> WriterLaunch {
        let Prepared { halves, scales, row_quads, .. } = &self.input;
        let (gain, scale) = (buffer(&self.gain), 1.0 / self.largest_gain);
        WriterLaunch::new(buffer(halves), buffer(scales), gain, scale, *row_quads, self.norm.gain)
    }

    pub fn reader(&self) -> ReaderLaunch {
        let InputNorm { width, epsilon, .. } = self.norm;
        ReaderLaunch::new(buffer(&self.input.scales), self.largest_gain, width, epsilon)
    }
}

impl Pass<'_> {
    /// The next node's input, if this node is a product that writes it.
    pub fn normed_for_next(&self) -> Result<Option<Normed>> {
        let Some(next) = self.beside(self.index + 1).filter(|_| self.count <= TOKENS) else {
            return Ok(None);
        };
        let (Op::Matmul(own), Op::Matmul(reader)) = (&self.node.op, &next.node.op) else {
            return Ok(None);
        };
        let (graph, product) =
            (&self.model.graph, |pass: &Self| &self.model.nodes[pass.index].products[0]);
        let in_lanes = |pass: &Self| {
            pass.cut().is_some_and(|cut| cut.reader().arrangement() == Arrangement::Lanes)
        };
        let result = graph.whole(self.node.out);
        // One with a norm of its own may be reading the buffers that it would write.
        let suits = (own.norm.is_none() && own.gate.is_none() && product(self).pieces.len() == 1)
            && (reader.x == result && result.width.is_multiple_of(PADDING))
            && product(&next).passes() == 1
            && in_lanes(self)
            && in_lanes(&next);
        let Some(norm) = reader.norm.filter(|norm| suits && norm.group == result.width) else {
            return Ok(None);
        };
        let gains = norm.gain.map_or(&[1.0][..], |gain| &graph.constants[gain]);
        let input = Prepared {
            halves: self.model.scratch(Scratch::Rungs, 2 * RUNGS * TOKENS * result.width)?,
            scales: self.model.scratch(Scratch::Squares, 4 * TOKENS * result.width / ROWS)?,
            places: TOKENS,
            row_quads: result.width / 8,
            arrangement: Arrangement::Lanes,
        };
        Ok(Some(Normed {
            input,
            norm: InputNorm::of(norm),
            gain: self.model.nodes[next.index].constants[0].clone(),
            largest_gain: gains.iter().fold(f32::MIN_POSITIVE, |peak, gain| peak.max(gain.abs())),
        }))
    }

    /// This node's input, if the node before writes it.
    pub fn normed_by_previous(&self) -> Result<Option<Normed>> {
        self.previous().map_or(Ok(None), |previous| previous.normed_for_next())
    }
}
