//! All that a loaded graph keeps on the device.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use cubecl::server::Handle;
use cuca_graph::format::CHUNK;
use cuca_graph::{
    Cache, Epilogue, Graph, Limits, Node, Op, Result, Step, Storage, ValueId, View, WeightId,
};

use super::table::{self, StepShape};
use crate::cubecl_ext::receipts::Receipts;
use crate::cubecl_ext::waiting::block_on;
use crate::device::hardware::Hardware;
use crate::device::memory::{Memory, failed, part, stride, value_buffers};
use crate::ops::attention::packed_constants;
use crate::ops::journal::Recurrences;
use crate::ops::locate;
use crate::weights::expert_cache::Pools;
use crate::weights::offload::{Hosting, Placement, Stretch, stretches};
use crate::weights::streaming::{Staging, Streamed};
use crate::weights::{Product, Stack, Uploader};

/// Working memory that nodes use in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scratch {
    /// A product's input as halves, or an attention node's queries.
    Halves,
    Scales,
    /// The same, where an attention node writes them. Its scales are all 1.
    Handed,
    Ones,
    /// The same, where the product before writes them: see `matmul::nvidia::normed`.
    Rungs,
    Squares,
    /// A product's input, where it had to be copied to be aligned.
    Aligned,
    /// Gate and up side by side.
    Unjoined,
    /// For each pair of a token and an expert: the gate's output, and the expert's.
    Hidden,
    PairOutputs,
    /// For each count of experts, since the warm-up follows those that an earlier node left.
    Routes(usize),
    /// For each count of experts or heads and each size of tile, since a profile replays products alone.
    Order(usize, usize),
    Splits,
    /// For sparse attention: [rows, blocks].
    BlockScores,
    Draws,
    /// The peak and the mass of each run of logits.
    Runs,
    /// Logits after penalties, biases and masks.
    Adjusted,
    /// Which log-probabilities each row wants, and those.
    Wanted,
    Reported,
}

#[derive(Default)]
pub struct NodeData {
    pub products: Vec<Rc<Product>>,
    /// In the order of the operation's `Needs`.
    pub constants: Vec<Handle>,
    /// The pieces of its products, if it is a host node.
    pub streamed: Vec<Streamed>,
}

pub struct Resident {
    pub graph: Graph,
    pub limits: Limits,
    pub hardware: Hardware,
    pub memory: Memory,
    /// On a device that hides aborted work.
    pub receipts: Option<Receipts>,
    pub nodes: Vec<NodeData>,
    pub stretches: Vec<Stretch>,
    pub expert_cache: Option<Pools>,
    pub values: Vec<Handle>,
    /// Keys and values.
    pub caches: HashMap<Storage, [Handle; 2]>,
    pub recurrences: Recurrences,
    /// Whether the recurrent nodes have journals.
    pub defers: bool,
    pub table: Handle,
    /// The step's given embeddings, and the columns that each has here.
    pub given: (Handle, usize),
    /// Three parts, each with a word for an output row: the latest draws' tokens, those that are
    /// borrowed, and how far each output row has moved back.
    pub sampled: Handle,
    /// Stands in for an operand that a kernel does not touch.
    pub nothing: Handle,
    /// For each node that embeds from a table on the host: the table, and where its rows go.
    pub hosted: HashMap<usize, (WeightId, Handle)>,
    /// The operand of each value that is a plain pick and that only other nodes read.
    pub picks: HashMap<ValueId, View>,
    /// Each grows as the warm-up needs it to. A captured graph may hold an earlier, smaller buffer.
    pub scratch: RefCell<HashMap<Scratch, Handle>>,
}

fn stacks(graph: &Graph, node: &Node) -> Vec<Stack> {
    let needs = node.op.needs();
    let table = needs.table.filter(|&table| !graph.weights[table].on_host);
    let table = table.map(|table| Stack {
        sides: vec![(table, None)],
        gated: false,
        experts: 1,
        padding: 1,
    });
    let products = needs.products.into_iter().map(|matrices| {
        let sides = matrices.sides.iter().scan(0, |end, side| {
            let rows = if matrices.joined_biases { graph.weights[side.weight].rows } else { 0 };
            let start = std::mem::replace(end, *end + rows);
            Some((side.weight, side.bias.map(|bias| (bias, start))))
        });
        // The next product takes whole chunks.
        let padding = if matrices.inner { CHUNK } else { 1 };
        Stack { sides: sides.collect(), gated: matrices.gated, experts: matrices.experts, padding }
    });
    table.into_iter().chain(products).collect()
}

