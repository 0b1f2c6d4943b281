//! Launches the kernel that puts a tiled product's input into the form that it reads.

use cuca_graph::Result;
use cuca_graph::format::CHUNK;

use super::Operand;
use super::dp4a_small_batch::{Rounding, round_rows};
use super::nvidia::prepare_steps;
use super::prepare::{self, Arrangement, PADDING, Prepared};
use super::tiled::{Order, WIDEST_TILE};
use super::tiling::Tiled;
use crate::exec::resident::Scratch;
use crate::ops::{Pass, buffer, units};
use crate::weights::Product;

impl Pass<'_> {
    /// For `reader`, which may start `early`: before the kernel that wrote `x` has ended.
    pub(super) fn prepare(
        &self,
        product: &Product,
        x: &Operand,
        order: Option<&Order>,
        rows: usize,
        reader: Tiled,
        early: bool,
    ) -> Result<Prepared> {
        let before = self.previous();
        if let Some(handed) = before.map_or(Ok(None), |before| before.handed_over())? {
            return Ok(handed);
        }
        let (cols, norm, arrangement) = (product.chunks * CHUNK, x.norm, reader.arrangement());
        let (places, copies) = order
            .map_or((rows.next_multiple_of(WIDEST_TILE), 0), |order| (order.places, order.copies));
        let passes = product.passes();
        let row_quads = passes * cols.next_multiple_of(PADDING) / 8;
        let halves = self.model.scratch(Scratch::Halves, 16 * places * row_quads)?;
        let scaled_steps =
            if arrangement == Arrangement::Lanes { cols.div_ceil(PADDING) } else { 1 };
        let scales = self.model.scratch(Scratch::Scales, 4 * places * scaled_steps)?;
        if arrangement == Arrangement::Lanes {
            let spec = prepare_steps::Spec { cols, norm, passes, copies };
            // SAFETY: see the note in `ops`.
            self.launch("prepare", 0, [rows, spec.cubes(), 1], |grid| unsafe {
                prepare_steps::prepare_steps::launch_unchecked(
                    self.client,
                    grid,
                    units(spec.units()),
                    self.input(x),
                    self.order(order),
                    buffer(&halves),
                    buffer(&scales),
                    early.into(),
                    spec,
                );
            });
            return Ok(Prepared { halves, scales, places, row_quads, arrangement });
        }
        let block = self.hardware.block((cols / 16).min(512));
        let spec = prepare::Spec { block, cols, norm, arrangement, passes, copies };
        if let Some((before, cut)) = before.and_then(|it| Some((it, it.summed_by_next()?))) {
            let most = if self.hardware.fits_registers { 1024 } else { 512 };
            let (room, block) = (cut.room(self)?, self.hardware.block((cols / 4).min(most)));
            // SAFETY: see the note in `ops`.
            self.launch("sum and prepare", 0, [rows, 1, 1], |grid| unsafe {
                prepare::sum_and_prepare::launch_unchecked(
                    self.client,
                    grid,
                    units(block.units),
                    cut.parts(&room),
                    before.sink(&before.target()),
                    self.constant(0),
                    self.nothing(),
                    buffer(&halves),
                    buffer(&scales),
                    places,
                    prepare::Spec { block, ..spec },
                );
            });
            return Ok(Prepared { halves, scales, places, row_quads, arrangement });
        }
        // SAFETY: see the note in `ops`. A rounded row is shorter than one of halves.
        self.launch("prepare", 0, [rows, 1, 1], |grid| unsafe {
            let (client, dim, x, order) =
                (self.client, units(block.units), self.input(x), self.order(order));
            let (halves, scales) = (buffer(&halves), buffer(&scales));
            if let Some(tokens) = reader.rounded_tokens() {
                let spec = Rounding { block, chunks: product.chunks, norm, tokens };
                round_rows::launch_unchecked(
                    client, grid, dim, x, order, halves, scales, copies, spec,
                );
            } else {
                prepare::prepare::launch_unchecked(
                    client,
                    grid,
                    dim,
                    x,
                    order,
                    halves,
                    scales,
                    places,
                    early.into(),
                    spec,
                );
            }
        });
        Ok(Prepared { halves, scales, places, row_quads, arrangement })
    }
}
