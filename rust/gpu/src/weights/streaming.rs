//! Cuts a host node's weights into transfers, which travel as the file has them and are re-laid on
//! the device. `courier` carries them.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cubecl::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use cubecl::server::Handle;
use cuca_graph::{Graph, Result, Weight};

use super::Pending;
use super::layout::{Layout, TILE};
use super::repack::Repack;
use super::repack_kernel::{CHUNKS, RUN_WORDS, RawLaunch, repack};
use crate::device::memory::{Memory, part};
use crate::ops::common::rows::NONE;
use crate::ops::{buffer, grid, units};

/// The most words of tiles in a run: several runs fill a transfer with little left over.
const RUN_TILE_WORDS: usize = 1 << 20;
/// The most cubes along a grid's second and third axes.
const MOST_CUBES: usize = 65_535;
/// The word to spare at a transfer's end, which an unaligned load reads.
const SPARE_BYTES: usize = 8;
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
pub struct Segment {
    tensor: cuca_graph::Bytes,
    range: Range<usize>,
}

impl Segment {
    fn of_words(words: &[u32]) -> Self {
        let bytes: Vec<u8> = bytemuck::cast_slice(words).to_vec();
        let range = 0..bytes.len();
        Self { tensor: cuca_graph::Bytes::new(Arc::new(bytes), range.clone()), range }
    }

    pub fn slice(&self) -> &[u8] {
        &self.tensor[self.range.clone()]
    }

    /// In whole words, as wgpu writes them.
    pub fn bytes(&self) -> Bytes {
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
        let copy = |(to, from): (&mut [u8], &[u8])| to[..from.len()].copy_from_slice(from);
        let mut shares = to.chunks_mut(COPY_BYTES).zip(self.slice().chunks(COPY_BYTES));
        std::thread::scope(|scope| {
            let own = shares.next();
            shares.for_each(|share| drop(scope.spawn(move || copy(share))));
            own.into_iter().for_each(copy);
        });
    }
}

fn padded_bytes(segments: &[Segment]) -> usize {
    segments.iter().map(|segment| segment.range.len().next_multiple_of(4)).sum()
}

/// Consecutive tiles of one expert, or of a dense piece: see `repack_kernel::Raw`.
struct Run {
    /// Within the expert.
    tiles: Range<usize>,
    /// The rows' starts, and then the rows.
    segments: Vec<Segment>,
}

impl Run {
    /// `first` is the piece's tile at which the expert starts.
    fn new(graph: &Graph, piece: &Pending, first: usize, tiles: Range<usize>) -> Self {
        let source = |row| {
            let ((weight, _), row) = piece.origin.row(graph, TILE * first + row)?;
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
        let starts = rows.iter().map(|row| {
            let place = row.and_then(|(weight, start)| Some((owner(&segments, weight)?, start)));
            place.map_or(NONE, |(index, start)| {
                let before = 4 * rows.len() + padded_bytes(&segments[..index]);
                (before + start - segments[index].range.start) as u32
            })
        });
        let starts = Segment::of_words(&starts.collect::<Vec<_>>());
        segments.insert(0, starts);
        Self { tiles, segments }
    }

    /// What it adds to a transfer.
    fn bytes(&self) -> usize {
        4 * RUN_WORDS + padded_bytes(&self.segments)
    }
}

/// How rows of the file become tiles.
#[derive(Clone, PartialEq)]
pub struct Form {
    pub layout: Layout,
    chunks: usize,
    row_bytes: usize,
    moves: Rc<[u32]>,
}

/// Runs of one form that travel together, to one buffer.
pub struct Transfer {
    form: Form,
    target: Handle,
    /// Each with the target's tile at which it starts.
    runs: Vec<(Rc<Run>, usize)>,
    bytes: usize,
}

impl Transfer {
    /// Its segments, each with the byte at which it starts.
    pub fn segments(&self) -> Vec<(usize, Segment)> {
        let (mut header, mut segments) = (self.form.moves.to_vec(), vec![]);
        let mut end = 4 * (header.len() + RUN_WORDS * self.runs.len());
        for (run, first_tile) in &self.runs {
            header.extend([end / 4, *first_tile, run.tiles.len()].map(|word| word as u32));
            for segment in &run.segments {
                segments.push((end, segment.clone()));
                end += segment.range.len().next_multiple_of(4);
            }
        }
        segments.insert(0, (0, Segment::of_words(&header)));
        segments
    }

