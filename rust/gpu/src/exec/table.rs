//! A step as the kernels read it: see `ops::common::rows::Table`.

use cuca_graph::{Graph, Limits, PAGE, Pool, Rows, Step, Token};

use super::carry::CARRY_WORDS;
use super::openings::{OPENINGS, openings};
use crate::ops::common::rows::{
    BOTH_WAYS, DEFERRED, EARLIER, GIVEN, LATER, LONE, LONG_ROPE, NONE, OPENING, ROW_QUADS, SAMPLED,
};
use crate::ops::sample::accept::CHECK_WORDS;

const ROW_WORDS: usize = 4 * ROW_QUADS;

/// All about a step that decides its launches. Steps of one shape can share a captured graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    /// Rows, spans and the longest span, padding included.
    pub tokens: usize,
    pub output_rows: usize,
    pub spans: usize,
    pub longest: usize,
    /// No sequence has more positions.
    pub depth: usize,
    /// Attention reads the openings that sequences share apart from the rest.
    pub cascade: bool,
}

impl StepShape {
    pub fn of(step: &Step) -> Self {
        Self {
            tokens: step.tokens.len(),
            output_rows: step.count(Rows::Outputs),
            spans: step.spans.len(),
            longest: step.spans.iter().map(|span| span.len).max().unwrap_or(0),
            depth: step.spans.iter().map(|span| span.position + span.len).max().unwrap_or(0),
            cascade: step.spans.iter().all(|span| span.output_rows == 1)
                && !openings(&step.spans).is_empty(),
        }
    }

    pub fn outputs_all(&self) -> bool {
        self.output_rows == self.tokens
    }

    pub fn count(&self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.tokens } else { self.output_rows }
    }

    /// The quads at which the entries of these rows start, and those of their spans.
    pub fn entries(&self, rows: Rows) -> (usize, usize) {
        let start = if rows == Rows::Tokens || self.outputs_all() {
            0
        } else {
            ROW_QUADS * self.tokens + self.spans
        };
        (start, start + ROW_QUADS * self.count(rows))
    }

    pub fn encode(&self, step: &Step) -> Vec<u32> {
        let end = self.entries(Rows::Outputs).1 + self.spans;
        let mut words = vec![0; 4 * (end + OPENINGS)];
        let openings = if self.cascade { openings(&step.spans) } else { vec![] };
        let phases: &[Rows] =
            if self.outputs_all() { &[Rows::Tokens] } else { &[Rows::Tokens, Rows::Outputs] };
        for (start, end) in phases.iter().map(|&rows| self.entries(rows)) {
            words[4 * start..4 * end].chunks_exact_mut(ROW_WORDS).for_each(|row| row[1] = NONE);
        }
        let (mut first_rows, mut first_token) = ([0; 2], 0);
        let mut entries = step.deferred_spans().map(|(_, _, entry)| DEFERRED + entry as u32);
        for (number, span) in step.spans.iter().enumerate() {
            let [full, windowed] = [Pool::Full, Pool::Windowed].map(|pool| {
                let start = words.len() as u32;
                words.extend(
                    span.table(pool).iter().take((span.position + span.len).div_ceil(PAGE)),
                );
                start
            });
            let to = span.deferred.then(|| entries.next()).flatten().unwrap_or(span.slots.to);
            let opening = openings.iter().position(|opening| opening.members.contains(&number));
            if let Some(at) = opening {
                let positions = (openings[at].pages * PAGE) as u32;
                words[4 * (end + at)..][..2].copy_from_slice(&[full, positions]);
            }
            for (&rows, first_row) in phases.iter().zip(&mut first_rows) {
                let ((rows_at, spans_at), positions) = (self.entries(rows), span.positions(rows));
                let entry = [
                    *first_row as u32,
                    positions.len() as u32,
                    span.slots.from.unwrap_or(NONE),
                    to,
                ];
                words[4 * (spans_at + number)..][..4].copy_from_slice(&entry);
                let shared = u32::from(positions.len() == 1) * LONE
                    + opening.map_or(0, |at| at as u32 + 1) * OPENING;
                for (earlier, position) in (0..).zip(positions) {
                    let token_row = first_token + position - span.position;
                    let what = match (rows, step.tokens[token_row]) {
                        (Rows::Outputs, _) => token_row as u32,
                        (_, Token::Id(id)) => id,
                        (_, Token::Sampled(draw)) => SAMPLED + draw,
                        (_, Token::Given(row)) => GIVEN + row,
                    };
                    let [time, height, width] = span.rotary_at(position);
                    let flags = (span.position + span.len - 1 - position) as u32 * LATER
                        + u32::min(earlier, LATER / EARLIER - 1) * EARLIER
                        + shared
                        + u32::from(span.both_ways) * BOTH_WAYS
                        + u32::from(span.long_rope) * LONG_ROPE;
                    let entry = [what, position as u32, full, windowed, time, height, width, flags];
                    words[4 * rows_at + ROW_WORDS * *first_row..][..ROW_WORDS]
                        .copy_from_slice(&entry);
                    *first_row += 1;
                }
            }
            first_token += span.len;
        }
        words
    }
}

pub fn most_words(graph: &Graph, limits: &Limits) -> usize {
    // Each token may be an output row too, and a span of its own.
    2 * (ROW_WORDS + 4) * limits.tokens
        + 4 * OPENINGS
        + CHECK_WORDS * limits.sequences
        + limits.output_rows
        + (1 + CARRY_WORDS * (graph.inputs.len() + 1)) * limits.tokens
        + 2 * limits.sequences * limits.context.max(limits.tokens).div_ceil(PAGE)
}
