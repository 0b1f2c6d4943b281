//! Attention, with a cache or without.

use serde::Deserialize;

use crate::check::{Verdict, Walk, entry, equal, positive, require, sizes};
use crate::*;

/// Attention within each sequence. Query head `h` uses K/V head `h / (heads / K/V heads)`, and the
/// result is [heads, value size].
///
/// A query is normed, rotated, then scaled. Its score for a key is `softcap(scale * q·k + bias)`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// [heads, head size].
    pub q: View,
    /// For a [`Cache::latent`], whose heads end with the columns that RoPE turns. A query has
    /// those here, as the last of its head's equal share, and only the others in `q`. The keys'
    /// norm leaves them out.
    pub q_tail: Option<View>,
    pub q_norm: Option<Norm>,
    pub cache: Storage,
    pub mask: Mask,
    /// Absent where the node only reads a cache that an earlier one wrote.
    pub write: Option<CacheWrite>,
    /// For queries and new keys alike.
    pub rope: Option<Rope>,
    pub scale: f32,
    pub position_scale: Option<PositionScale>,
    pub softcap: Option<f32>,
    /// One more score for each head, which takes its share of the softmax and has no value.
    pub sinks: Option<ConstantId>,
    pub relative: Option<Relative>,
    pub blocks: Option<Blocks>,
}

impl Attention {
    /// Of the queries.
    pub fn heads(&self, cache: &Cache) -> usize {
        self.q.width / cache.leading_columns()
    }

    /// The operands of its bias, and then that of its blocks.
    pub fn extras(&self) -> impl Iterator<Item = View> {
        let bias = self.relative.into_iter().flat_map(|it| [it.x, it.baseline]);
        bias.chain(self.blocks.map(|blocks| blocks.chosen))
    }

    pub(super) fn needs(&self) -> Needs {
        let (state, kv) = match self.cache {
            Storage::Cached(id) => (Some(State::Cache(id)), None),
            Storage::Uncached(shape) => (None, Some(shape)),
        };
        let new = self.write.iter().flat_map(|write| [write.k, write.v]);
        let halves = self.q.width.saturating_add(self.q_tail.map_or(0, |tail| tail.width));
        Needs {
            operands: new.chain([self.q]).chain(self.q_tail).chain(self.extras()).collect(),
            rows: self.write.and(Some(Rows::Tokens)),
            constants: vec![
                Norm::gain_of(self.q_norm),
                Norm::gain_of(self.write.and_then(|write| write.k_norm)),
                Norm::gain_of(self.write.and_then(|write| write.v_norm)),
                self.rope.map(|rope| rope.frequencies),
                self.sinks,
                self.rope.and_then(|rope| Some(rope.long?.frequencies)),
                self.rope.and_then(|rope| rope.axes),
                self.relative.map(|relative| relative.table),
            ],
            state,
            scratch: Scratch { halves, expanded: None, kv },
            ..Needs::default()
        }
    }

    pub(super) fn check(&self, walk: &mut Walk) -> Verdict<usize> {
        match self.cache {
            Storage::Cached(id) if self.write.is_some() => walk.write_cache(id)?,
            Storage::Cached(id) => walk.read_cache(id)?,
            Storage::Uncached(shape) => {
                require!(self.write.is_some(), "it has neither a cache nor keys of its own");
                require!(walk.graph.caches.is_empty(), "it keeps no cache, but other nodes do");
                require!(!shape.quantized, "only a cache can be quantized");
                shape.check()?;
            }
        }
        let cache = walk.graph.kv(self);
        let Cache { heads, head_size, value_size, .. } = cache;
        require!(
            self.q.width.is_multiple_of(heads * cache.leading_columns()),
            "its queries do not share {heads} K/V heads evenly"
        );
        require!(cache.latent == self.q_tail.is_some(), "a latent cache needs its queries' tails");
        walk.norm(self.q_norm, head_size)?;
        if let Some(write) = self.write {
            equal("its keys' width", write.k.width, heads * head_size)?;
            equal("its values' width", write.v.width, heads * value_size)?;
            walk.norm(write.k_norm, cache.leading_columns())?;
            walk.norm(write.v_norm, value_size)?;
        }
        self.rope.map_or(Ok(()), |rope| rope.check(walk, head_size))?;
        self.q_tail.map_or(Ok(()), |tail| self.check_latent(walk.graph, tail))?;
        if let Some(scale) = self.position_scale {
            sizes("its position scale", &[scale.period, scale.lead.saturating_add(1)])?;
            require!(scale.beta.is_finite(), "its position scale is not finite");
        }
        self.relative.map_or(Ok(()), |bias| bias.check(walk, self.heads(&cache)))?;
        if let Some(blocks) = self.blocks {
            sizes("its blocks", &[blocks.size])?;
            sizes("its budget", &[blocks.most_keys()])?;
            let plain = self.mask == Mask::Causal && walk.graph.kv(self).window.is_none();
            require!(plain, "only causal attention with no window can choose blocks");
        }
        positive("its scale", self.scale)?;
        positive("its cap", self.softcap.unwrap_or(1.0))?;
        walk.constant("its sinks", self.sinks, self.heads(&cache))?;
        Ok(self.heads(&cache) * value_size)
    }

