//! The cache's memory on the device. It is allocated once, so captured graphs can name it.

use std::collections::BTreeMap;

use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{CACHED_ROWS, Error, Experts, Graph, Limits, Op, Result};

use crate::device::memory::{Memory, stride};
use crate::exec::resident::{NodeData, Resident};
use crate::exec::table::StepShape;
use crate::ops::cached_experts::{self, PAIR_WORDS, ROW_FLAGS};
use crate::ops::common::rows::NONE;
use crate::weights::courier::pieces;
use crate::weights::layout::TILE;
use crate::weights::offload::Placement;
use crate::weights::{Piece, Product};

/// Slots for the experts of all the layers that have the same shapes and formats. To the kernels it
/// is one layer, whose experts are the slots.
pub struct Pool {
    /// The gate and up, and the down.
    pub products: Vec<Product>,
    pub slots: usize,
    pub slot_bytes: usize,
}

pub struct Pools {
    pub pools: Vec<Pool>,
    /// For each node that the cache serves: its pool, and its first entry.
    pub layers: BTreeMap<usize, (usize, usize)>,
    /// See `ops::cached_experts` for all of these.
    pub table: Handle,
    pub routes: Handle,
    pub report: Handle,
    pub inputs: Handle,
    pub hidden: Handle,
    pub outputs: Handle,
    pub missed: Handle,
}

/// An experts node that a step takes through the cache.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub pools: &'a Pools,
    pub pool: &'a Pool,
    pub index: usize,
    pub op: &'a Experts,
    pub first_entry: usize,
}

impl<'a> Layer<'a> {
    /// Node `index`, if it is one in steps of this shape.
    pub fn cached(model: &'a Resident, shape: StepShape, index: usize) -> Option<Self> {
        let pools = model.expert_cache.as_ref()?;
        let (&(pool, first_entry), node) = (pools.layers.get(&index)?, &model.graph.nodes[index]);
        let count = shape.count(model.graph.values[node.out].rows);
        let (Op::Experts(op), 1..=CACHED_ROWS) = (&node.op, count) else { return None };
        Some(Self { pools, pool: &pools.pools[pool], index, op, first_entry })
    }

    /// The words of a row of the report.
    pub fn report_words(&self) -> usize {
        report_words(self.op)
    }
}

fn report_words(op: &Experts) -> usize {
    PAIR_WORDS * op.used + op.x.width.next_multiple_of(CHUNK)
}

/// The words of one expert's biases and factors.
pub fn bias_words(piece: &Piece) -> usize {
    piece.tiles * TILE * usize::from(piece.bias_at != 0) * (1 + usize::from(piece.scaled))
}

/// The pieces that hold a product's first expert.
fn leading(product: &Product) -> impl Iterator<Item = &Piece> {
    product.pieces.iter().filter(|piece| piece.first_expert == 0)
}

fn slot_bytes(node: &NodeData) -> usize {
    let pieces = node.products.iter().flat_map(|product| leading(product));
    pieces.map(|piece| piece.bytes + 4 * bias_words(piece)).sum()
}

/// What two layers must have in common to share a pool.
fn kind(node: &NodeData) -> impl PartialEq {
    let products =
        node.products.iter().flat_map(|it| it.pieces.iter().map(move |piece| (it, piece)));
    let own = products.zip(&node.streamed).filter(|((_, piece), _)| piece.first_expert == 0);
    let facts = own.map(|((product, piece), source)| {
        let sizes = [product.outputs, piece.tiles, piece.outputs, piece.column, bias_words(piece)];
        (product.interleaved, sizes, &source.form, &source.small[0])
    });
    facts.collect::<Vec<_>>()
}

impl Pool {
    fn new(like: &NodeData, slots: usize, memory: &Memory) -> Result<Self> {
        let (mut products, mut sources) = (vec![], like.streamed.iter());
        for product in &like.products {
            let mut pieces = vec![];
            let own = product.pieces.iter().zip(sources.by_ref());
            for (piece, source) in own.filter(|(piece, _)| piece.first_expert == 0) {
                let (table, biases) = (piece.layout.table_words(), bias_words(piece));
                let most = (memory.largest_buffer / 4 - table) / (piece.bytes / 4 + biases);
                let each = slots.div_ceil(slots.div_ceil(most));
                for first_expert in (0..slots).step_by(each) {
                    let experts = each.min(slots - first_expert);
                    let end = table + experts * piece.bytes / 4;
                    let handle =
                        memory.allocate(4 * (end + experts * biases), "the expert cache")?;
                    memory.write(&handle, 0, source.small[0].1.clone());
                    let bias_at = if biases > 0 { end } else { 0 };
                    pieces.push(Piece { handle, first_expert, experts, bias_at, ..piece.clone() });
                }
            }
            products.push(Product { pieces, ..**product });
        }
        Ok(Self { products, slots, slot_bytes: slot_bytes(like) })
    }
}

