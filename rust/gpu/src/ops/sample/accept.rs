//! Accepts guesses on the device, for a step that is queued before the host has read their check.
//!
//! The step's table is written as if all were right. One kernel then compares them with the draws,
//! and does to each span that [follows](cuca_graph::Span::follows) a wrong one what
//! [`Step::resolve`] does. The rows that a span loses become padding at its end.

use cubecl::prelude::*;
use cuca_graph::{AXES, Rows, Step};

use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::ops::common::rows::{LATER, LONE, NONE, ROW_QUADS, SAMPLED};
use crate::ops::{ACROSS, buffer, grid, units};

// A check's words. Those named `_AT` are places in the table.
const GUESSES_AT: usize = 0;
const GUESSES: usize = 1;
const DRAW: usize = 2;
/// [`cuca_graph::Check::rows`]. A copy of the later rows' tokens comes after the guesses.
const BEFORE: usize = 3;
const SPAN_AT: usize = 4;
const TOKENS_AT: usize = 5;
const TOKENS: usize = 6;
/// [`NONE`] where every row is an output, and the two have the same entries.
const OUTPUTS_AT: usize = 7;
const OUTPUTS: usize = 8;
const FIRST_OUTPUT: usize = 9;
/// The kernel leaves [`cuca_graph::Span::shift`] in these, for each kind of row.
const TOKENS_SHIFT: usize = 10;
const OUTPUTS_SHIFT: usize = 11;
pub const CHECK_WORDS: usize = 12;
const ROW_WORDS: usize = 4 * ROW_QUADS;

/// The word of a table at which its checks start, their number, and the most rows in their spans.
#[derive(Clone, Copy, Default)]
pub struct Checks {
    at: usize,
    count: usize,
    longest: usize,
}

/// How many of the `count` guesses from word `at` on are wrong, or come after a wrong one. The draws
/// from `draw` on check them.
#[cube]
pub fn rejected(sampled: &[u32], draw: usize, words: &[u32], at: usize, count: usize) -> usize {
    let mut back = 0usize.runtime();
    for place in 0..count {
        let wrong = sampled[draw + place] != words[at + place];
        back = max(back, select(wrong, count - place, 0usize));
    }
    back
}

#[cube]
fn move_back(table: &mut [u32], entry: usize, by: u32) {
    table[entry + 1] -= by;
    #[unroll]
    for axis in 0..AXES {
        table[entry + 4 + axis] -= by;
    }
}

/// A unit for each row; the grid is [rows, checks]. `sampled` has the output rows' moves from
/// `moves_at` on.
#[cube(launch_unchecked)]
fn accept_guesses(
    table: &mut [u32],
    sampled: &mut [u32],
    checks_at: usize,
    count: usize,
    moves_at: usize,
) {
    let (row, number) = (ABSOLUTE_POS_X as usize, CUBE_POS_Y as usize);
    if number >= count {
        terminate!();
    }
    let check = checks_at + CHECK_WORDS * number;
    let (guesses_at, guesses) =
        (table[check + GUESSES_AT] as usize, table[check + GUESSES] as usize);
    let (draw, before) = (table[check + DRAW] as usize, table[check + BEFORE] as usize);
    let tokens = table[check + TOKENS] as usize;
    if row >= tokens {
        terminate!();
    }
    let back = rejected(&*sampled, draw, &*table, guesses_at, guesses);
    let lost = min(back, before);
    let entry = table[check + TOKENS_AT] as usize + ROW_WORDS * row;
    if row + lost >= tokens {
        table[entry] = 0u32;
        table[entry + 1] = NONE;
        table[entry + 7] = 0u32;
    } else {
        if row + lost >= before {
            let token = table[guesses_at + guesses + row + lost - before];
            let after = SAMPLED + (draw + guesses) as u32;
            table[entry] = select(token == after, after - back as u32, token);
        }
        move_back(table, entry, (back - lost) as u32);
        let lone = select(tokens - lost == 1, LONE, 0u32);
        table[entry + 7] = (table[entry + 7] - lost as u32 * LATER) | lone;
    }
    if row < table[check + OUTPUTS] as usize {
        sampled[moves_at + table[check + FIRST_OUTPUT] as usize + row] = back as u32;
        if table[check + OUTPUTS_AT] != NONE {
            let output = table[check + OUTPUTS_AT] as usize + ROW_WORDS * row;
            table[output] -= lost as u32;
            move_back(table, output, back as u32);
        }
    }
    if row == 0 {
        let span = table[check + SPAN_AT] as usize;
        table[span + 1] = (tokens - lost) as u32;
        table[check + TOKENS_SHIFT] = (back - lost) as u32;
        table[check + OUTPUTS_SHIFT] = back as u32;
    }
}

