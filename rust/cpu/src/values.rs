//! The memory of a graph's values. Those that are never live together share a buffer.

use cuca_graph::{Graph, Limits, Result, Rows, ValueId, View};

use crate::memory::{Buffer, Table};
use crate::simd::WIDEST;

pub struct Values {
    buffers: Vec<Buffer>,
    /// For each value, its buffer and the floats from one row to the next.
    places: Vec<(usize, usize)>,
}

impl Values {
    pub fn new(graph: &Graph, limits: &Limits) -> Result<Self> {
        let last_reads = graph.last_reads();
        let mut places = vec![(0, 0); graph.values.len()];
        // For each buffer, its size and the last node that reads what it holds.
        let mut plan: Vec<(usize, usize)> = vec![];
        let inputs = graph.inputs.iter().map(|&value| (0, value));
        for (node, value) in inputs.chain(graph.nodes.iter().map(|node| node.out).enumerate()) {
            let stride = graph.values[value].width.next_multiple_of(WIDEST);
            let size = stride.saturating_mul(match graph.values[value].rows {
                Rows::Tokens => limits.tokens,
                Rows::Picked => limits.picked,
            });
            let free = (0..plan.len()).filter(|&buffer| plan[buffer].1 < node);
            let buffer =
                free.min_by_key(|&buffer| plan[buffer].0.abs_diff(size)).unwrap_or(plan.len());
            plan.resize(plan.len().max(buffer + 1), (0, 0));
            plan[buffer] = (plan[buffer].0.max(size), last_reads[value]);
            places[value] = (buffer, stride);
        }
        let buffers = plan.iter().map(|&(size, _)| Buffer::new(&[size], "activations"));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, places })
    }

    pub fn table(&self, view: View) -> Table<'_> {
        let (buffer, stride) = self.places[view.value];
        Table { data: &self.buffers[buffer][view.start..], stride, width: view.width }
    }

    /// Takes out a value's buffer, with its stride, so that it can be written while others are read.
    pub fn take(&mut self, value: ValueId) -> (Buffer, usize) {
        let (buffer, stride) = self.places[value];
        (std::mem::take(&mut self.buffers[buffer]), stride)
    }

    pub fn put_back(&mut self, value: ValueId, buffer: Buffer) {
        self.buffers[self.places[value].0] = buffer;
    }
}
