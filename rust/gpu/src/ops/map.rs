//! Elementwise work and copies, with a unit for each element. The grid is [columns, rows].

use cubecl::prelude::*;

use super::common::Quad;
use super::common::overlap::await_previous;
use super::common::rows::{Sink, Source, Table, put, read, row_entry};
use super::{ACROSS, Columns, Pass, Target, units};

/// Copies `width` columns and fills up to `padded` with zeros; if `picks`, from the token rows.
#[cube(launch_unchecked)]
pub fn map(x: &Source, table: &Table, sink: &mut Sink, width: usize, padded: usize, picks: u32) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let mut from = row;
    if picks != 0 {
        from = row_entry(table, row).extract(0usize) as usize;
    }
    if column < padded {
        put(
            sink,
            row,
            column,
            select(column < width, read(x, from, min(column, width - 1)), 0.0f32),
        );
    }
}

/// Copies the `width` columns that `columns` names.
#[cube(launch_unchecked)]
pub fn gather(x: &Source, columns: &[f32], sink: &mut Sink, width: usize) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if column < width {
        put(sink, row, column, read(x, row, u32::cast_from(columns[column]) as usize));
    }
}

/// Copies `count` quads within a buffer.
#[cube(launch_unchecked)]
pub fn copy_within(quads: &mut [Quad], from: usize, to: usize, count: usize) {
    if ABSOLUTE_POS < count {
        quads[to + ABSOLUTE_POS] = quads[from + ABSOLUTE_POS];
    }
}

impl Pass<'_> {
    pub fn gather(&self, x: &Columns, out: &Target) {
        let width = out.columns.width;
        // SAFETY: see the note in `ops`. `Graph::check` holds each of the columns within `x`.
        self.launch("gather", 0, [width.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            gather::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                x.source(),
                self.constant(0),
                self.sink(out),
                width,
            );
        });
    }

    pub fn map(&self, x: &Columns, out: &Target, picks: bool) {
        let padded = out.columns.width;
        // SAFETY: see the note in `ops`.
        self.launch("map", 0, [padded.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            map::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                x.source(),
                self.table(),
                self.sink(out),
                x.width,
                padded,
                u32::from(picks),
            );
        });
    }
}
