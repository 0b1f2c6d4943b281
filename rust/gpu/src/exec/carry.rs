//! Fills a step's inputs with rows that are on the device already: its own earlier outputs, or
//! another backend's. The step's table lists them, so that a check of guesses can choose among them.

use std::collections::BTreeMap;
use std::iter::repeat;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Row, Step};

use super::outputs::output;
use super::resident::Resident;
use super::table::StepShape;
use crate::device::memory::stride;
use crate::ops::common::rows::NONE;
use crate::ops::sample::accept::Checks;
use crate::ops::{ACROSS, Columns, buffer, grid, units};

/// An entry has the row to fill, the row to take, and the table's word that moves the latter back.
pub const CARRY_WORDS: usize = 3;

/// The rows for a step's inputs and given embeddings, and where those that are not the host's lie.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub inputs: &'a [Vec<Row>],
    pub given: &'a [Row],
    pub lent: &'a [Columns],
    /// What the step before ran as.
    pub ran: StepShape,
}

/// The rows that one input takes from one buffer: so many entries, from a word of the table on.
pub struct Carry {
    from: Columns,
    to: Columns,
    at: usize,
    count: usize,
}

/// A unit for each element; the grid is [columns, entries].
#[cube(launch_unchecked)]
fn carry_rows(
    table: &[u32],
    from: &[f32],
    to: &mut [f32],
    entries_at: usize,
    start: usize,
    from_stride: usize,
    to_stride: usize,
    width: usize,
) {
    let (column, entry) = (ABSOLUTE_POS_X as usize, entries_at + CARRY_WORDS * CUBE_POS_Y as usize);
    if column < width {
        let (mut row, shift_at) = (table[entry + 1], table[entry + 2]);
        if shift_at != NONE {
            row -= table[shift_at as usize];
        }
        to[table[entry] as usize * to_stride + column] =
            from[row as usize * from_stride + start + column];
    }
}

fn whole(handle: &Handle, width: usize, stride: usize) -> Columns {
    Columns { handle: handle.clone(), start: 0, width, stride }
}

impl Feed<'_> {
    /// Queues the writes of the host's rows, and adds entries for the others to the table's `words`.
    pub fn send(
        self,
        model: &Resident,
        step: &Step,
        checks: Checks,
        words: &mut Vec<u32>,
    ) -> Vec<Carry> {
        let (given, width) = &model.given;
        let to = whole(given, *width, *width);
        let mut carries = self.fill(model, to, self.given.iter().zip(repeat(NONE)), words);
        for (port, rows) in model.graph.inputs.iter().zip(self.inputs) {
            let value = model.graph.values[port.value];
            let to = whole(&model.values[port.value], value.width, stride(value.width));
            let rows = rows.iter().zip(checks.shifts(step, value.rows));
            carries.extend(self.fill(model, to, rows, words));
        }
        carries
    }

    /// Each of `rows` comes with the table's word that says how far its place moves back.
    fn fill<'a>(
        self,
        model: &Resident,
        to: Columns,
        rows: impl Iterator<Item = (&'a Row, u32)>,
        words: &mut Vec<u32>,
    ) -> Vec<Carry> {
        let (mut sent, mut entries) = (vec![], BTreeMap::<_, Vec<u32>>::new());
        for (place, (row, shift_at)) in rows.enumerate() {
            let (source, row, shift_at) = match *row {
                Row::Host(ref floats) => {
                    sent.resize(place * to.stride, 0);
                    sent.extend_from_slice(bytemuck::cast_slice(&floats[..to.width]));
                    continue;
                }
                Row::Own { output, row } => ((false, output), row, NONE),
                Row::Lent { output, row } => ((true, output), row, shift_at),
            };
            entries.entry(source).or_default().extend([place as u32, row as u32, shift_at]);
        }
        sent.resize(sent.len().next_multiple_of(to.stride.max(1)), 0);
        model.memory.write(&to.handle, 0, sent);
        let carry = |((lent, number), own): ((bool, usize), Vec<u32>)| {
            let from =
                if lent { self.lent[number].clone() } else { output(model, number, self.ran) };
            let (at, count) = (words.len(), own.len() / CARRY_WORDS);
            words.extend(own);
            Carry { from, to: to.clone(), at, count }
        };
        entries.into_iter().map(carry).collect()
    }
}

impl Carry {
    /// Queues it, after the table's checks.
    pub fn run(&self, model: &Resident) {
        let Self { from, to, at, count } = self;
        // SAFETY: `Checked` has seen that both have these rows, however far they move back, and these
        // columns. An input shares its buffer with no other value.
        unsafe {
            carry_rows::launch_unchecked(
                &model.memory.client,
                grid([to.width.div_ceil(ACROSS).max(1), *count, 1]),
                units(ACROSS),
                buffer(&model.table),
                buffer(&from.handle),
                buffer(&to.handle),
                *at,
                from.start,
                from.stride,
                to.stride,
                to.width,
            );
        }
    }

    /// Has the kernel compiled, by a carry of no columns.
    pub fn warm_up(model: &Resident) {
        let [from, to] = [&model.nothing, &model.sampled].map(|handle| whole(handle, 0, 0));
        Self { from, to, at: 0, count: 1 }.run(model);
    }
}
