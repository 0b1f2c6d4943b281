//! `kernels="burn"`: every operation in burn's stock tensor operations, eager and in f32.
//!
//! It shares nothing with the tuned kernels, so it is both the way out where one of those
//! misbehaves and a second opinion. A value is a tensor [1, rows, width].

mod attention;
mod dense;
mod formats;
mod formula;
mod pages;
mod recurrent;
mod tensor;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use burn_backend::DType;
use burn_backend::tensor::IndexingUpdateOp::{Add, Assign};
use cubecl::Device;
use cuca_graph::{
    Backend, Draw, Error, Graph, Limits, Member, Monitor, Node, Op, PAGE, Pool, Result, Sampled,
    Stage, Step, Storage, Token, View, WeightId,
};

use crate::cubecl_ext::waiting::block_on;
use formats::Reader;
use pages::Pages;
use tensor::{Tensor, failure};
use weights::Matrix;

/// Floats in an unpacked slice of a weight, and in the scores of a block of queries.
const SLICE: usize = 8 << 20;

pub struct Reference {
    graph: Rc<Graph>,
    device: Device,
    /// All but embedding tables, whose rows the host gathers.
    weights: HashMap<WeightId, Matrix>,
    /// [1, 1, length] each.
    constants: Vec<Tensor>,
    /// Keys, then values unless the cache is latent.
    caches: HashMap<Storage, Vec<Pages>>,
    recurrences: Vec<Store>,
    /// `None` where a value is not live, or has no rows in this step.
    values: Vec<Option<Tensor>>,
    last_reads: Vec<usize>,
    sampled: Vec<Sampled>,
    /// In a split by row, whose sums go through the host.
    member: Option<Member>,
}

/// Rows [1, count, width] that outlast a step. The tensor is absent only during a write.
struct Store(Option<Tensor>);

impl Store {
    fn new(device: &Device, dtype: DType, count: usize, width: usize) -> Result<Self> {
        let empty = |()| Tensor::empty(device, dtype, [1, count, width]);
        let tensor = device.client().memory_persistent_allocation((), empty);
        tensor.check()?;
        Ok(Self(Some(tensor)))
    }

    fn get(&self, indices: &Tensor) -> Tensor {
        self.0.as_ref().expect("an earlier write of this state failed").select(1, indices)
    }

    fn set(&mut self, indices: &Tensor, rows: &Tensor) {
        self.0 = self.0.take().map(|tensor| tensor.put(indices, rows, Assign));
    }
}

/// `range` in runs of at most `most`.
fn runs(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}

fn lacking() -> Error {
    let what = "sparse attention and attention with a bias by distance";
    Error::Config(format!("kernels=\"burn\" lacks {what}: use kernels=\"tuned\", or the CPU"))
}

impl Reference {
    pub fn new(device: &Device, graph: Graph, limits: Limits, monitor: Monitor) -> Result<Self> {
        let has_extras = |op: &Op| matches!(op, Op::Attention(op) if op.extras().count() > 0);
        if graph.nodes.iter().any(|node| has_extras(&node.op)) {
            return Err(lacking());
        }
        let caches = graph.stores(&limits).into_iter().map(|(storage, (shape, pages))| {
            let store = |size| Pages::new(device, &shape, size, pages * PAGE);
            let sizes =
                [shape.head_size].into_iter().chain((!shape.latent).then_some(shape.value_size));
            Ok((storage, sizes.map(store).collect::<Result<_>>()?))
        });
        let slots = |&floats: &usize| Store::new(device, DType::F32, limits.slots, floats);
        let constant = |all: &Vec<f32>| Tensor::floats(device, [1, 1, all.len()], all.clone());
        Ok(Self {
            caches: caches.collect::<Result<_>>()?,
            recurrences: graph.recurrences.iter().map(slots).collect::<Result<_>>()?,
            constants: graph.constants.iter().map(constant).collect(),
            weights: upload(device, &graph, monitor)?,
            values: vec![None; graph.values.len()],
            last_reads: graph.last_reads(),
            sampled: Vec::new(),
            member: None,
            device: device.clone(),
            graph: Rc::new(graph),
        })
    }

    fn operand(&self, view: View) -> Tensor {
        let value = self.values[view.value].as_ref().expect("a value is written before it is read");
        value.slice(2, view.start..view.start + view.width)
    }

