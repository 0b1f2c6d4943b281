use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Choice, Draw, Error, ExpertUses, Guess, Member, PAGE, Pool, Result, Rows, Sampled, Step,
    ValueId,
};

/// The most that a backend is ever asked for. It allocates for these at load.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Positions in a sequence.
    pub context: usize,
    /// Tokens in a step.
    pub tokens: usize,
    /// Output rows in a step; no more than `tokens`.
    pub output_rows: usize,
    /// Spans in a step.
    pub sequences: usize,
    /// Pages in [`Pool::Full`].
    pub pages: usize,
    /// Pages in [`Pool::Windowed`].
    pub windowed_pages: usize,
    /// Recurrent slots.
    pub slots: usize,
}

impl Limits {
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.output_rows,
        }
    }

    pub fn pages_in(&self, pool: Pool) -> usize {
        match pool {
            Pool::Full => self.pages,
            Pool::Windowed => self.windowed_pages,
        }
    }

    /// The most rows that a step's [deferred](crate::Span::deferred) spans have. A row's journals
    /// take about a fortieth of a slot.
    pub fn deferred_rows(&self) -> usize {
        self.slots.saturating_add(4).saturating_mul(4).min(128).min(self.output_rows)
    }

    /// The most that [`Step::use_scratch_pages`] takes: each span may end in a part of a page.
    pub fn scratch_pages(&self) -> usize {
        self.tokens / PAGE + self.sequences.min(self.tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Counted in bytes.
    Upload,
    /// Counted in kernels.
    Compile,
}

/// Told `(stage, done, total)` during a load. Its error, as a rule `Cancelled`, ends the load.
pub type Monitor<'a> = &'a (dyn Fn(Stage, u64, u64) -> Result<()> + Sync);

/// All launches of one kind in a step.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTime {
    pub name: String,
    pub launches: usize,
    pub seconds: f64,
    /// Of weights and K/V, which they must read.
    pub bytes: u64,
}

/// Waits for the rows that [`Backend::read_later`] was asked for.
pub type Later = Box<dyn FnOnce() -> Result<Vec<f32>>>;

/// The tokens of one backend's draws, and perhaps some of its outputs, still on its device for another
/// backend there.
pub struct Loan {
    pub draws: usize,
    /// For each of the outputs: the number of its rows, and their width.
    pub rows: Vec<[usize; 2]>,
    /// Only a backend of the lender's own type can read it.
    pub held: Box<dyn Any>,
}

/// A row that [`Backend::forward_from`] takes.
#[derive(Clone, Debug)]
pub enum Row {
    Host(Arc<[f32]>),
    /// Of an output of the backend's latest step.
    Own {
        output: usize,
        row: usize,
    },
    /// Of one of the latest loan's outputs. It stands for its position: where an input's row
    /// [moves back](crate::Span::shift), an earlier one is taken.
    Lent {
        output: usize,
        row: usize,
    },
}

fn takes_no_guesses() -> Error {
    Error::Config("this backend does not accept guesses".into())
}

/// A graph made ready on one device. It is built, used and dropped on one thread. It trusts its
/// arguments, so it is used only through [`Checked`](crate::Checked).
///
/// Calls take effect in order, but a GPU only queues them. To keep it busy while decoding, call
/// `forward` for the next step (on [`Token::Sampled`](crate::Token)), then `collect`, then `sample`.
pub trait Backend {
    /// Runs the graph. `inputs` are the rows of [`Graph::inputs`](crate::Graph), in order.
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()>;

    /// Waits for the latest `forward`, and gives the rows of `Graph::outputs[output]`.
    fn read(&mut self, output: usize) -> Result<Vec<f32>>;

    /// As `read`, but a GPU only queues the copy.
    fn read_later(&mut self, output: usize) -> Result<Later> {
        let rows = self.read(output)?;
        Ok(Box::new(|| Ok(rows)))
    }

    /// As `forward`, on rows that may be on the device. `given` stands for the step's embeddings.
    fn forward_from(&mut self, _step: &Step, _inputs: &[Vec<Row>], _given: &[Row]) -> Result<()> {
        Err(takes_no_guesses())
    }

