//! The one step type: prompts, decoding, batches and draft checking are all lists of spans.

use std::ops::Range;

use crate::Rows;

/// Tokens in a K/V page.
pub const PAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    /// The pages of the caches without a window.
    Full,
    Windowed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// What draw `n` of the latest [`Backend::sample`](crate::Backend::sample) chose, which the
    /// host may not know yet.
    Sampled(u32),
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The spans' tokens, one span after another.
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// The position of the first.
    pub position: usize,
    pub len: usize,
    /// How many of the last need outputs.
    pub output_rows: usize,
    /// `pages[position / PAGE]` holds that position, for all up to the span's end. Empty where the
    /// graph has no cache in the pool.
    pub pages: Vec<u32>,
    /// Likewise. An entry behind every window is never read, and may be any valid page.
    pub windowed_pages: Vec<u32>,
    pub slots: Slots,
    /// Whether all its rows turn by [`LongRope`](crate::LongRope)'s frequencies, where a node has them.
    pub long_rope: bool,
}

/// Where a span's recurrent state is read and written. They may be one slot; if they are not,
/// `from` stays as it was, and so is a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// `None` starts from zeros.
    pub from: Option<u32>,
    pub to: u32,
}

impl Span {
    /// The positions that have a row in a value of these rows.
    pub fn positions(&self, rows: Rows) -> Range<usize> {
        let end = self.position + self.len;
        match rows {
            Rows::Tokens => self.position..end,
            Rows::Outputs => end - self.output_rows..end,
        }
    }

    pub fn table(&self, pool: Pool) -> &[u32] {
        match pool {
            Pool::Full => &self.pages,
            Pool::Windowed => &self.windowed_pages,
        }
    }
}

impl Step {
    pub fn count(&self, rows: Rows) -> usize {
        self.spans.iter().map(|span| span.positions(rows).len()).sum()
    }

    /// For each of these rows, its span and its position.
    pub fn places(&self, rows: Rows) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(move |span| span.positions(rows).map(move |at| (span, at)))
    }

    /// For each output row, its row among the tokens.
    pub fn output_rows(&self) -> impl Iterator<Item = usize> {
        let spans = self.spans.iter().scan(0, |end, span| {
            *end += span.len;
            Some(*end - span.output_rows..*end)
        });
        spans.flatten()
    }
}

impl crate::Cache {
    pub fn pool(&self) -> Pool {
        if self.window.is_some() { Pool::Windowed } else { Pool::Full }
    }
}
