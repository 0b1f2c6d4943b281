//! Small graphs with seeded contents.

use std::sync::Arc;

use cuca_graph::format::{Codes, Encoding, Float, Signs};
use cuca_graph::*;
use half::{bf16, f16};

pub struct Builder {
    pub graph: Graph,
    seed: u64,
}

impl Builder {
    pub fn new() -> Self {
        let graph = Graph {
            values: vec![],
            weights: vec![],
            constants: vec![],
            caches: vec![],
            recurrences: vec![],
            nodes: vec![],
            inputs: vec![],
            outputs: vec![],
        };
        Self { graph, seed: 0x9e37_79b9_7f4a_7c15 }
    }

    fn random(&mut self) -> u32 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 32) as u32
    }

    /// From -1 to 1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random() as i32 as f32 / i32::MAX as f32).collect()
    }

    pub fn constant(&mut self, values: Vec<f32>) -> ConstantId {
        self.graph.constants.push(values);
        self.graph.constants.len() - 1
    }

    pub fn random_constant(&mut self, count: usize) -> ConstantId {
        let values = self.floats(count);
        self.constant(values)
    }

    pub fn norm(&mut self, group: usize) -> Option<Norm> {
        Some(Norm { group, gain: Some(self.random_constant(group)), epsilon: 1e-5 })
    }

    fn codebook(&mut self, format: &Format) -> Arc<[i8]> {
        let Encoding::Quantized(parts) = &format.encoding else { return [].into() };
        let values = match parts.codes {
            Codes::Grid { signs: Signs::Nudge(_), .. } => [-1, 0, 1],
            _ => [8, 25, 43],
        };
        (0..format.codebook_len()).map(|_| values[self.random() as usize % 3]).collect()
    }

    /// Any bits, but for a largest weight of ordinary size.
    fn block(&mut self, format: &Format, codebook: &[i8]) -> Vec<u8> {
        let value = self.floats(1)[0] / 8.0;
        let mut weights = vec![0.0; format.block];
        match format.encoding {
            Encoding::Float(Float::F32) => value.to_le_bytes().into(),
            Encoding::Float(Float::F16) => f16::from_f32(value).to_le_bytes().into(),
            Encoding::Float(Float::Bf16) => bf16::from_f32(value).to_le_bytes().into(),
            _ => loop {
                let block: Vec<_> = (0..format.bytes).map(|_| self.random() as u8).collect();
                format.dequantize(&block, codebook, &mut weights);
                let small = weights.iter().all(|weight| weight.abs() < 1.0);
                if small && weights.iter().any(|weight| weight.abs() > 0.01) {
                    return block;
                }
            },
        }
    }

    /// Its blocks are drawn from 61, so that a large one is quick to make.
    pub fn weight(&mut self, format: &'static Format, rows: usize, cols: usize) -> WeightId {
        let codebook = self.codebook(format);
        let blocks: Vec<_> = (0..61).map(|_| self.block(format, &codebook)).collect();
        let mut bytes = Vec::with_capacity(rows * format.row_bytes(cols));
        for _ in 0..rows * cols / format.block {
            bytes.extend_from_slice(&blocks[self.random() as usize % 61]);
        }
        let range = 0..bytes.len();
        self.graph.weights.push(Weight {
            band: None,
            name: format.name.to_owned(),
            format,
            rows,
            cols,
            bytes: Bytes::new(Arc::new(bytes), range),
            selection: RowSelection { start: 0, run: rows, stride: rows },
            codebook,
            scales: Arc::default(),
            on_host: false,
        });
        self.graph.weights.len() - 1
    }

    fn value(&mut self, rows: Rows, width: usize) -> View {
        self.graph.values.push(Value { rows, width });
        self.graph.whole(self.graph.values.len() - 1)
    }

    pub fn input(&mut self, width: usize) -> View {
        let view = self.value(Rows::Tokens, width);
        self.graph.inputs.push(Port { name: format!("input {}", view.value), value: view.value });
        view
    }

    pub fn node(&mut self, op: Op, epilogue: Epilogue, width: usize) -> View {
        let mut node = Node { name: "node".to_owned(), op, epilogue, out: 0, summed: false };
        let rows = match (&node.op, node.reads().first()) {
            (Op::Pick { .. }, _) => Rows::Outputs,
            (_, Some(view)) => self.graph.values[view.value].rows,
            (_, None) => Rows::Tokens,
        };
        let view = self.value(rows, width);
        node.out = view.value;
        self.graph.nodes.push(node);
        view
    }

    /// The graph, whose one output is its last node's.
    pub fn finish(&self) -> Graph {
        let port = |node: &Node| Port { name: "last".to_owned(), value: node.out };
        let outputs = self.graph.nodes.last().map(port).into_iter().collect();
        Graph { outputs, ..self.graph.clone() }
    }
}

pub fn format(name: &str) -> &'static Format {
    Format::by_name(name).expect("a known format")
}

pub fn matmul(x: View, weights: &[WeightId]) -> Matmul {
    Matmul { x, norm: None, weights: weights.to_vec(), bias: None, gate: None }
}

/// With the step's own keys and values, and nothing else.
pub fn attention(cache: CacheId, [q, k, v]: [View; 3]) -> Attention {
    let write = Some(CacheWrite { k, v, k_norm: None, v_norm: None });
    let (q_norm, rope, position_scale, softcap, sinks) = (None, None, None, None, None);
    let (cache, mask) = (Storage::Cached(cache), Mask::Causal);
    Attention {
        q,
        q_tail: None,
        q_norm,
        cache,
        mask,
        write,
        rope,
        scale: 0.25,
        position_scale,
        softcap,
        sinks,
        relative: None,
        blocks: None,
    }
}
