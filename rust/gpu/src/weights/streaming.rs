//! Sends a host node's weights through the GPU: as the file has them, to be re-laid on the device.

use std::mem::MaybeUninit;
use std::ops::Range;

use cubecl::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use cubecl::server::Handle;
use cuca_graph::{Graph, Result, Weight};

use super::Pending;
use super::layout::{Layout, TILE};
use super::repack::Repack;
use super::repack_kernel::{CHUNKS, RawLaunch, repack};
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{Memory, failed, part};
use crate::exec::resident::{Resident, Scratch};
use crate::ops::common::rows::NONE;
use crate::ops::{buffer, grid, units};

/// Words of tiles in one transfer, and transfers between two waits; they bound the host's staging.
const TRANSFER_WORDS: usize = 4 << 20;
const TRANSFERS_IN_FLIGHT: usize = 8;
/// The most cubes along a grid's second axis.
const TRANSFER_TILES: usize = 65_535;
/// One thread cannot copy as fast as the bus takes it.
const COPY_BYTES: usize = 2 << 20;
/// The smallest page of any host, and the threads that take page faults side by side.
const PAGE_BYTES: usize = 4 << 10;
const PAGING_THREADS: usize = 8;

/// The device buffers that streamed nodes' weights take turns in.
#[derive(Default)]
pub struct Staging {
    /// Each with the bytes that the present node has taken.
    buffers: Vec<(Handle, usize)>,
}

impl Staging {
    /// The largest node should come first, so that the others fit in its buffers.
    pub fn next_node(&mut self) {
        self.buffers.iter_mut().for_each(|(_, taken)| *taken = 0);
    }

    pub fn take(&mut self, memory: &Memory, bytes: usize) -> Result<Handle> {
        let bytes = bytes.next_multiple_of(256);
        let fits =
            |(handle, taken): &(Handle, usize)| taken + bytes <= handle.size_in_used() as usize;
        let index = self.buffers.iter().position(fits).unwrap_or(self.buffers.len());
        if index == self.buffers.len() {
            self.buffers.push((memory.allocate(bytes, "the weights that are streamed")?, 0));
        }
        let (handle, taken) = &mut self.buffers[index];
        *taken += bytes;
        Ok(part(handle, *taken - bytes, bytes))
    }
}

/// A range of a tensor, which CubeCL copies straight from the file into its own staging memory.
#[derive(Clone)]
struct Segment {
    tensor: cuca_graph::Bytes,
    range: Range<usize>,
}

impl Segment {
    /// In whole words, as wgpu writes them.
    fn bytes(&self) -> Bytes {
        let size = self.range.len().next_multiple_of(4);
        let range = self.range.start..self.range.start + size;
        if range.end > self.tensor.len() {
            let mut padded = self.tensor[self.range.clone()].to_vec();
            padded.resize(size, 0);
            return Bytes::from_elems(padded);
        }
        // SAFETY: the range has `size` bytes of the tensor.
        unsafe { Bytes::from_controller(Box::new(Self { range, ..self.clone() }), size) }
    }
}

impl AllocationController for Segment {
    fn alloc_align(&self) -> usize {
        1
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> std::result::Result<&mut [MaybeUninit<u8>], AccessError> {
        unreachable!("a transfer only reads its source")
    }

    fn memory(&self, _: AccessPolicy) -> std::result::Result<&[MaybeUninit<u8>], AccessError> {
        let bytes = &self.tensor[self.range.clone()];
        // SAFETY: the two types have one layout, and nothing is written through the result.
        Ok(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) })
    }

    unsafe fn copy_into(&self, to: &mut [u8]) {
        let shares =
            to.chunks_mut(COPY_BYTES).zip(self.tensor[self.range.clone()].chunks(COPY_BYTES));
        std::thread::scope(|scope| {
            shares.for_each(|(to, from)| {
                drop(scope.spawn(|| to[..from.len()].copy_from_slice(from)))
            });
        });
    }
}

struct Transfer {
    tiles: Range<usize>,
    /// The moves and the rows' starts: see `repack_kernel::Raw`.
    header: Vec<u32>,
    segments: Vec<Segment>,
}