    fn run(&mut self, node: &Node, step: &Step) -> Result<Tensor> {
        let y = match &node.op {
            Op::Embed { table } => self.embed(*table, &self.ids(step), step),
            Op::Ngrams(op) => self.embed(op.table, &op.rows(step, &self.ids(step)), step),
            Op::Formula(op) => self.formula(op, step, self.graph.values[node.out].rows)?,
            Op::Select(_) => return Err(lacking()),
            Op::Given { x, start, added } => self.given(*x, *start, *added, step),
            Op::Map { x } => self.operand(*x),
            Op::Pick { x } => {
                self.operand(*x).select(1, &Tensor::indices(&self.device, step.output_rows()))
            }
            Op::Lookup { table, width, axis } => {
                let (table, width) = (&self.constants[*table], *width);
                let rows = table.len() / width;
                let places = step.places(cuca_graph::Rows::Tokens);
                let places =
                    places.map(|(span, at)| (rows - 1).min(span.rotary_at(at)[*axis] as usize));
                table.reshape([1, rows, width]).select(1, &Tensor::indices(&self.device, places))
            }
            Op::Pool { x, mean } => {
                let (x, sources) = (self.operand(*x), step.pooled_rows(*mean));
                let means = sources.iter().map(|rows| {
                    let sums = x.slice(1, rows.clone()).swap(1, 2).sum();
                    sums.swap(1, 2) * (1.0 / rows.len() as f32)
                });
                Tensor::join(1, sources.len(), means)
            }
            Op::Merge { x, rows, mean } => {
                let sources = Tensor::indices(&self.device, step.merged_rows(*rows));
                let (taken, count) = (self.operand(*x).select(1, &sources), sources.len() / rows);
                if *mean {
                    let sums = taken.reshape([count, *rows, x.width]).swap(1, 2).sum();
                    sums.reshape([1, count, x.width]) * (1.0 / *rows as f32)
                } else {
                    taken.reshape([1, count, rows * x.width])
                }
            }
            Op::Gather { x, columns } => {
                let columns = self.graph.constants[*columns].iter().map(|&at| at as usize);
                self.operand(*x).select(2, &Tensor::indices(&self.device, columns))
            }
            Op::Norm { x, norm } => self.norm(self.operand(*x), Some(*norm)),
            Op::LayerNorm { x, norm, bias } => {
                let x = self.operand(*x);
                let groups = x.reshape([1, x.len() / norm.group, norm.group]);
                let centred = |rows: Tensor| {
                    let mean = rows.sum() * (1.0 / norm.group as f32);
                    rows - &mean
                };
                // The second pass takes off what rounding left of a large mean.
                let y = self.norm(centred(centred(groups)), Some(*norm));
                bias.iter().fold(y, |y, &bias| y + &self.constants[bias]).reshape(x.shape())
            }
            Op::Matmul(op) => self.matmul(op),
            Op::HeadMatmul(op) => self.head_matmul(op),
            Op::Attention(op) => self.attention(op, step, self.graph.values[node.out].rows),
            Op::Route(op) => self.route(op)?,
            Op::Experts(op) => self.experts(op)?,
            Op::Conv { x, kernel, taps, state, bias } => {
                let y = self.conv(*x, *kernel, *taps, *state, step);
                bias.iter().fold(y, |y, &bias| y + &self.constants[bias])
            }
            Op::Delta(op) => self.delta(op, step),
            Op::Scan(op) => self.scan(op, step),
        };
        Ok(self.epilogue(y, &node.epilogue))
    }

    fn ids(&self, step: &Step) -> Vec<u32> {
        let id = |token: &Token| match *token {
            Token::Id(id) => id,
            Token::Given(_) => 0,
            // A failed draw ends its sequence, so any token can stand in for it.
            Token::Sampled(draw) => self.sampled[draw as usize].token.unwrap_or(0),
        };
        step.tokens.iter().map(id).collect()
    }

    /// These rows of a table, of which each token has as many.
    fn embed(&self, table: WeightId, ids: &[u32], step: &Step) -> Tensor {
        let (table, count) = (&self.graph.weights[table], step.tokens.len());
        let mut rows = vec![0.0; ids.len() * table.cols];
        for (&id, row) in ids.iter().zip(rows.chunks_exact_mut(table.cols)) {
            table.dequantize_row(id as usize, row);
        }
        Tensor::floats(&self.device, [1, count, rows.len() / count], rows)
    }

