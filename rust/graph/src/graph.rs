//! A traced model, or the run of it that one device holds.

use serde::Deserialize;

use crate::{Epilogue, Op, Weight};

/// Indexes into [`Graph::values`], `weights`, `constants`, `caches` and `recurrences`.
pub type ValueId = usize;
pub type WeightId = usize;
pub type ConstantId = usize;
pub type CacheId = usize;
pub type RecurrenceId = usize;

#[derive(Clone)]
pub struct Graph {
    pub values: Vec<Value>,
    pub weights: Vec<Weight>,
    /// Gains, biases, frequencies: whatever is small enough to keep as f32.
    pub constants: Vec<Vec<f32>>,
    pub caches: Vec<Cache>,
    /// The floats that each recurrent state keeps in a slot.
    pub recurrences: Vec<usize>,
    /// In running order. Each value is written once, before it is read.
    pub nodes: Vec<Node>,
    /// Values that the host supplies with each step: what an earlier run left live.
    pub inputs: Vec<ValueId>,
    /// Values that the host may read after a step. Sampling takes the first as the logits.
    pub outputs: Vec<ValueId>,
}

/// An f32 matrix [rows, width].
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
pub struct Value {
    pub rows: Rows,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Rows {
    /// One for each token of the step.
    Tokens,
    /// One for each token whose output is wanted. What writes no state and feeds none runs on
    /// these rows alone, and not at all in a step that has none.
    Outputs,
}

/// Columns `start..start + width` of a value. Every operand is one, so slicing costs nothing.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(deny_unknown_fields)]
pub struct View {
    pub value: ValueId,
    pub start: usize,
    pub width: usize,
}

/// Paged keys and values. One node writes a cache; later ones may read it too.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    pub heads: usize,
    pub head_size: usize,
    /// A query sees this many positions, its own included. Such a cache is in the windowed pool.
    pub window: Option<usize>,
    /// Not f16, but 8-bit codes in blocks of [`Cache::BLOCK`] columns of a head, the last of which
    /// may be shorter. A block's scale is `peak / 127` as f16, and a code is `round(x * 127 / peak)`.
    #[serde(default)]
    pub quantized: bool,
}

impl Cache {
    pub const BLOCK: usize = 32;
}

/// `out = epilogue(op)`. All its operands have the rows of `out`, but for that of [`Op::Pick`].
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// For messages and profiles, such as `blk.3.ffn_down`.
    pub name: String,
    pub op: Op,
    #[serde(default)]
    pub epilogue: Epilogue,
    pub out: ValueId,
}

impl Node {
    /// Every operand, the epilogue's included.
    pub fn reads(&self) -> Vec<View> {
        let mut views = match &self.op {
            Op::Embed { .. } => vec![],
            Op::Map { x } | Op::Pick { x } | Op::Norm { x, .. } | Op::Conv { x, .. } => vec![*x],
            Op::Matmul(op) => vec![op.x],
            Op::Attention(op) => {
                let new = op.write.iter().flat_map(|write| [write.k, write.v]);
                new.chain([op.q]).collect()
            }
            Op::Experts(op) => vec![op.x, op.logits],
            Op::Delta(op) => vec![op.qkv, op.beta, op.alpha],
        };
        views.extend(self.epilogue.factor.map(|factor| factor.x));
        views.extend(self.epilogue.residual);
        views
    }
}

impl Graph {
    pub fn whole(&self, value: ValueId) -> View {
        let width = self.values[value].width;
        View { value, start: 0, width }
    }

    /// The length past which a sequence sets [`Span::long_rope`](crate::Span), if any node heeds it.
    pub fn long_rope_after(&self) -> Option<usize> {
        self.nodes.iter().find_map(|node| {
            let Op::Attention(op) = &node.op else { return None };
            Some(op.rope?.long?.after)
        })
    }

    /// For each value, the index of the last node that reads it: its memory is free after that.
    /// Outputs outlive every node.
    pub fn last_reads(&self) -> Vec<usize> {
        let mut last = vec![0; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            last[node.out] = index;
            node.reads().iter().for_each(|view| last[view.value] = index);
        }
        self.outputs.iter().for_each(|&value| last[value] = usize::MAX);
        last
    }
}