    fn check_latent(&self, graph: &Graph, tail: View) -> Verdict {
        let cache = graph.kv(self);
        let (heads, turned) = (self.heads(&cache), cache.head_size - cache.value_size);
        let rope = self.rope.filter(|rope| rope.pairs == Pairs::Adjacent && !rope.before_gains);
        let pairs = rope.map_or(0, |rope| graph.constants[rope.frequencies].len());
        equal("the number of columns that turn in adjacent pairs", 2 * pairs, turned)?;
        require!(
            tail.width.is_multiple_of(heads) && tail.width / heads >= turned,
            "{} columns do not end {heads} heads with {turned} each",
            tail.width
        );
        let leads = |CacheWrite { k, v, v_norm, .. }| {
            v_norm.is_none() && v == View { width: cache.value_size, ..k }
        };
        require!(self.write.is_none_or(leads), "its values are not its keys' leading columns");
        require!(self.q_norm.is_none(), "latent queries take no norm");
        Ok(())
    }
}

/// Where a node's keys and values are kept. Either way a [`Cache`] gives their shape and window.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged)]
pub enum Storage {
    Cached(CacheId),
    /// In scratch memory, until the node ends, as in an encoder. Each span is then a whole
    /// sequence, so no node of the graph has a cache.
    Uncached(Cache),
}

/// Which later positions a query sees. It sees the earlier ones that are in its window.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    /// None.
    Causal,
    /// Those of its span. A window reaches as far ahead as behind.
    BothWays,
    /// All of its span where [`Span::both_ways`](crate::Span) is set, as for an image; else none.
    BySpan,
    /// None. And its window does not slide: it starts at a multiple of its size.
    Chunked,
}

/// The step's own keys [K/V heads, head size] and values [K/V heads, value size]. Norms are by head.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct CacheWrite {
    pub k: View,
    pub v: View,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
}

/// Multiplies a query by `1 + beta * ln(1 + floor((position + lead) / period))`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct PositionScale {
    pub beta: f32,
    pub period: usize,
    #[serde(default)]
    pub lead: usize,
}

/// A bias on each score: `x · table[.., extent - 1 - distance] - baseline`, where the key is `distance`
/// positions before the query. From `extent` on, and for a later key, the product is left out.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Relative {
    /// [heads, rank].
    pub x: View,
    /// [rank, extent].
    pub table: ConstantId,
    /// One column a head. Against sinks of 0, it is a sink of the row's own.
    pub baseline: View,
}

impl Relative {
    pub fn rank(&self) -> usize {
        self.x.width / self.baseline.width
    }

    pub fn extent(&self, graph: &Graph) -> usize {
        graph.constants[self.table].len() / self.rank()
    }

    fn check(&self, walk: &Walk, heads: usize) -> Verdict {
        equal("its baseline's width", self.baseline.width, heads)?;
        require!(self.x.width.is_multiple_of(heads), "its bias is not for {heads} heads");
        let len = entry("constant", &walk.graph.constants, self.table)?.len();
        let whole = len > 0 && len.is_multiple_of(self.rank());
        require!(whole, "its table of distances does not have {} rows", self.rank());
        Ok(())
    }
}

/// Sparse attention. A query sees the `chosen` blocks of `size` positions, and the positions after
/// its last whole block. With no more whole blocks than `chosen` has columns, it sees all.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    /// As a [`Select`] gives them.
    pub chosen: View,
    pub size: usize,
}

impl Blocks {
    /// The most keys that a query sees.
    pub fn most_keys(&self) -> usize {
        (self.chosen.width + 1) * self.size - 1
    }
}