/// A node's small constants; an absent one is empty.
fn node_constants(graph: &Graph, node: &Node) -> Vec<Vec<f32>> {
    let ids = node.op.needs().constants.into_iter();
    let constants = ids.map(|id| id.map_or(vec![], |id| graph.constants[id].clone()));
    // Attention that stays on the host has no heads here: see `offload::own_state`.
    if let Op::Attention(op) = &node.op
        && graph.kv(op).heads > 0
    {
        return vec![packed_constants(graph, op, constants)];
    }
    let mut constants: Vec<_> = constants.collect();
    if let Op::Experts(_) = &node.op {
        // The selection bias joins the scales, as `Router` has them.
        let bias = constants.remove(2);
        constants[1].extend(bias);
    }
    constants
}

/// Puts every node's constants into one buffer, each aligned and padded with zeros.
fn upload_constants(graph: &Graph, memory: &Memory) -> Result<Vec<Vec<Handle>>> {
    let mut words = vec![];
    let mut place = |floats: Vec<f32>| {
        let start = words.len();
        words.extend(floats.iter().map(|float| float.to_bits()));
        words.resize((words.len() + 1).next_multiple_of(64), 0);
        start..words.len()
    };
    let places: Vec<Vec<_>> = graph
        .nodes
        .iter()
        .map(|node| node_constants(graph, node).into_iter().map(&mut place).collect())
        .collect();
    let all = memory.holding(words, "the norms' gains")?;
    let view = |range: std::ops::Range<usize>| part(&all, 4 * range.start, 4 * range.len());
    Ok(places.into_iter().map(|places| places.into_iter().map(view).collect()).collect())
}

fn stage_host_nodes(
    graph: &Graph,
    placements: &[Placement],
    uploader: &mut Uploader,
    nodes: &mut [NodeData],
) -> Result<()> {
    let hosted = (0..placements.len()).filter(|&index| placements[index] == Placement::Either);
    let mut hosted: Vec<_> =
        hosted.map(|index| (index, stacks(graph, &graph.nodes[index]))).collect();
    hosted.sort_by_key(|(_, stacks)| {
        let weights =
            stacks.iter().flat_map(|stack| &stack.sides).map(|side| &graph.weights[side.0]);
        Reverse(weights.map(|weight| weight.rows * weight.row_bytes()).sum::<usize>())
    });
    let mut staging = Staging::default();
    for (index, stacks) in hosted {
        staging.next_node();
        for stack in stacks {
            let (product, pieces) = uploader.streamed(&stack, &mut staging)?;
            nodes[index].products.push(Rc::new(product));
            nodes[index].streamed.extend(pieces);
        }
    }
    Ok(())
}

impl Resident {
    pub fn load(
        graph: Graph,
        Hosting { placements, expert_cache }: &Hosting,
        limits: Limits,
        hardware: Hardware,
        memory: Memory,
        upload: impl FnOnce(Uploader) -> Result<()>,
    ) -> Result<Self> {
        let cache = |(storage, (shape, pages)): (Storage, (Cache, usize))| {
            let allocate = |bytes: usize| memory.allocate(pages * bytes, "a layer's K/V cache");
            let [keys, values] = shape.page_bytes().map(allocate);
            let keys = keys?;
            let values = if shape.latent { keys.clone() } else { values? };
            Ok((storage, [keys, values]))
        };
        let caches = graph.stores(&limits).into_iter().map(cache).collect::<Result<_>>()?;
        let defers = placements.iter().all(|&placement| placement == Placement::Device);
        let recurrences = Recurrences::allocate(&graph, &limits, &memory, defers)?;
        let values = value_buffers(&graph, &limits, &memory)?;

        let (mut nodes, mut hosted) = (vec![], HashMap::new());
        let mut uploader = Uploader::new(&graph, &memory);
        for (index, (node, constants)) in
            graph.nodes.iter().zip(upload_constants(&graph, &memory)?).enumerate()
        {
            let own =
                stacks(&graph, node).into_iter().filter(|_| placements[index] == Placement::Device);
            let products = own.map(|stack| uploader.product(stack)).collect::<Result<_>>()?;
            nodes.push(NodeData { products, constants, streamed: vec![] });
            let needs = node.op.needs();
            let in_file = needs.table.filter(|&table| graph.weights[table].on_host);
            if let Some(table) = in_file.or(needs.hashed) {
                let bytes = 4 * limits.tokens * graph.values[node.out].width;
                hosted.insert(index, (table, memory.allocate(bytes, "a step's embeddings")?));
            }
        }
        stage_host_nodes(&graph, placements, &mut uploader, &mut nodes)?;
        upload(uploader)?;
        let picks = graph.nodes.iter().filter_map(|node| {
            let Op::Pick { x } = node.op else { return None };
            let inner = graph.outputs.iter().all(|port| port.value != node.out);
            (inner && node.epilogue == Epilogue::default()).then_some((node.out, x))
        });
        let width = graph.given_width();
        Ok(Self {
            table: memory.allocate(4 * table::most_words(&graph, &limits), "the page tables")?,
            given: (memory.allocate(4 * limits.tokens * width, "given embeddings")?, width),
            sampled: memory.holding(vec![0; 3 * limits.output_rows], "the sampled tokens")?,
            nothing: memory.holding(vec![0; 64], "a placeholder")?,
            receipts: hardware.hides_aborts.then(|| Receipts::new(&memory)).transpose()?,
            picks: picks.collect(),
            scratch: RefCell::default(),
            expert_cache: Pools::new(&graph, placements, &nodes, &limits, &memory, *expert_cache)?,
            stretches: stretches(&graph, placements),
            graph,
            limits,
            hardware,
            memory,
            nodes,
            values,
            caches,
            recurrences,
            defers,
            hosted,
        })
    }

