//! Looks up each token's row of a table. A unit unpacks one chunk, so a row is read once.

use cubecl::prelude::*;
use cuca_graph::View;
use cuca_graph::format::CHUNK;

use super::common::Floats;
use super::common::overlap::await_previous;
use super::common::rows::{GIVEN, SAMPLED, Sink, Source, Table, put, read, row_entry};
use super::{ACROSS, Columns, Pass, Target, buffer, matrix, units};
use crate::weights::layout::TILE;
use crate::weights::reader::{self, Matrix};

/// A unit for each chunk of the rows whose tokens are among the matrix's `first..first + count`.
#[cube(launch_unchecked)]
pub fn embed(
    matrix: &Matrix,
    table: &Table,
    sampled: &[u32],
    sink: &mut Sink,
    first: usize,
    count: usize,
    width: usize,
) {
    await_previous();
    let (chunk, row, layout) =
        (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize, comptime![matrix.layout]);
    let mut token = row_entry(table, row).extract(0usize);
    if token >= GIVEN {
        token = 0u32;
    } else if token >= SAMPLED {
        token = sampled[(token - SAMPLED) as usize];
    }
    let (own, chunks) = (token as usize - first, (width + 31) / 32);
    if (own < count) & (chunk < chunks) {
        let mut raw = Array::<u32>::new(comptime![layout.loaded_words()]);
        reader::load(
            matrix,
            reader::tile_start(own / TILE, chunks, layout),
            own % TILE,
            chunk,
            chunks,
            &mut raw,
            0usize,
        );
        let record = reader::record(&raw, own % TILE, chunk, 0usize, layout);
        #[unroll]
        for four in 0..8usize {
            let values = reader::floats(matrix, &record, four)
                * Floats::new(reader::row_factor(matrix, own));
            #[unroll]
            for i in 0..4usize {
                let column = 32 * chunk + comptime![4 * four + i];
                if column < width {
                    put(sink, row, column, values.extract(i));
                }
            }
        }
    }
}

/// `x`, but where a row's embedding is given. A unit for each element; the grid is [columns, rows].
#[cube(launch_unchecked)]
pub fn given(
    x: &Source,
    embeddings: &Source,
    table: &Table,
    sink: &mut Sink,
    width: usize,
    #[comptime] added: bool,
) {
    await_previous();
    let (column, row) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    let token = row_entry(table, row).extract(0usize);
    if column < width {
        let mut value = read(x, row, column);
        if token >= GIVEN {
            let own = read(embeddings, (token - GIVEN) as usize, column);
            value = if added { value + own } else { own };
        }
        put(sink, row, column, value);
    }
}

impl Pass<'_> {
    pub fn given(&self, x: View, start: usize, added: bool, out: &Target) {
        let (handle, stride) = self.model.given.clone();
        let embeddings = Columns { handle, start, width: x.width, stride };
        // SAFETY: see the note in `ops`.
        self.launch("given", 0, [x.width.div_ceil(ACROSS), self.count, 1], |grid| unsafe {
            given::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                self.source(Some(x)),
                embeddings.source(),
                self.table(),
                self.sink(out),
                x.width,
                added,
            );
        });
    }

    pub fn embed(&self, out: &Target) {
        let width = out.columns.width;
        if let Some((_, rows)) = self.model.hosted.get(&self.index) {
            return self.map(
                &Columns { handle: rows.clone(), start: 0, width, stride: width },
                out,
                false,
            );
        }
        for piece in &self.model.nodes[self.index].products[0].pieces {
            let cubes = [width.div_ceil(CHUNK * self.hardware.lanes), self.count, 1];
            // SAFETY: see the note in `ops`.
            self.launch("embed", 0, cubes, |grid| unsafe {
                let (sampled, dim) = (buffer(&self.model.sampled), units(self.hardware.lanes));
                let (first, count) = (piece.column, piece.outputs);
                embed::launch_unchecked(
                    self.client,
                    grid,
                    dim,
                    matrix(piece),
                    self.table(),
                    sampled,
                    self.sink(out),
                    first,
                    count,
                    width,
                );
            });
        }
    }
}
