//! A product for each head, by the kernels for experts: a *pair* of a token and a head is a row,
//! and the head is its expert.

use cubecl::prelude::*;
use cuca_graph::format::CHUNK;
use cuca_graph::{HeadMatmul, Result};

use super::common::overlap::await_previous;
use super::common::rows::{NONE, Source, read};
use super::matmul::Operand;
use super::matmul::matvec::Mode;
use super::matmul::tiled::Order;
use super::matmul::tiling::Tiled;
use super::{ACROSS, Columns, Pass, Target, buffer, units};
use crate::exec::resident::Scratch;
use crate::weights::Product;
use crate::weights::layout::TILE;

/// Up to this many tokens, each reads the weights again from the L2 cache: that saves two launches.
const FEW_TOKENS: usize = 4;

/// Gives each pair a row of `padded` columns: the first `cols` of its head, and zeros. A cube a pair.
#[cube(launch_unchecked)]
pub fn pad_heads(
    x: &Source,
    out: &mut [f32],
    heads: usize,
    head_size: usize,
    cols: usize,
    padded: usize,
) {
    await_previous();
    let (row, head) = (CUBE_POS_Y as usize, CUBE_POS_X as usize);
    for column in range_stepped(UNIT_POS as usize, padded, ACROSS) {
        let value = read(x, row, head * head_size + min(column, cols - 1));
        out[(row * heads + head) * padded + column] = select(column < cols, value, 0.0f32);
    }
}

/// Writes what `route::sort` would, with `each` places for a head. A cube a head.
#[cube(launch_unchecked)]
pub fn order_heads(order: &mut [u32], tokens: usize, heads: usize, each: usize, tile: usize) {
    await_previous();
    let (head, pairs) = (CUBE_POS_X as usize, tokens * heads);
    for token in range_stepped(UNIT_POS as usize, each, ACROSS) {
        let (pair, place) = (token * heads + head, head * each + token);
        order[pairs + place] = select(token < tokens, pair as u32, NONE);
        if token < tokens {
            order[pair] = place as u32;
        }
        if token % tile == 0 {
            order[pairs + heads * each + place / tile] = head as u32;
        }
    }
}

impl Pass<'_> {
    pub fn head_matmul(&self, op: &HeadMatmul, out: &Target) -> Result<()> {
        let product = &*self.model.nodes[self.index].products[0];
        let (pairs, width) = (self.count * op.heads, out.columns.width);
        let x = Operand { columns: self.pair_rows(op)?, norm: None };
        // Pairs can write to the result itself where they lie evenly in it, and read no operand.
        let direct = out.columns.stride == width
            && out.epilogue.factor.is_none()
            && out.epilogue.residual.is_none();
        let mut results = if direct {
            out.clone()
        } else {
            self.scratch_rows(Scratch::PairOutputs, self.count, width)?.into()
        };
        (results.columns.width, results.columns.stride) = (product.outputs, product.outputs);

        let few = self.count <= FEW_TOKENS;
        match few.then(|| self.matvec_specs(product, &x, None, Mode::Heads(op.heads))).flatten() {
            Some(specs) => self.matvec(product, &x, &specs, None, pairs, &results),
            None => {
                let order = self.order_heads(product, op.heads)?;
                self.tiled(product, &x, None, Some(&order), pairs, &results)?;
            }
        }
        if !direct {
            self.map(&Columns { width, stride: width, ..results.columns }, out, false);
        }
        Ok(())
    }

    /// The input with a row for each pair: in place if its heads are aligned, whole chunks.
    fn pair_rows(&self, op: &HeadMatmul) -> Result<Columns> {
        let (x, cols) = (self.columns(op.x), self.model.graph.weights[op.weight].cols);
        let (head_size, padded) = (x.width / op.heads, cols.next_multiple_of(CHUNK));
        if x.stride == x.width && head_size.is_multiple_of(4) && cols == padded {
            return Ok(Columns { width: cols, stride: head_size, ..x });
        }
        let handle = self.model.scratch(Scratch::Aligned, 4 * self.count * op.heads * padded)?;
        // SAFETY: see the note in `ops`.
        self.launch("pad heads", 0, [op.heads, self.count, 1], |grid| unsafe {
            pad_heads::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                x.source(),
                buffer(&handle),
                op.heads,
                head_size,
                cols,
                padded,
            );
        });
        Ok(Columns { handle, start: 0, width: padded, stride: padded })
    }

    fn order_heads(&self, product: &Product, heads: usize) -> Result<Order> {
        let (tokens, rows) = (self.count, product.pieces[0].tiles * TILE);
        let kernel = Tiled::choose(self.hardware, product.is_quantized(), tokens, rows, heads);
        let tile = kernel.tile().0;
        let each = tokens.next_multiple_of(tile);
        let (pairs, places) = (tokens * heads, each * heads);
        let handle = self
            .model
            .scratch(Scratch::Order(heads, tile), 4 * (pairs + places + places / tile))?;
        // SAFETY: see the note in `ops`.
        self.launch("order heads", 0, [heads, 1, 1], |grid| unsafe {
            order_heads::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                buffer(&handle),
                tokens,
                heads,
                each,
                tile,
            );
        });
        Ok(Order { handle, pairs_at: pairs, places, copies: 1, kernel })
    }
}