    /// Queues the re-laying of its segments, which `raw` must hold by then, into the target.
    pub fn repack(&self, memory: &Memory, raw: &Handle) {
        let Form { layout, chunks, row_bytes, moves } = &self.form;
        let tiles = self.runs.iter().map(|(run, _)| run.tiles.len()).max().unwrap_or(0);
        let each = moves.len() / 2 / layout.chunks_per_block();
        assert!(self.bytes <= raw.size_in_used() as usize);
        // SAFETY: `raw` has room for the transfer, whose starts point only into its segments, and
        // `Streamed::pack` takes a target that has room for the runs' tiles.
        unsafe {
            repack::launch_unchecked(
                &memory.client,
                grid([chunks.div_ceil(CHUNKS), tiles, self.runs.len()]),
                units(CHUNKS * TILE),
                RawLaunch::new(buffer(raw), each, moves.len(), *row_bytes),
                buffer(&self.target),
                *chunks,
                *layout,
            );
        }
    }
}

/// A piece that is on the device only while its node runs.
pub struct Streamed {
    pub form: Form,
    /// The lookup table and the biases, each with the word at which it starts.
    pub small: [(usize, Vec<u32>); 2],
    /// For each of its experts; a dense piece has one.
    runs: Vec<Vec<Rc<Run>>>,
}

impl Streamed {
    pub fn new(graph: &Graph, piece: Pending) -> Self {
        let (layout, chunks, each) = (piece.layout, piece.chunks, piece.origin.tiles);
        let step = (RUN_TILE_WORDS / layout.tile_words(chunks)).clamp(1, MOST_CUBES);
        let runs_from = |first: usize| {
            let run = |tile: usize| Run::new(graph, &piece, first, tile..each.min(tile + step));
            (0..each).step_by(step).map(run).map(Rc::new).collect()
        };
        let runs = (0..piece.tiles).step_by(each).map(runs_from).collect();
        let row_bytes = piece.origin.first(graph).row_bytes();
        let moves = Repack::new(layout).encoded_moves().into();
        Self { form: Form { layout, chunks, row_bytes, moves }, small: piece.small, runs }
    }

    fn header_bytes(&self) -> usize {
        4 * self.form.moves.len() + SPARE_BYTES
    }

    /// The bytes of a transfer of its largest run, and of one of all its runs.
    pub fn transfer_bytes(&self) -> (usize, usize) {
        let (runs, header) =
            (self.runs.iter().flatten().map(|run| run.bytes()), self.header_bytes());
        (header + runs.clone().max().unwrap_or(0), header + runs.sum::<usize>())
    }

    /// Maps its pages of the file. Else each expert would stall the first token that chooses it.
    pub fn page_in(&self) {
        let segments = self.runs.iter().flatten().flat_map(|run| &run.segments);
        let slices: Vec<_> = segments.map(Segment::slice).collect();
        let touch = |slices: &[&[u8]]| {
            for byte in slices.iter().flat_map(|slice| slice.iter().step_by(PAGE_BYTES)) {
                std::hint::black_box(*byte);
            }
        };
        std::thread::scope(|scope| {
            for share in slices.chunks(slices.len().div_ceil(PAGING_THREADS)) {
                scope.spawn(move || touch(share));
            }
        });
    }

    /// Adds its `expert` to `transfers`, which all go to `target` and have up to `room` bytes each.
    ///
    /// # Safety
    ///
    /// `target` is laid out as this piece is, and has room for an expert at `place`.
    pub unsafe fn pack(
        &self,
        expert: usize,
        (target, place): (&Handle, usize),
        transfers: &mut Vec<Transfer>,
        room: usize,
    ) {
        let runs = &self.runs[expert];
        let first = place * runs.last().map_or(0, |run| run.tiles.end);
        for run in runs {
            let fits =
                |last: &Transfer| last.bytes + run.bytes() <= room && last.runs.len() < MOST_CUBES;
            if !transfers.last().is_some_and(fits) {
                let (form, bytes) = (self.form.clone(), self.header_bytes());
                transfers.push(Transfer { form, target: target.clone(), runs: vec![], bytes });
            }
            let last = transfers.last_mut().expect("there is one by now");
            last.bytes += run.bytes();
            last.runs.push((run.clone(), first + run.tiles.start));
        }
    }
}
