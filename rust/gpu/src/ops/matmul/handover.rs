//! Has a batch's attention write its result as the next product reads it, which spares that a `prepare`.
//!
//! The result is a mean of values that were halves, so it needs no scale to fit a half too.

use cubecl::prelude::*;
use cuca_graph::{Activation, Epilogue, Op, Result};
use half::f16;

use super::nvidia::prepare_steps::quad_of_lanes;
use super::prepare::{Arrangement, PADDING, Prepared, swizzled_quad};
use super::tiled::WIDEST_TILE;
use crate::exec::resident::Scratch;
use crate::ops::{Pass, buffer};

/// A product's input of [`WIDEST_TILE`] rows.
#[derive(CubeLaunch, CubeType)]
pub struct Handed {
    halves: Box<[f16]>,
    row_quads: usize,
    /// An [`Arrangement`], which is no constant so that one kernel serves all sizes of batch.
    arrangement: u32,
}

#[cube]
pub fn hand_over(to: &mut Handed, row: usize, column: usize, value: f32) {
    // Each four columns lie in the order 0 2 1 3.
    let mut within = column / 4 % 2 * 4 + column % 2 * 2 + column / 2 % 2;
    let mut quad = row * to.row_quads + column / 8;
    if to.arrangement == comptime![Arrangement::Lanes as u32] {
        quad = quad_of_lanes(row, column / 8, to.row_quads);
    } else if to.arrangement == comptime![Arrangement::Swizzled as u32] {
        let own = column / 128 * 16 + column / 4 % 8 * 2 + column % 2;
        quad = swizzled_quad(row, own, WIDEST_TILE.runtime());
        within = column / 32 % 4 * 2 + column / 2 % 2;
    }
    to.halves[8 * quad + within] = f16::cast_from(value);
}

impl Prepared {
    pub fn handed(&self) -> HandedLaunch {
        HandedLaunch::new(buffer(&self.halves), self.row_quads, self.arrangement as u32)
    }
}

/// Whether it makes no value larger: at most it has a sigmoid gate.
fn only_shrinks(epilogue: Epilogue) -> bool {
    epilogue.factor.is_none_or(|factor| factor.activation == Some(Activation::Sigmoid))
        && Epilogue { factor: None, ..epilogue } == Epilogue::default()
}

impl Pass<'_> {
    /// The next node's input, if this node is an attention that writes it.
    pub fn handed_over(&self) -> Result<Option<Prepared>> {
        let Some(arrangement) = self.handed_arrangement() else { return Ok(None) };
        let (cols, places) = (self.model.graph.whole(self.node.out).width, WIDEST_TILE);
        Ok(Some(Prepared {
            halves: self.model.scratch(Scratch::Handed, 2 * places * cols)?,
            scales: self.model.scratch(Scratch::Ones, 4 * places * cols / PADDING)?,
            places,
            row_quads: cols / 8,
            arrangement,
        }))
    }

    fn handed_arrangement(&self) -> Option<Arrangement> {
        let (next, result) = (self.beside(self.index + 1)?, self.model.graph.whole(self.node.out));
        let (Op::Attention(own), Op::Matmul(product)) = (&self.node.op, &next.node.op) else {
            return None;
        };
        // Every device with matrix units can store halves.
        let suits = self.hardware.matrix_unit.is_some()
            && self.count <= WIDEST_TILE
            && self.decodes(own)
            && only_shrinks(self.node.epilogue)
            && result.width.is_multiple_of(PADDING)
            && (product.x, product.norm.is_none()) == (result, true)
            && self.model.nodes[next.index].products[0].passes() == 1;
        let reader = suits.then(|| next.cut())??.reader();
        reader.rounded_tokens().is_none().then(|| reader.arrangement())
    }
}