/// The word of `Resident::sampled` that says how far the first output row has moved back.
pub fn moves_at(model: &Resident) -> usize {
    2 * model.limits.output_rows
}

impl Checks {
    /// Adds those of `step`, and then their guesses, to the `words` that `shape` encoded it as.
    pub fn append(words: &mut Vec<u32>, shape: StepShape, step: &Step) -> Self {
        let count = step.spans.iter().filter(|span| !span.follows.is_empty()).count();
        let at = words.len();
        words.resize(at + CHECK_WORDS * count, 0);
        let [(rows_at, spans_at), (outputs_at, _)] =
            [Rows::Tokens, Rows::Outputs].map(|rows| shape.entries(rows));
        let (mut check, mut longest, mut first_token, mut first_output) = (at, 0, 0, 0);
        for (number, span) in step.spans.iter().enumerate() {
            if !span.follows.is_empty() {
                let tokens_at = 4 * rows_at + ROW_WORDS * first_token;
                let outputs_at = 4 * outputs_at + ROW_WORDS * first_output;
                let own = [
                    (GUESSES_AT, words.len()),
                    (GUESSES, span.follows.len()),
                    (DRAW, span.check.draw as usize),
                    (BEFORE, span.check.rows),
                    (SPAN_AT, 4 * (spans_at + number)),
                    (TOKENS_AT, tokens_at),
                    (TOKENS, span.len),
                    (OUTPUTS_AT, if shape.outputs_all() { NONE as usize } else { outputs_at }),
                    (OUTPUTS, span.output_rows),
                    (FIRST_OUTPUT, first_output),
                ];
                own.into_iter().for_each(|(place, word)| words[check + place] = word as u32);
                words.extend(&span.follows);
                for row in span.check.rows..span.len {
                    words.push(words[tokens_at + ROW_WORDS * row]);
                }
                (check, longest) = (check + CHECK_WORDS, longest.max(span.len));
            }
            (first_token, first_output) = (first_token + span.len, first_output + span.output_rows);
        }
        Self { at, count, longest }
    }

    /// For each of these rows of their step: the table's word that will say how far it moves back, or
    /// [`NONE`].
    pub fn shifts(self, step: &Step, rows: Rows) -> impl Iterator<Item = u32> {
        let first = self.at + if rows == Rows::Tokens { TOKENS_SHIFT } else { OUTPUTS_SHIFT };
        let mut words = (first as u32..).step_by(CHECK_WORDS);
        step.spans.iter().flat_map(move |span| {
            let word = if span.follows.is_empty() { None } else { words.next() };
            span.positions(rows).map(move |_| word.unwrap_or(NONE))
        })
    }

    /// Queues them, once the table is written.
    pub fn run(self, model: &Resident) {
        if self.count > 0 {
            self.launch(model);
        }
    }

    /// With no checks, this only has the kernel compiled.
    pub fn launch(self, model: &Resident) {
        // SAFETY: `append` points each check at words of the table. `Checked` has seen that its draws
        // were made, and that its span keeps a row and its output rows.
        unsafe {
            accept_guesses::launch_unchecked(
                &model.memory.client,
                grid([self.longest.div_ceil(ACROSS).max(1), self.count.max(1), 1]),
                units(ACROSS),
                buffer(&model.table),
                buffer(&model.sampled),
                self.at,
                self.count,
                moves_at(model),
            );
        }
    }
}
