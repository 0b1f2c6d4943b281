//! What an operation needs of a backend, as [`Op::needs`] declares it.
//!
//! The graph's check, the footprint, a GPU's upload and the offloading to the host all read it, so
//! none of them lists the operations again.

use crate::*;

#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub operands: Vec<View>,
    /// The rows that its result must have, where it cannot run on either kind.
    pub rows: Option<Rows>,
    /// Whether it looks at the step's tokens: their ids, their embeddings, or which are outputs.
    pub reads_tokens: bool,
    /// How many leading columns a given embedding must have.
    pub given: usize,
    /// A weight that it looks rows up in.
    pub table: Option<WeightId>,
    /// A weight whose rows it finds by a hash. It never leaves the file.
    pub hashed: Option<WeightId>,
    /// The size of the blocks of a sequence that each row keeps a score for.
    pub scored_block: Option<usize>,
    /// The weights that it multiplies by.
    pub products: Vec<Matrices>,
    /// Those that are not a product's bias. Kernels find them by their place in this list.
    pub constants: Vec<Option<ConstantId>>,
    pub state: Option<State>,
    pub scratch: Scratch,
}

impl Needs {
    /// Those of an operation that reads these, and needs nothing else.
    pub(crate) fn on(operands: &[View]) -> Self {
        Self { operands: operands.to_vec(), ..Self::default() }
    }
}

/// The weights that multiply one input.
#[derive(Clone, Debug)]
pub struct Matrices {
    pub sides: Vec<Projection>,
    /// The sides' biases follow each other in one constant.
    pub joined_biases: bool,
    /// The sides are a gate and an up weight.
    pub gated: bool,
    pub experts: usize,
    /// Their result stays in scratch memory, as the input of the node's next product.
    pub inner: bool,
}

/// What outlasts a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Cache(CacheId),
    Recurrence(RecurrenceId),
}

/// Working memory, which nodes use in turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scratch {
    /// Columns of each row that it rounds to f16.
    pub halves: usize,
    /// Each row becomes so many, which pass through this weight: their inputs and results are kept.
    pub expanded: Option<(usize, WeightId)>,
    /// Pages of the step's own keys and values.
    pub kv: Option<Cache>,
}