    /// Waits until all that was queued has run.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Draws a token from each output row of the latest `forward`: a `Draw` for each of the
    /// first so many. The previous call's result must have been collected.
    fn sample(&mut self, draws: &[Draw]) -> Result<()>;

    /// As `sample`, but the draws are numbered from `first` on, and those before stay. So several
    /// steps can draw, with one `collect` for them all.
    fn guess(&mut self, _guesses: &[Guess], _first: usize) -> Result<()> {
        Err(takes_no_guesses())
    }

    /// Waits for the latest draws, but not for a `forward` queued since.
    fn collect(&mut self) -> Result<Vec<Sampled>>;

    /// The tokens of the draws that are still to be collected, if they are on a device; and these
    /// `outputs` of the latest step. Those are not copied, so before the next `forward` it must borrow
    /// draws that were queued after their last use.
    fn lend(&mut self, _outputs: &[usize]) -> Result<Option<Loan>> {
        Ok(None)
    }

    /// Keeps a loan until the next, with no wait for it. Gives the number that its first token has as
    /// a [`Token::Sampled`](crate::Token), which is `Limits::output_rows`; or none where it cannot
    /// reach the loan. A draw that failed, or is not below `vocabulary`, stands for token 0.
    fn borrow(&mut self, _loan: Loan, _vocabulary: usize) -> Result<Option<u32>> {
        Ok(None)
    }

    /// Whether `forward` on sampled tokens returns before those are known, so that queueing a step
    /// ahead pays. Every backend accepts such tokens.
    fn queues_ahead(&self) -> bool {
        false
    }

    /// Whether it takes spans that [follow](crate::Span::follows) guesses, with no wait for the draws
    /// that check those. It then has `forward_from` and `guess` too.
    fn accepts_guesses(&self) -> bool {
        false
    }

    /// Takes the slots of these [deferred](crate::Span::deferred) spans of the latest step through
    /// their first row, and the guesses that its draws accept. It follows `sample`, and does not wait.
    /// The step's other deferred spans leave both their slots as they were.
    fn keep(&mut self, _kept: &[crate::Kept]) -> Result<()> {
        Err(crate::Error::Internal("this backend defers no span".into()))
    }

    /// The most tokens that a step should have so far into a sequence, where the device is too slow
    /// for more to end promptly. It takes any step within its limits all the same.
    fn step_tokens(&self, _depth: usize) -> Option<usize> {
        None
    }

    /// Since the load. Both counts stay 0 without a cache of experts.
    fn expert_uses(&self) -> ExpertUses {
        ExpertUses::default()
    }

    /// Copies a page in every cache of a pool, so that a sequence can go on from a shared one.
    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()>;

    /// Becomes one of the backends of a split by row, which all call this at the same time. From then
    /// on each gets the same steps, on a thread of its own.
    fn join(&mut self, _member: Member) -> Result<()> {
        Err(Error::Config("only GPUs can share a split by row".into()))
    }

    /// Runs the latest step again, kernel by kernel. It spoils that step's state and outputs.
    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        Err(Error::Config("only the tuned GPU kernels have a profile".into()))
    }
}

/// A backend that can run a part of its graph, so that another one can run the rest.
pub trait Piecewise: Backend {
    /// Starts a step, and runs nothing.
    fn begin(&mut self, step: &Step) -> Result<()>;

    /// Sets the rows of a value that is live.
    fn put(&mut self, value: ValueId, rows: &[f32]) -> Result<()>;

    fn run(&mut self, nodes: Range<usize>) -> Result<()>;

    fn get(&self, value: ValueId) -> Vec<f32>;

    /// For each row of `x`, the sum of just its `chosen` experts of an experts node, with no epilogue.
    fn mix(&mut self, node: usize, x: &[f32], chosen: &[&[Choice]]) -> Result<Vec<f32>>;

    /// Copies each pair's second slice into its first, on all of the backend's threads.
    fn copy(&mut self, pairs: &mut [(&mut [u8], &[u8])]);
}
