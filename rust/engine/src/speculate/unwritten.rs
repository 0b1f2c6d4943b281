//! Tokens that the model has seen and a proposer has no K/V for yet. They collect, so that while
//! nothing is drafted the proposer runs once for many of the model's steps.

use cuca_graph::{Backend, Check, Embeddings, Result, Row, Rows, Span, Step, Token};

/// It is time to write at so many tokens for each sequence, or so many in all.
const DUE_EACH: usize = 32;
const DUE: usize = 256;
/// The most tokens that a step with the longest draft gives a sequence.
const ONE_STEP: usize = 17;

/// Consecutive tokens of one sequence.
#[derive(Clone)]
pub struct Run {
    /// `None` once that has stopped running.
    pub sequence: Option<u64>,
    pub span: Span,
    pub tokens: Vec<Token>,
    /// For each of the proposer's inputs: a row for each token, for each output row, or none.
    pub rows: Vec<Vec<Row>>,
}

impl Run {
    pub fn forget(&mut self, id: u64) {
        self.sequence = self.sequence.filter(|&own| own != id);
    }

    /// Leaves out its first so many tokens.
    pub fn skip(&mut self, count: usize) {
        let span = &mut self.span;
        self.rows.iter_mut().for_each(|rows| drop(rows.drain(..count.min(rows.len()))));
        self.tokens.drain(..count);
        span.rotary.drain(..count.min(span.rotary.len()));
        (span.position, span.len) = (span.position + count, span.len - count);
    }

    /// Moves it one position back.
    pub fn shift_back(&mut self) {
        self.span.position -= 1;
        self.span.rotary.as_flattened_mut().iter_mut().for_each(|at| *at = at.saturating_sub(1));
    }

    /// `later` takes the place of any tokens that it overlaps, which were guesses.
    fn extend(&mut self, later: Self) {
        let (old, new) = (&self.span, later.span);
        let kept = new.position.saturating_sub(old.position);
        for (rows, more) in self.rows.iter_mut().zip(later.rows) {
            rows.truncate(kept);
            rows.extend(more);
        }
        self.tokens.truncate(kept);
        self.tokens.extend(later.tokens);
        let earlier = old.positions(Rows::Tokens).take(kept).map(|at| old.rotary_at(at));
        let rotary = earlier.chain(new.positions(Rows::Tokens).map(|at| new.rotary_at(at)));
        let (position, rotary) = (new.position - kept, rotary.collect());
        let check = Check { rows: self.tokens.len() - new.len, ..new.check };
        self.span = Span { position, len: self.tokens.len(), rotary, check, ..new };
    }
}

#[derive(Default)]
pub struct Unwritten {
    runs: Vec<Run>,
}

impl Unwritten {
    fn tokens(&self) -> usize {
        self.runs.iter().map(|run| run.span.len).sum()
    }

    /// Whether so many more tokens can join, where a step has room for `most`. The pages of a
    /// sequence that has stopped may be another's by now, so its tokens have to go first.
    pub fn takes(&self, tokens: usize, most: usize) -> bool {
        self.tokens() + tokens <= most && self.runs.iter().all(|run| run.sequence.is_some())
    }

    /// `run` must start no later than its sequence's earlier one ends. It becomes the last.
    pub fn push(&mut self, mut run: Run) {
        let own = |old: &Run| run.sequence.is_some() && old.sequence == run.sequence;
        if let Some(index) = self.runs.iter().position(own) {
            let later = std::mem::replace(&mut run, self.runs.remove(index));
            run.extend(later);
        }
        self.runs.push(run);
    }

    /// Whether it has more of a sequence than one step adds.
    pub fn is_behind(&self) -> bool {
        self.runs.iter().any(|run| run.span.len > ONE_STEP)
    }

    pub fn is_due(&self) -> bool {
        self.tokens() >= (DUE_EACH * self.runs.len()).min(DUE)
    }

    pub fn forget(&mut self, id: u64) {
        self.runs.iter_mut().for_each(|run| run.forget(id));
    }

    /// All of it, as a step and that step's inputs.
    pub fn take(&mut self) -> Option<(Step, Vec<Vec<Row>>)> {
        joined(self.runs.drain(..))
    }
}

/// As a step and that step's inputs, unless there are none.
pub fn joined(mut runs: impl Iterator<Item = Run>) -> Option<(Step, Vec<Vec<Row>>)> {
    let Run { span, tokens, mut rows, .. } = runs.next()?;
    let mut step = Step { tokens, spans: vec![span], ..Step::default() };
    for run in runs {
        step.tokens.extend(run.tokens);
        step.spans.push(run.span);
        rows.iter_mut().zip(run.rows).for_each(|(rows, more)| rows.extend(more));
    }
    Some((step, rows))
}

/// As [`Backend::forward_from`]. Where the backend lacks that, all rows must be the host's.
pub fn forward(
    backend: &mut dyn Backend,
    mut step: Step,
    inputs: &[Vec<Row>],
    given: &[Row],
) -> Result<()> {
    if backend.accepts_guesses() {
        return backend.forward_from(&step, inputs, given);
    }
    let floats = |rows: &[Row]| {
        let rows =
            rows.iter().map(|row| if let Row::Host(floats) = row { &floats[..] } else { &[] });
        Vec::from_iter(rows).concat()
    };
    let values = floats(given);
    step.embeddings = Embeddings { width: values.len() / given.len().max(1), values };
    backend.forward(&step, &Vec::from_iter(inputs.iter().map(|rows| floats(rows))))
}
