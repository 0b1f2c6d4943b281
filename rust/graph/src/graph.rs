//! A traced model, or the partition of it that one device holds.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{Attention, Epilogue, Limits, Op, PAGE, Pool, Storage, Weight};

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
    /// Values that the host supplies with each step, such as what an earlier partition left live.
    pub inputs: Vec<Port>,
    /// Values that the host may read after a step. Sampling takes the first as the logits.
    pub outputs: Vec<Port>,
}

/// An input or an output. Its name is looked up once, at load, for the number that a
/// [`Backend`](crate::Backend) takes with each step.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
pub struct Port {
    pub name: String,
    pub value: ValueId,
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
    /// Columns of a query and of a key, and of a value, in one head.
    pub head_size: usize,
    pub value_size: usize,
    /// A query sees back this many positions, its own included. Such a cache is in the windowed pool.
    pub window: Option<usize>,
    /// Not f16, but 8-bit codes in blocks of [`Cache::BLOCK`] columns of a head, the last of which
    /// may be shorter. A block's scale is `peak / 127` as f16, and a code is `round(x * 127 / peak)`.
    #[serde(default)]
    pub quantized: bool,
    /// Only keys are stored, and a value is its key's leading columns: see [`Attention::q_tail`].
    #[serde(default)]
    pub latent: bool,
}

impl Cache {
    pub const BLOCK: usize = 32;

    pub fn pool(&self) -> Pool {
        if self.window.is_some() { Pool::Windowed } else { Pool::Full }
    }

    /// Those of a key that its norm covers: in a latent cache its value, and else all.
    pub fn leading_columns(&self) -> usize {
        if self.latent { self.value_size } else { self.head_size }
    }

    /// The 4-byte words that a key or a value of `size` columns takes. Columns are padded to 16,
    /// and a quantized head's scales to a whole word.
    pub fn head_words(size: usize, quantized: bool) -> usize {
        let padded = size.next_multiple_of(16);
        if quantized { padded / 4 + padded.div_ceil(2 * Self::BLOCK) } else { padded / 2 }
    }

    /// Of a page's keys, and of its values.
    pub fn page_bytes(&self) -> [usize; 2] {
        let bytes = |size| 4 * PAGE * Self::head_words(size, self.quantized);
        let values = if self.latent { 0 } else { self.value_size };
        [self.head_size, values].map(|size| bytes(size).saturating_mul(self.heads))
    }
}

/// `out = epilogue(op)`. All its operands have the rows of `out`, but for that of [`Op::Pick`],
/// [`Op::Pool`] or [`Op::Merge`].
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// For messages and profiles, such as `blk.3.ffn_down`.
    pub name: String,
    pub op: Op,
    #[serde(default)]
    pub epilogue: Epilogue,
    pub out: ValueId,
    /// In a split by row: `out` is one term of a sum. Before the next node runs, the total of all the
    /// backends that have [joined](crate::Backend::join) takes its place.
    #[serde(default)]
    pub summed: bool,
}

impl Node {
    /// Every operand, the epilogue's included.
    pub fn reads(&self) -> Vec<View> {
        let mut views = self.op.needs().operands;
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

    /// The number of the input of that name.
    pub fn input(&self, name: &str) -> Option<usize> {
        self.inputs.iter().position(|port| port.name == name)
    }

    /// The number of the output of that name.
    pub fn output(&self, name: &str) -> Option<usize> {
        self.outputs.iter().position(|port| port.name == name)
    }

    /// The shape and the window of a node's keys and values.
    pub fn kv(&self, op: &Attention) -> Cache {
        match op.cache {
            Storage::Cached(id) => self.caches[id],
            Storage::Uncached(shape) => shape,
        }
    }

    /// Where its attention keeps keys and values, with their shape and the pages that it takes.
    pub fn stores(&self, limits: &Limits) -> HashMap<Storage, (Cache, usize)> {
        let cached = self.caches.iter().enumerate();
        let cached =
            cached.map(|(id, &it)| (Storage::Cached(id), (it, limits.pages_in(it.pool()))));
        let uncached = self.nodes.iter().filter_map(|node| node.op.needs().scratch.kv);
        let uncached = uncached.map(|it| (Storage::Uncached(it), (it, limits.scratch_pages())));
        cached.chain(uncached).collect()
    }

    /// Whether every span must be a whole sequence, since some attention keeps no cache.
    pub fn whole_sequences(&self) -> bool {
        self.nodes.iter().any(|node| node.op.needs().scratch.kv.is_some())
    }

    /// Whether it is one GPU's part of a split by row.
    pub fn has_sums(&self) -> bool {
        self.nodes.iter().any(|node| node.summed)
    }

    /// The columns of a given embedding that it reads; 0 if it takes none.
    pub fn given_width(&self) -> usize {
        self.nodes.iter().map(|node| node.op.needs().given).max().unwrap_or(0)
    }

    /// The length past which a sequence sets [`Span::long_rope`](crate::Span), if any node heeds it.
    pub fn long_rope_after(&self) -> Option<usize> {
        self.nodes.iter().find_map(|node| {
            let Op::Attention(op) = &node.op else { return None };
            Some(op.rope?.long?.after)
        })
    }

    /// The most positions that a sequence can have before any sparse attention leaves one out.
    pub fn dense_depth(&self) -> Option<usize> {
        let depths = self.nodes.iter().filter_map(|node| {
            let Op::Attention(op) = &node.op else { return None };
            Some(op.blocks?.most_keys())
        });
        depths.min()
    }

    /// For each value, the index of the last node that reads it: its memory is free after that.
    /// Outputs outlive every node.
    pub fn last_reads(&self) -> Vec<usize> {
        let mut last = vec![0; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            last[node.out] = index;
            node.reads().iter().for_each(|view| last[view.value] = index);
        }
        self.outputs.iter().for_each(|port| last[port.value] = usize::MAX);
        last
    }
}