    fn given(&self, x: View, start: usize, added: bool, step: &Step) -> Tensor {
        let given = step.tokens.iter().enumerate().filter_map(|(row, token)| {
            let Token::Given(number) = *token else { return None };
            Some((row, &step.embeddings.row(number)[start..][..x.width]))
        });
        let (rows, embeddings): (Vec<_>, Vec<_>) = given.unzip();
        if rows.is_empty() {
            return self.operand(x);
        }
        let embeddings =
            Tensor::floats(&self.device, [1, rows.len(), x.width], embeddings.concat());
        let rows = Tensor::indices(&self.device, rows);
        self.operand(x).put(&rows, &embeddings, if added { Add } else { Assign })
    }
}

fn upload(device: &Device, graph: &Graph, monitor: Monitor) -> Result<HashMap<WeightId, Matrix>> {
    // Each weight that is multiplied by, and the number of experts in it.
    let mut experts = std::collections::BTreeMap::new();
    for matrices in graph.nodes.iter().flat_map(|node| node.op.needs().products) {
        for side in &matrices.sides {
            let count = experts.entry(side.weight).or_insert(1);
            *count = matrices.experts.max(*count);
        }
    }
    let bytes = |id: WeightId, rows: usize| (rows * graph.weights[id].row_bytes()) as u64;
    let total = experts.keys().map(|&id| bytes(id, graph.weights[id].rows)).sum();
    let (mut readers, mut done) = (HashMap::new(), 0);
    let matrices = experts.into_iter().map(|(id, count)| {
        let weight = &graph.weights[id];
        let reader =
            readers.entry(weight.format).or_insert_with(|| Rc::new(Reader::new(device, weight)));
        let matrix = Matrix::upload(device, weight, weight.rows / count, reader.clone(), |rows| {
            done += bytes(id, rows);
            monitor(Stage::Upload, done, total)
        });
        Ok((id, matrix?))
    });
    matrices.collect()
}

impl Backend for Reference {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        let graph = self.graph.clone();
        self.values.fill(None);
        let step = &mut step.clone();
        if graph.whole_sequences() {
            step.use_scratch_pages();
        }
        for (port, rows) in graph.inputs.iter().zip(inputs).filter(|(_, rows)| !rows.is_empty()) {
            let id = port.value;
            let shape = [1, step.count(graph.values[id].rows), graph.values[id].width];
            self.values[id] = Some(Tensor::floats(&self.device, shape, rows.iter().copied()));
        }
        for (index, node) in graph.nodes.iter().enumerate() {
            if step.count(graph.values[node.out].rows) > 0 {
                let mut y = self.run(node, step)?;
                if let Some(member) = self.member.as_ref().filter(|_| node.summed) {
                    y = Tensor::floats(&self.device, y.shape(), member.sum(y.to_vec()?)?);
                }
                self.values[node.out] = Some(y);
            }
            for view in node.reads().iter().filter(|view| self.last_reads[view.value] == index) {
                self.values[view.value] = None;
            }
        }
        Ok(())
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.values[self.graph.outputs[output].value]
            .as_ref()
            .map_or(Ok(Vec::new()), Tensor::to_vec)
    }

    fn wait(&mut self) -> Result<()> {
        block_on(self.device.client().sync()).map_err(failure)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        let logits = self.read(0)?;
        let rows = logits.chunks_exact(self.graph.values[self.graph.outputs[0].value].width);
        self.sampled = draws.iter().zip(rows).map(|(draw, row)| draw.run(row)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(self.sampled.clone())
    }

    fn join(&mut self, member: Member) -> Result<()> {
        self.member = Some(member);
        Ok(())
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let [from, to] = [from, to].map(|page| {
            Tensor::indices(&self.device, page as usize * PAGE..(page as usize + 1) * PAGE)
        });
        let cached = self.caches.iter_mut().filter(|(storage, _)| match **storage {
            Storage::Cached(id) => self.graph.caches[id].pool() == pool,
            Storage::Uncached(_) => false,
        });
        cached.flat_map(|(_, stores)| stores).for_each(|store| store.copy(&from, &to));
        Ok(())
    }
}
