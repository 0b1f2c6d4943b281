//! What an encoder starts and ends with: tables of positions, and one row for a whole text or for
//! some patches of an image.

use cubecl::prelude::*;
use cuca_graph::{ConstantId, Rows, View};

use super::common::overlap::await_previous;
use super::common::rows::{Sink, Source, Table, put, read, row_position, span_entry};
use super::{ACROSS, Pass, Target, units};

/// Rows that a unit of [`pool`] loads at once, to hide their latency.
const AT_ONCE: usize = 8;
/// Output rows of a span that [`merge_rows`] works on side by side.
const ABREAST: usize = 32;

/// A unit for each element; the grid is [columns, rows]. `last` is the last row of `rows`.
#[cube(launch_unchecked)]
pub fn lookup(rows: &[f32], table: &Table, sink: &mut Sink, width: usize, axis: usize, last: u32) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        let index = min(row_position(table, row, axis), last) as usize;
        put(sink, row, column, rows[index * width + column]);
    }
}

/// The mean of up to `most` rows of each span. A unit for each column; the grid is [columns, spans].
/// `token_spans` is the quad at which the spans of the token rows start.
#[cube(launch_unchecked)]
pub fn pool(
    x: &Source,
    table: &Table,
    sink: &mut Sink,
    token_spans: usize,
    width: usize,
    most: u32,
) {
    await_previous();
    let (column, span) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let (tokens, outputs) = (table.quads[token_spans + span], span_entry(table, span));
    let (first, count) =
        (tokens.extract(0usize) as usize, min(tokens.extract(1usize), most) as usize);
    if (column < width) & (count > 0) {
        let mut sum = 0.0f32;
        for round in 0..(count + AT_ONCE - 1) / AT_ONCE {
            #[unroll]
            for i in 0..AT_ONCE {
                let row = round * AT_ONCE + i;
                sum += select(row < count, read(x, first + min(row, count - 1), column), 0.0f32);
            }
        }
        let mean = sum / f32::cast_from(count as u32);
        for row in 0..outputs.extract(1usize) {
            put(sink, (outputs.extract(0usize) + row) as usize, column, mean);
        }
    }
}

/// An output row is `rows` token rows of `part` columns. Each of its `width` values is the mean of
/// `summed` of them, which is all or one. The grid is [columns, spans, [`ABREAST`]].
#[cube(launch_unchecked)]
pub fn merge_rows(
    x: &Source,
    table: &Table,
    sink: &mut Sink,
    token_spans: usize,
    width: usize,
    part: usize,
    rows: usize,
    summed: usize,
) {
    await_previous();
    let (column, span) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let (tokens, outputs) = (table.quads[token_spans + span], span_entry(table, span));
    let (first, len) = (tokens.extract(0usize) as usize, tokens.extract(1usize) as usize);
    let count = outputs.extract(1usize) as usize;
    for round in 0..(count + ABREAST - 1) / ABREAST {
        let row = round * ABREAST + CUBE_POS_Z as usize;
        if (column < width) & (row < count) {
            let start = row * rows + column / part;
            let mut sum = 0.0f32;
            for i in 0..summed {
                sum += read(x, first + min(start + i, len - 1), column % part);
            }
            let mean = sum / f32::cast_from(summed as u32);
            put(sink, outputs.extract(0usize) as usize + row, column, mean);
        }
    }
}

impl Pass<'_> {
    pub fn merge_rows(&self, x: View, rows: usize, mean: bool, out: &Target) {
        let width = out.columns.width;
        let cubes = [width.div_ceil(ACROSS), self.shape.spans, ABREAST];
        // SAFETY: see the note in `ops`. The kernel reads no row past its span's last.
        self.launch("merge_rows", 0, cubes, |grid| unsafe {
            merge_rows::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                self.source(Some(x)),
                self.table(),
                self.sink(out),
                self.shape.entries(Rows::Tokens).1,
                width,
                x.width,
                rows,
                if mean { rows } else { 1 },
            );
        });
    }

    pub fn lookup(&self, rows: ConstantId, axis: usize, out: &Target) {
        let width = out.columns.width;
        let last = (self.model.graph.constants[rows].len() / width - 1) as u32;
        // SAFETY: see the note in `ops`. The kernel holds its index to the table's last row.
        self.launch("lookup", 0, [width.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            lookup::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                self.constant(0),
                self.table(),
                self.sink(out),
                width,
                axis,
                last,
            );
        });
    }

    pub fn pool(&self, x: View, mean: bool, out: &Target) {
        // SAFETY: see the note in `ops`.
        self.launch("pool", 0, [x.width.div_ceil(ACROSS), self.shape.spans, 1], |grid| unsafe {
            pool::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                self.source(Some(x)),
                self.table(),
                self.sink(out),
                self.shape.entries(Rows::Tokens).1,
                x.width,
                if mean { u32::MAX } else { 1 },
            );
        });
    }
}