    /// Queues the write of the columns that nodes read of a step's given embeddings.
    pub fn write_given(&self, Step { embeddings, .. }: &Step) {
        let (handle, width) = &self.given;
        let rows =
            (0..embeddings.rows() as u32).filter_map(|row| embeddings.row(row).get(..*width));
        let rows: Vec<&[u32]> = rows.map(bytemuck::cast_slice).collect();
        self.memory.write(handle, 0, rows.concat());
    }

    /// Queues the write of a value's rows.
    pub fn write_value(&self, value: ValueId, rows: &[f32]) {
        let width = self.graph.values[value].width;
        let mut words = Vec::with_capacity(rows.len() / width * stride(width));
        for row in rows.chunks_exact(width) {
            words.extend_from_slice(bytemuck::cast_slice(row));
            words.resize(words.len().next_multiple_of(stride(width)), 0);
        }
        self.memory.write(&self.values[value], 0, words);
    }

    /// Waits for the rows of some values. `shapes` are the step's own, and the one that it ran as.
    pub fn read_values(
        &self,
        values: &[ValueId],
        (own, ran): (StepShape, StepShape),
    ) -> Result<Vec<Vec<f32>>> {
        let place = |&value: &ValueId| {
            (own.count(self.graph.values[value].rows), locate(self, &ran, self.graph.whole(value)))
        };
        let places: Vec<_> = values.iter().map(place).collect();
        let filled = places.iter().filter(|(rows, _)| *rows > 0);
        let handles: Vec<_> =
            filled.map(|(rows, at)| part(&at.handle, 0, 4 * rows * at.stride)).collect();
        let all = if handles.is_empty() {
            vec![]
        } else {
            block_on(self.memory.client.read_async(handles)).map_err(failed)?
        };
        let mut all = all.iter();
        let unpadded = places.iter().map(|(rows, at)| {
            let mut floats = Vec::with_capacity(rows * at.width);
            for bytes in all.by_ref().take(usize::from(*rows > 0)) {
                for row in bytemuck::cast_slice::<u8, f32>(bytes).chunks_exact(at.stride) {
                    floats.extend_from_slice(&row[at.start..][..at.width]);
                }
            }
            floats
        });
        Ok(unpadded.collect())
    }

    /// The nodes of the stretches whose placement is `wanted`.
    pub fn placed(&self, wanted: impl Fn(Placement) -> bool) -> Vec<usize> {
        self.stretches
            .iter()
            .filter(|it| wanted(it.placement))
            .flat_map(|it| it.nodes.clone())
            .collect()
    }

    pub fn scratch(&self, kind: Scratch, bytes: usize) -> Result<Handle> {
        let mut scratch = self.scratch.borrow_mut();
        if scratch.get(&kind).is_none_or(|handle| (handle.size_in_used() as usize) < bytes) {
            let handle = self.memory.allocate(bytes, "a step's working memory")?;
            let fill = |word: u32| {
                self.memory.write(&handle, 0, vec![word; handle.size_in_used() as usize / 4])
            };
            match kind {
                // These hold indexes, which the warm-up follows without having written them all.
                Scratch::Routes(_) | Scratch::Order(..) => fill(0),
                Scratch::Ones => fill(1f32.to_bits()),
                _ => {}
            }
            scratch.insert(kind, handle);
        }
        Ok(scratch[&kind].clone())
    }
}
