//! Tokens that the model has seen and a proposer has no K/V for yet. They collect, so that while
//! nothing is drafted the proposer runs once for many of the model's steps.

use cuca_graph::{Later, Result, Rows, Span, Step, Token};

use crate::Model;

/// It is time to write at so many tokens for each sequence, or so many in all.
const DUE_EACH: usize = 32;
const DUE: usize = 256;
/// The most tokens that a step with the longest draft gives a sequence.
const ONE_STEP: usize = 17;

/// A step of the model whose outputs are on their way.
pub struct Observed {
    pub step: Step,
    /// Of its spans' sequences, for as long as those run.
    pub ids: Vec<Option<u64>>,
    outputs: Vec<Later>,
    /// The most tokens that any step may have.
    pub most: usize,
}

impl Observed {
    /// `step` is the latest of `model`, and `sources` are the outputs to read.
    pub fn new(
        model: &mut Model,
        sources: &[usize],
        mut step: Step,
        ids: Vec<Option<u64>>,
    ) -> Result<Self> {
        let outputs = sources.iter().map(|&output| model.backend.read_later(output));
        let outputs = outputs.collect::<Result<_>>()?;
        // A proposer has the model's hidden states for those rows.
        step.embeddings = Default::default();
        Ok(Self { step, ids, outputs, most: model.limits.tokens })
    }

    pub fn wait(&mut self) -> Result<Vec<Vec<f32>>> {
        self.outputs.drain(..).map(|later| later()).collect()
    }

    pub fn forget(&mut self, id: u64) {
        self.ids.iter_mut().for_each(|own| *own = own.filter(|&own| own != id));
    }
}

/// Consecutive tokens of one sequence.
pub struct Run {
    /// `None` once that has stopped running.
    pub sequence: Option<u64>,
    pub span: Span,
    pub tokens: Vec<Token>,
    /// For each of the proposer's inputs: [tokens, width], or nothing.
    pub rows: Vec<Vec<f32>>,
}

impl Run {
    /// Moves it one position back. Its first token is lost unless it `follows` a known hidden state.
    pub fn shift_back(&mut self, follows: bool) {
        let (span, lost) = (&mut self.span, usize::from(!follows));
        self.rows.iter_mut().for_each(|rows| drop(rows.drain(..lost * rows.len() / span.len)));
        self.tokens.drain(..lost);
        (span.position, span.len) = (span.position + lost - 1, span.len - lost);
        span.rotary = span.rotary.iter().skip(lost).map(|at| at.map(|it| it.max(1) - 1)).collect();
    }

    /// `later` takes the place of any tokens that it overlaps, which were guesses.
    fn extend(&mut self, later: Self) {
        let (old, new) = (&self.span, later.span);
        let kept = new.position.saturating_sub(old.position);
        for (rows, more) in self.rows.iter_mut().zip(later.rows) {
            rows.truncate(kept * rows.len() / old.len);
            rows.extend(more);
        }
        self.tokens.truncate(kept);
        self.tokens.extend(later.tokens);
        let earlier = old.positions(Rows::Tokens).take(kept).map(|at| old.rotary_at(at));
        let rotary = earlier.chain(new.positions(Rows::Tokens).map(|at| new.rotary_at(at)));
        let (position, rotary) = (new.position - kept, rotary.collect());
        self.span = Span { position, len: self.tokens.len(), rotary, ..new };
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

    /// The K/V for that sequence's tokens was made in another way.
    pub fn skip(&mut self, id: u64) {
        self.runs.retain(|run| run.sequence != Some(id));
    }

    pub fn is_due(&self) -> bool {
        self.tokens() >= (DUE_EACH * self.runs.len()).min(DUE)
    }

    pub fn forget(&mut self, id: u64) {
        self.runs.iter_mut().for_each(|run| run.sequence = run.sequence.filter(|&own| own != id));
    }

    /// All of it, as a step and that step's inputs.
    pub fn take(&mut self) -> Option<(Step, Vec<Vec<f32>>)> {
        joined(self.runs.drain(..))
    }
}

/// As a step and that step's inputs, unless there are none.
pub fn joined(mut runs: impl Iterator<Item = Run>) -> Option<(Step, Vec<Vec<f32>>)> {
    let Run { span, tokens, mut rows, .. } = runs.next()?;
    let mut step = Step { tokens, spans: vec![span], ..Step::default() };
    for run in runs {
        step.tokens.extend(run.tokens);
        step.spans.push(run.span);
        rows.iter_mut().zip(run.rows).for_each(|(rows, more)| rows.extend(more));
    }
    Some((step, rows))
}