impl Transfer {
    fn new(graph: &Graph, piece: &Pending, tiles: Range<usize>, mut header: Vec<u32>) -> Self {
        let source = |row| {
            let ((weight, _), row) = piece.origin.row(graph, row)?;
            let weight: &Weight = &graph.weights[weight];
            Some((weight, weight.selection.tensor_row(row) * weight.row_bytes()))
        };
        let rows: Vec<_> = (TILE * tiles.start..TILE * tiles.end).map(source).collect();
        // Sides that are cut from one tensor travel together.
        let owner = |segments: &[Segment], weight: &Weight| {
            segments.iter().position(|segment| segment.tensor.as_ptr() == weight.bytes.as_ptr())
        };
        let mut segments: Vec<Segment> = vec![];
        for &(weight, start) in rows.iter().flatten() {
            let end = start + weight.row_bytes();
            match owner(&segments, weight).map(|index| &mut segments[index].range) {
                Some(range) => *range = range.start.min(start)..range.end.max(end),
                None => segments.push(Segment { tensor: weight.bytes.clone(), range: start..end }),
            }
        }
        let first = 4 * (header.len() + rows.len());
        header.extend(rows.iter().map(|row| {
            let place = row.and_then(|(weight, start)| Some((owner(&segments, weight)?, start)));
            place.map_or(NONE, |(index, start)| {
                (first + padded_bytes(&segments[..index]) + start - segments[index].range.start)
                    as u32
            })
        }));
        Self { tiles, header, segments }
    }

    /// With a word to spare, which an unaligned load reads.
    fn bytes(&self) -> usize {
        4 * self.header.len() + padded_bytes(&self.segments) + 8
    }
}

fn padded_bytes(segments: &[Segment]) -> usize {
    segments.iter().map(|segment| segment.range.len().next_multiple_of(4)).sum()
}

/// A piece that is on the device only while its node runs.
pub struct Streamed {
    pub layout: Layout,
    handle: Handle,
    chunks: usize,
    row_bytes: usize,
    /// The lookup table and the biases, each with the word at which it starts.
    small: [(usize, Vec<u32>); 2],
    transfers: Vec<Transfer>,
}

impl Streamed {
    pub fn new(graph: &Graph, piece: Pending) -> Self {
        let (layout, chunks) = (piece.layout, piece.chunks);
        let moves = Repack::new(layout).encoded_moves();
        let step = (TRANSFER_WORDS / layout.tile_words(chunks)).clamp(1, TRANSFER_TILES);
        let transfer = |tile: usize| {
            Transfer::new(graph, &piece, tile..piece.tiles.min(tile + step), moves.clone())
        };
        let transfers = (0..piece.tiles).step_by(step).map(transfer).collect();
        let row_bytes = piece.origin.first(graph).row_bytes();
        Self { layout, handle: piece.handle, chunks, row_bytes, small: piece.small, transfers }
    }

    /// The bytes of its largest transfer.
    pub fn raw_bytes(&self) -> usize {
        self.transfers.iter().map(Transfer::bytes).max().unwrap_or(0)
    }

    /// Maps its pages of the file. Else each expert would stall the first token that chooses it.
    pub fn page_in(&self) {
        let touch = |transfers: &[Transfer]| {
            for Segment { tensor, range } in transfers.iter().flat_map(|it| &it.segments) {
                for byte in tensor[range.clone()].iter().step_by(PAGE_BYTES) {
                    std::hint::black_box(*byte);
                }
            }
        };
        std::thread::scope(|scope| {
            for share in self.transfers.chunks(self.transfers.len().div_ceil(PAGING_THREADS)) {
                scope.spawn(move || touch(share));
            }
        });
    }

    /// Queues the first `most` transfers.
    pub fn send(&self, model: &Resident, most: usize) -> Result<()> {
        let (client, raw) = (&model.memory.client, model.scratch(Scratch::Raw, self.raw_bytes())?);
        for (at, words) in &self.small {
            model.memory.write(&self.handle, *at, words.clone());
        }
        for (number, Transfer { tiles, header, segments }) in
            self.transfers.iter().take(most).enumerate()
        {
            if number % TRANSFERS_IN_FLIGHT == TRANSFERS_IN_FLIGHT - 1 {
                block_on(client.sync_buffers([&raw])).map_err(failed)?;
            }
            model.memory.write(&raw, 0, header.clone());
            for (index, segment) in segments.iter().enumerate() {
                let (at, bytes) =
                    (4 * header.len() + padded_bytes(&segments[..index]), segment.bytes());
                client.write(&part(&raw, at, bytes.len()), bytes);
            }
            let starts_at = header.len() - TILE * tiles.len();
            let moves = starts_at / 2 / self.layout.chunks_per_block();
            // SAFETY: `raw` has room for the transfer, whose header points only into its segments,
            // and the handle has room for the piece's tiles.
            unsafe {
                repack::launch_unchecked(
                    client,
                    grid([self.chunks.div_ceil(CHUNKS), tiles.len(), 1]),
                    units(CHUNKS * TILE),
                    RawLaunch::new(buffer(&raw), moves, starts_at, self.row_bytes),
                    buffer(&self.handle),
                    tiles.start,
                    self.chunks,
                    self.layout,
                );
            }
        }
        Ok(())
    }
}
