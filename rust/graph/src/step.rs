//! The one step type: prompts, decoding, batches and draft checking are all lists of spans.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Mask, Rows};

/// Rotary positions that a row has: for M-RoPE, time, height and width.
pub const AXES: usize = 3;

/// The most tokens before its own that a row's embedding depends on.
pub const HISTORY: usize = 7;

/// Tokens in a K/V page.
pub const PAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Pool {
    /// The pages of the caches without a window.
    Full,
    Windowed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Token {
    Id(u32),
    /// What draw `n` of the latest [`Backend::sample`](crate::Backend::sample) chose, which the
    /// host may not know yet. [Borrowed](crate::Backend::borrow) tokens have numbers too.
    Sampled(u32),
    /// Row `n` of [`Step::embeddings`], which [`Op::Given`](crate::Op) puts in a token's place.
    Given(u32),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Step {
    /// The spans' tokens, one span after another.
    pub tokens: Vec<Token>,
    pub spans: Vec<Span>,
    pub embeddings: Embeddings,
}

/// Rows that stand for no token, such as an image's: [rows, width].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Embeddings {
    pub width: usize,
    #[serde(with = "crate::as_bytes")]
    pub values: Vec<f32>,
}

impl Embeddings {
    pub fn rows(&self) -> usize {
        self.values.len().checked_div(self.width).unwrap_or(0)
    }

    pub fn row(&self, row: u32) -> &[f32] {
        &self.values[row as usize * self.width..][..self.width]
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Span {
    /// The position of the first: its place in the sequence, and so in the caches.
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
    /// What RoPE and [`Op::Lookup`](crate::Op) take for each token's position. Empty where that is
    /// its place, on every axis.
    pub rotary: Vec<[u32; AXES]>,
    /// Whether its rows see each other in the nodes with [`Mask::BySpan`](crate::Mask). Such a run
    /// of tokens must not be split over steps.
    pub both_ways: bool,
    /// For [`Ngrams`](crate::Ngrams): the [`HISTORY`] tokens before it, or as many as there are.
    /// `None` is a given embedding.
    pub before: Vec<Option<u32>>,
    /// Whether its numbers must not depend on what a cache of experts holds.
    pub seeded: bool,
    /// Guesses of its sequence that draws are still checking. It is laid out as if all were right,
    /// and the backend puts that right as [`Step::resolve`] does. Only for one that
    /// [`accepts_guesses`](crate::Backend::accepts_guesses).
    #[serde(skip)]
    pub follows: Vec<u32>,
    #[serde(skip)]
    pub check: Check,
    /// Whether its rows reach its recurrent state only through [`keep`](crate::Backend::keep), since all
    /// but the first are guesses. Each is an output row. Likewise only for a backend that accepts guesses.
    #[serde(skip)]
    pub deferred: bool,
}

/// How a span stands to the guesses that it [follows](Span::follows).
#[derive(Clone, Copy, Debug, Default)]
pub struct Check {
    /// As in [`Token::Sampled`]: the draw that checks the first. The next ones check the others, and
    /// one more gives the token after them all.
    pub draw: u32,
    /// The span's rows that come before that token's. None of them is an output row.
    pub rows: usize,
}

/// Where a span's recurrent state is read and written. They may be one slot; if they are not,
/// `from` stays as it was, and so is a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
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

    /// How many of the guesses that it follows are taken back: all from the first wrong one on.
    pub fn taken_back(&self, drawn: impl Fn(u32) -> Option<u32>) -> usize {
        let checks = (self.check.draw..).zip(&self.follows);
        self.follows.len() - checks.take_while(|&(draw, &guess)| drawn(draw) == Some(guess)).count()
    }

    /// With so many taken `back`: how far a row moves. Output rows move by all of them, and token
    /// rows by those that the span has no rows to give up for.
    pub fn shift(&self, back: usize, rows: Rows) -> usize {
        if rows == Rows::Outputs { back } else { back.saturating_sub(self.check.rows) }
    }

    /// The rotary positions of its token at `position`.
    pub fn rotary_at(&self, position: usize) -> [u32; AXES] {
        self.rotary.get(position - self.position).copied().unwrap_or([position as u32; AXES])
    }

    /// The positions that its query at `position` sees.
    pub fn visible(&self, position: usize, mask: Mask, window: Option<usize>) -> Range<usize> {
        let (window, end) = (window.unwrap_or(usize::MAX), self.position + self.len);
        let end = match mask {
            Mask::BothWays => end.min(position.saturating_add(window)),
            Mask::BySpan if self.both_ways => end,
            Mask::BySpan | Mask::Causal => position + 1,
            Mask::Chunked => return position - position % window..position + 1,
        };
        (position + 1).saturating_sub(window)..end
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

    /// Puts in the tokens that were `drawn`. Where a span follows wrong guesses, it loses their rows,
    /// its later rows move back, and the token after the guesses is the draw that took their place.
    pub fn resolve(&mut self, drawn: impl Fn(u32) -> Option<u32>) {
        let mut laid_out = std::mem::take(&mut self.tokens).into_iter();
        for span in &mut self.spans {
            let (back, Check { draw, rows }) = (span.taken_back(&drawn), span.check);
            let shift = span.shift(back, Rows::Tokens);
            let (after, lost) = (draw + span.follows.len() as u32, rows + shift - back..rows);
            let own = laid_out.by_ref().take(span.len).enumerate();
            let kept = own.filter(|(row, _)| !lost.contains(row)).map(|(_, token)| match token {
                Token::Sampled(draw) => {
                    let draw = if draw == after { draw - back as u32 } else { draw };
                    Token::Id(drawn(draw).unwrap_or(0))
                }
                known => known,
            });
            self.tokens.extend(kept);
            (span.position, span.len) = (span.position - shift, span.len - lost.len());
            span.rotary.truncate(span.len);
            span.rotary.as_flattened_mut().iter_mut().for_each(|at| *at -= shift as u32);
            (span.follows, span.check) = Default::default();
        }
    }

    /// Gives each span its own pages of the scratch memory that attention without a cache uses.
    pub fn use_scratch_pages(&mut self) {
        let mut end = 0;
        for span in &mut self.spans {
            let start = end;
            end += span.len.div_ceil(PAGE) as u32;
            (span.pages, span.windowed_pages) = ((start..end).collect(), (start..end).collect());
        }
    }

    /// Each deferred span, with its first output row and the number of deferred rows before it.
    pub fn deferred_spans(&self) -> impl Iterator<Item = (&Span, usize, usize)> {
        let (mut row, mut entry) = (0, 0);
        self.spans.iter().filter_map(move |span| {
            let found = span.deferred.then_some((span, row, entry));
            row += span.output_rows;
            entry += usize::from(span.deferred) * span.len;
            found
        })
    }

    /// For each of these rows, its span and its position.
    pub fn places(&self, rows: Rows) -> impl Iterator<Item = (&Span, usize)> {
        self.spans.iter().flat_map(move |span| span.positions(rows).map(move |at| (span, at)))
    }

    /// For each output row, the token rows that [`Op::Pool`](crate::Op) takes the mean of.
    pub fn pooled_rows(&self, mean: bool) -> Vec<Range<usize>> {
        let (mut rows, mut first) = (vec![], 0);
        for span in &self.spans {
            let own = first..first + if mean { span.len } else { 1 };
            rows.extend(std::iter::repeat_n(own, span.output_rows));
            first += span.len;
        }
        rows
    }

    /// The token rows that [`Op::Merge`](crate::Op) takes: [output rows, `rows`].
    pub fn merged_rows(&self, rows: usize) -> Vec<usize> {
        let (mut merged, mut first) = (vec![], 0);
        for span in &self.spans {
            merged.extend((0..span.output_rows * rows).map(|row| first + row.min(span.len - 1)));
            first += span.len;
        }
        merged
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
