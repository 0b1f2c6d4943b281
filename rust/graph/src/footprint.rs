//! The bytes that a graph takes on a device. Only shapes are read, so a file's header is enough.
//!
//! Sums are `u128`, since a plan must also say how far an absurd request is from fitting.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use crate::{
    CACHED_ROWS, Cache, Change, Graph, Limits, Needs, Rows, Select, Sharing, State, WeightId,
};

/// The most of a streamed node's weights that are in flight as the file has them.
const TRANSFER: u128 = 32 << 20;
/// The most that a GPU pins of the host's memory, to copy such weights in the background.
pub const PINNED_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sizes {
    /// With the constants, but without [`Footprint::tables`].
    pub weights: u128,
    /// Caches and recurrent slots.
    pub state: u128,
    /// A step's values and working memory.
    pub scratch: u128,
}

/// What some of a graph's nodes keep.
#[derive(Default)]
struct Held {
    multiplied: BTreeSet<WeightId>,
    constants: BTreeSet<usize>,
    states: BTreeSet<State>,
}

pub struct Footprint {
    graph: Graph,
    needs: Vec<Needs>,
    own: Held,
    hosted: Option<Held>,
    /// The largest hosted node's weights, which need room on the device on their way through.
    largest: u128,
    /// What a row of a step needs of the working memory of a cache of experts.
    cached_row: u128,
    /// The bytes of the hosted experts that such a cache can hold.
    pub cacheable: u128,
    /// The bytes of the weights that are only looked up in, and so may stay in the file.
    pub tables: BTreeMap<WeightId, u128>,
}

fn product(factors: &[usize]) -> u128 {
    factors.iter().map(|&factor| factor as u128).product()
}

fn weight_bytes(graph: &Graph, weight: WeightId) -> u128 {
    let weight = &graph.weights[weight];
    // A GPU keeps a scaled row's factor beside its bias.
    let row = weight.format.repacked_row_bytes(weight.cols) + 8 * usize::from(weight.is_scaled());
    product(&[weight.rows, row])
}

fn kv_bytes(cache: &Cache, pages: usize) -> u128 {
    cache.page_bytes().iter().map(|&bytes| product(&[bytes, pages])).sum()
}

impl Held {
    fn of<'a>(nodes: impl IntoIterator<Item = &'a Needs>) -> Self {
        let mut held = Self::default();
        for needs in nodes {
            for side in needs.products.iter().flat_map(|matrices| &matrices.sides) {
                held.multiplied.insert(side.weight);
                held.constants.extend(side.bias);
            }
            held.constants.extend(needs.constants.iter().flatten());
            held.states.extend(needs.state);
        }
        held
    }

    fn matrices(&self, graph: &Graph) -> u128 {
        self.multiplied.iter().map(|&weight| weight_bytes(graph, weight)).sum()
    }

    fn constants(&self, graph: &Graph) -> u128 {
        self.constants.iter().map(|&id| 4 * graph.constants[id].len() as u128).sum()
    }

    fn sizes(&self, graph: &Graph, limits: &Limits, scratch: u128) -> Sizes {
        let state = self.states.iter().map(|&state| match state {
            State::Cache(id) => {
                kv_bytes(&graph.caches[id], limits.pages_in(graph.caches[id].pool()))
            }
            State::Recurrence(id) => product(&[4, graph.recurrences[id], limits.slots]),
        });
        Sizes { weights: self.matrices(graph) + self.constants(graph), state: state.sum(), scratch }
    }
}

