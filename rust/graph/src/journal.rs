//! What a recurrent node notes of each row of a [deferred](crate::Span::deferred) span: just enough
//! to take its state through that row later, with no weights.

use crate::{Op, RecurrenceId};

/// How a row changes a node's state, and so what its entry in the journal holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    /// The state is the last `kept` inputs, and an entry is the input.
    Shift {
        kept: usize,
        width: usize,
    },
    Outer(Outer),
}

/// `S[head, column, i] = S[head, column, i] * fade[head] + update[head, column] * key[i]`. An entry
/// is all the keys, then the updates, then the fades.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outer {
    pub heads: usize,
    pub columns: usize,
    pub key_size: usize,
    /// Head `h` has key `h / neighbours % keys`.
    pub keys: usize,
    pub neighbours: usize,
}

impl Outer {
    pub fn updates_at(&self) -> usize {
        self.keys * self.key_size
    }

    pub fn fades_at(&self) -> usize {
        self.updates_at() + self.heads * self.columns
    }

    pub fn floats(&self) -> usize {
        self.fades_at() + self.heads
    }
}

impl Change {
    /// Of a recurrent operation that has passed its check.
    pub fn of(op: &Op) -> Option<(RecurrenceId, Self)> {
        match op {
            &Op::Conv { x, taps, state, .. } => {
                Some((state, Self::Shift { kept: taps - 1, width: x.width }))
            }
            Op::Delta(op) => Some((op.state, Self::Outer(op.change()))),
            Op::Scan(op) => Some((op.state, Self::Outer(op.change()))),
            _ => None,
        }
    }

    /// In an entry.
    pub fn floats(&self) -> usize {
        match self {
            Self::Shift { width, .. } => *width,
            Self::Outer(outer) => outer.floats(),
        }
    }
}

/// A deferred span whose rows are to reach its slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    /// Its first output row, and so its first draw.
    pub row: usize,
    /// What its draws must be, in turn, for each row after the first to be kept.
    pub guesses: Vec<u32>,
}