impl Pools {
    /// Shares out `bytes`, so that each pool holds the same part of its layers' experts.
    pub fn new(
        graph: &Graph,
        placements: &[Placement],
        nodes: &[NodeData],
        limits: &Limits,
        memory: &Memory,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let mut cacheable = graph.cacheable(|index| placements[index] != Placement::Device);
        if bytes == 0 || cacheable.is_empty() {
            return Ok(None);
        }
        let sizes =
            cacheable.iter().map(|&(index, op)| op.logits.width * slot_bytes(&nodes[index]));
        let (mut left, mut wanted) = (bytes, sizes.sum::<usize>());
        let (mut pools, mut layers, mut entries) = (vec![], BTreeMap::new(), 0);
        let (mut words, first) = ([0; 6], cacheable[0].0);
        while let Some(&(like, _)) = cacheable.first() {
            let alike = |it: &mut (usize, &Experts)| kind(&nodes[it.0]) == kind(&nodes[like]);
            let own: Vec<_> = cacheable.extract_if(.., alike).collect();
            let (like, experts) = (&nodes[like], own.iter().map(|it| it.1.logits.width).sum());
            let share = (left as u128 * experts as u128 / wanted as u128) as usize;
            let slots = share.max(1).min(left / slot_bytes(like)).min(experts);
            (left, wanted) = (left - slots * slot_bytes(like), wanted - experts * slot_bytes(like));
            if slots == 0 {
                continue;
            }
            for (index, op) in own {
                layers.insert(index, (pools.len(), entries));
                entries += op.logits.width;
                let [hidden, outputs] = [0, 1].map(|at| stride(like.products[at].outputs));
                let pair = [2, op.x.width.next_multiple_of(CHUNK), hidden, outputs];
                let row = pair.map(|words| op.used * words).into_iter();
                let row = row.chain([report_words(op), outputs]);
                words.iter_mut().zip(row).for_each(|(most, own)| *most = own.max(*most));
            }
            pools.push(Pool::new(like, slots, memory)?);
        }
        if pools.is_empty() {
            let one = slot_bytes(&nodes[first]);
            return Err(Error::Config(format!(
                "expert_cache leaves {bytes} bytes on this GPU, but one expert takes {one}: \
                 give it more, or 0"
            )));
        }
        let rows = limits.tokens.min(CACHED_ROWS);
        let zeros = |words: usize| memory.holding(vec![0; rows * words], "the expert cache's work");
        let [routes, inputs, hidden, outputs, report, missed] = words.map(zeros);
        let table = [vec![0; ROW_FLAGS], vec![NONE; entries]].concat();
        Ok(Some(Self {
            table: memory.holding(table, "the expert cache's table")?,
            routes: routes?,
            report: report?,
            inputs: inputs?,
            hidden: hidden?,
            outputs: outputs?,
            missed: missed?,
            pools,
            layers,
        }))
    }

    /// Queues the copy of a node's cached experts to their places among those that are streamed.
    pub fn copy_out(&self, model: &Resident, index: usize) {
        let Some(&(pool, first_entry)) = self.layers.get(&index) else { return };
        let products = model.nodes[index].products.iter().zip(&self.pools[pool].products);
        for (own, pooled) in products {
            for to in &own.pieces {
                for from in pooled.pieces.iter().filter(|from| from.column == to.column) {
                    cached_experts::copy_out(model, &self.table, first_entry, from, to);
                }
            }
        }
    }

    /// The node and the expert of an entry, with its pool.
    pub fn owner(&self, entry: usize) -> (usize, usize, usize) {
        let earlier = self.layers.iter().filter(|(_, layer)| layer.1 <= entry);
        let (&node, &(pool, first)) = earlier.max_by_key(|(_, it)| it.1).expect("0 is an entry");
        (node, entry - first, pool)
    }

    /// The experts of each layer and its pool, in the order of their entries.
    pub fn counts(&self, model: &Resident) -> Vec<(usize, usize)> {
        let mut layers: Vec<_> = self.layers.iter().collect();
        layers.sort_by_key(|(_, layer)| layer.1);
        let experts = |node| pieces(model, node).map(|it| it.0.first_expert + it.0.experts).max();
        layers.into_iter().map(|(&node, it)| (it.0, experts(node).unwrap_or(0))).collect()
    }
}