impl Footprint {
    /// `graph` has passed [`Graph::check_shapes`]. A GPU leaves its `host_nodes` to the CPU.
    pub fn of(graph: Graph, host_nodes: &BTreeSet<usize>) -> Self {
        let needs: Vec<_> = graph.nodes.iter().map(|node| node.op.needs()).collect();
        let side = |hosted: bool| {
            let nodes = needs.iter().enumerate();
            nodes.filter(move |node| host_nodes.contains(&node.0) == hosted).map(|node| node.1)
        };
        let (mut own, hosted) = (Held::of(side(false)), Held::of(side(true)));
        own.constants.extend(&hosted.constants);
        let largest = side(true).map(|node| Held::of([node]).matrices(&graph)).max();
        let tables = side(false).filter_map(|node| node.table);
        let tables = tables.filter(|table| !own.multiplied.contains(table));
        let cacheable = graph.cacheable(|index| host_nodes.contains(&index));
        let cached_rows = cacheable.iter().map(|(_, op)| {
            let down = &graph.weights[op.down.weight];
            product(&[4, op.used + 1, op.x.width + down.cols + down.rows / op.logits.width])
        });
        Self {
            cached_row: cached_rows.max().unwrap_or(0),
            cacheable: Held::of(cacheable.iter().map(|node| &needs[node.0])).matrices(&graph),
            tables: tables.map(|table| (table, weight_bytes(&graph, table))).collect(),
            largest: largest.unwrap_or(0),
            hosted: largest.and(Some(hosted)),
            own,
            needs,
            graph,
        }
    }

    /// On the graph's own device, and on the host for the nodes that are left to it.
    pub fn sizes(&self, limits: &Limits) -> [Sizes; 2] {
        let (graph, scratch) = (&self.graph, self.scratch(limits));
        let hosted = self.hosted.as_ref().map(|held| held.sizes(graph, limits, scratch));
        let cached = self.cached_row * limits.tokens.min(CACHED_ROWS) as u128;
        let staging = self.largest + self.largest.min(TRANSFER) + cached;
        // Where the host has a part in each step, no span is deferred.
        let changes = graph.nodes.iter().filter_map(|node| Change::of(&node.op));
        let rows = if hosted.is_some() { 0 } else { limits.deferred_rows() };
        let journals: u128 = changes.map(|(_, it)| product(&[4, rows, it.floats()])).sum();
        [self.own.sizes(graph, limits, scratch + staging + journals), hosted.unwrap_or_default()]
    }

    /// The further scratch of a GPU that copies from pinned memory: its own, and the host's.
    pub fn pinned(&self) -> (u128, u128) {
        let ring = self.largest.min(PINNED_BYTES as u128);
        (ring.saturating_sub(TRANSFER), ring)
    }

    /// The most that a page adds to one buffer: keys and values each have their own.
    pub fn largest_page(&self) -> usize {
        self.graph.caches.iter().flat_map(Cache::page_bytes).max().unwrap_or(0)
    }

    fn scratch(&self, limits: &Limits) -> u128 {
        let graph = &self.graph;
        let values = Sharing::on_gpu(graph, limits).sizes.into_iter().map(|bytes| bytes as u128);
        // Each kind of working memory is one buffer, as large as any node needs it.
        let (mut working, mut scores, mut hashed) = ([0; 4], 0, 0);
        for (node, needs) in graph.nodes.iter().zip(&self.needs) {
            let out = graph.values[node.out];
            let (copies, inner) = match needs.scratch.expanded {
                Some((copies, weight)) => (copies, [graph.weights[weight].cols, out.width]),
                None => (1, [0, 0]),
            };
            let rows = |bytes: usize| product(&[limits.rows(out.rows), copies, bytes]);
            let own = [
                rows(2 * needs.scratch.halves.max(inner[0])),
                rows(4 * inner[0]),
                rows(4 * inner[1]),
                rows(4 * needs.given),
            ];
            working = std::array::from_fn(|kind| own[kind].max(working[kind]));
            if let Some(block) = needs.scored_block {
                scores = Select::room(limits.tokens, limits.context / block).max(scores);
            }
            hashed += needs.hashed.map_or(0, |_| rows(4 * out.width));
        }
        // The host may look up a table's rows, and send those.
        let gathered = self
            .tables
            .keys()
            .map(|&table| product(&[4, limits.rows(Rows::Tokens), graph.weights[table].cols]));
        let shapes: HashSet<_> = self.needs.iter().filter_map(|needs| needs.scratch.kv).collect();
        let pages = shapes.iter().map(|shape| kv_bytes(shape, limits.scratch_pages()));
        values
            .chain(working)
            .chain([product(&[4, scores]), hashed])
            .chain(gathered)
            .chain(pages)
            .sum()
    }
}
