//! Accepts guesses on the device, for a step that is queued before the host has read their check.
//!
//! The step's table is written as if all were right. One kernel then compares them with the draws,
//! and moves back the rows of each span that [follows](cuca_graph::Span::follows) a wrong one.

use cubecl::prelude::*;
use cuca_graph::{AXES, Rows, Step};

use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::ops::common::rows::{ROW_QUADS, SAMPLED};
use crate::ops::{ACROSS, buffer, grid, units};

/// A check's words: where its guesses, its span's token rows and its output rows start in the table,
/// each with their number.
pub const CHECK_WORDS: usize = 6;
const ROW_WORDS: usize = 4 * ROW_QUADS;

/// The word of a table at which its checks start, and their number.
#[derive(Clone, Copy, Default)]
pub struct Checks {
    at: usize,
    count: usize,
}

/// A unit for each check.
#[cube(launch_unchecked)]
fn accept_guesses(table: &mut [u32], sampled: &[u32], checks_at: usize, count: usize) {
    let number = ABSOLUTE_POS_X as usize;
    if number < count {
        let check = checks_at + CHECK_WORDS * number;
        let (guesses_at, guesses) = (table[check] as usize, table[check + 1] as usize);
        let token_at = table[check + 2] as usize;
        let first_draw = (table[token_at] - SAMPLED) as usize - guesses;
        let mut accepted = 0usize.runtime();
        for place in 0..guesses {
            if accepted == place && sampled[first_draw + place] == table[guesses_at + place] {
                accepted += 1;
            }
        }
        let back = (guesses - accepted) as u32;
        table[token_at] -= back;
        for phase in 1..3usize {
            let rows_at = table[check + 2 * phase] as usize;
            for row in 0..table[check + 2 * phase + 1] as usize {
                let entry = rows_at + ROW_WORDS * row;
                table[entry + 1] -= back;
                for axis in 0..AXES {
                    table[entry + 4 + axis] -= back;
                }
            }
        }
    }
}

impl Checks {
    /// Adds those of `step`, and then their guesses, to the `words` that `shape` encoded it as.
    pub fn append(words: &mut Vec<u32>, shape: StepShape, step: &Step) -> Self {
        let count = step.spans.iter().filter(|span| !span.follows.is_empty()).count();
        let at = words.len();
        words.resize(at + CHECK_WORDS * count, 0);
        let [mut tokens_at, mut outputs_at] =
            [Rows::Tokens, Rows::Outputs].map(|rows| 4 * shape.entries(rows).0);
        let mut check = at;
        for span in &step.spans {
            // Where every row is an output, the two have the same entries.
            let outputs = if shape.outputs_all() { 0 } else { span.output_rows };
            if !span.follows.is_empty() {
                let own =
                    [words.len(), span.follows.len(), tokens_at, span.len, outputs_at, outputs];
                words[check..][..CHECK_WORDS].copy_from_slice(&own.map(|word| word as u32));
                words.extend(&span.follows);
                check += CHECK_WORDS;
            }
            tokens_at += ROW_WORDS * span.len;
            outputs_at += ROW_WORDS * outputs;
        }
        Self { at, count }
    }

    /// Queues them, once the table is written.
    pub fn run(self, model: &Resident) {
        if self.count > 0 {
            self.launch(model);
        }
    }

    /// With no checks, this only has the kernel compiled.
    pub fn launch(self, model: &Resident) {
        // SAFETY: `append` points each check at words of the table. `Checked` has seen that its span
        // starts with a draw that was made, after one for each guess.
        unsafe {
            accept_guesses::launch_unchecked(
                &model.memory.client,
                grid([self.count.div_ceil(ACROSS).max(1), 1, 1]),
                units(ACROSS),
                buffer(&model.table),
                buffer(&model.sampled),
                self.at,
                self.count,
            );
        }
    }
}
