//! The memory of a graph's values. Those that are never live together share a buffer.

use cuca_graph::{Graph, Limits, Result, Sharing, ValueId, View};

use crate::memory::{Buffer, Table};
use crate::simd::WIDEST;

pub struct Values {
    buffers: Vec<Buffer>,
    /// For each value, its buffer and the floats from one row to the next.
    places: Vec<(usize, usize)>,
}

impl Values {
    pub fn new(graph: &Graph, limits: &Limits) -> Result<Self> {
        let stride = |value: ValueId| graph.values[value].width.next_multiple_of(WIDEST);
        let Sharing { sizes, homes } = Sharing::of(graph, &graph.last_reads(), |value| {
            stride(value).saturating_mul(limits.rows(graph.values[value].rows))
        });
        let places = homes.iter().enumerate().map(|(value, &home)| (home, stride(value))).collect();
        let buffers = sizes.iter().map(|&size| Buffer::new(&[size], "activations"));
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
