//! Device memory: checked allocation, transfers, and the buffers that a graph's values share.

use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::{Handle, ServerError};
use cuca_graph::{Error, Graph, Limits, Result, Sharing};

pub fn failed(error: impl std::fmt::Display) -> Error {
    let text = error.to_string();
    Error::Device(format!("the GPU failed: {}", &text[..text.floor_char_boundary(2000)]))
}

/// For work that may compile kernels: one that the driver refuses leaves the device usable.
pub fn refused_or_failed(error: ServerError) -> Error {
    match (error.is_refusal(), failed(error)) {
        (true, Error::Device(cause)) => Error::Kernel(cause),
        (_, error) => error,
    }
}

#[derive(Clone)]
pub struct Memory {
    pub client: Client,
    pub largest_buffer: usize,
}

impl Memory {
    /// A buffer of its own, with unknown contents, that goes back to the driver when dropped.
    pub fn allocate(&self, bytes: usize, what: &str) -> Result<Handle> {
        if bytes > self.largest_buffer {
            return Err(Error::Device(format!(
                "{what} would take {bytes} bytes in one buffer, but this device allows {}: \
                 lower context_length, kv_tokens or batch_tokens",
                self.largest_buffer
            )));
        }
        let size = bytes.max(1).next_multiple_of(256);
        let handle = self.client.memory_dedicated_allocation(size, |size| self.client.empty(size));
        self.client.check([&handle]).map_err(|error| Error::OutOfMemory {
            message: format!(
                "the GPU has no room for the {bytes} bytes of {what} ({})",
                failed(error)
            ),
            needed: bytes as u64,
            available: None,
        })?;
        Ok(handle)
    }

    /// Queues a write at the buffer's word `at`.
    pub fn write(&self, handle: &Handle, at: usize, words: Vec<u32>) {
        if !words.is_empty() {
            self.client.write(&part(handle, 4 * at, 4 * words.len()), Bytes::from_elems(words));
        }
    }

    pub fn holding(&self, words: Vec<u32>, what: &str) -> Result<Handle> {
        let handle = self.allocate(4 * words.len(), what)?;
        self.write(&handle, 0, words);
        Ok(handle)
    }
}

/// `bytes` bytes of a buffer, from `start` on.
pub fn part(handle: &Handle, start: usize, bytes: usize) -> Handle {
    let after = handle.size_in_used() - (start + bytes) as u64;
    handle.clone().offset_start(start as u64).offset_end(after)
}

/// Floats from one row of a value to the next.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(4)
}

/// A buffer for each value. Values whose lives do not overlap share one, but for those that the
/// host writes or reads.
pub fn value_buffers(graph: &Graph, limits: &Limits, memory: &Memory) -> Result<Vec<Handle>> {
    let Sharing { sizes, homes } = Sharing::on_gpu(graph, limits);
    let handles = sizes.iter().map(|&bytes| memory.allocate(bytes, "a step's activations"));
    let handles = handles.collect::<Result<Vec<_>>>()?;
    Ok(homes.into_iter().map(|home| handles[home].clone()).collect())
}
