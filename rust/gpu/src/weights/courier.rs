//! Carries transfers to the device, in the order that they were listed.
//!
//! With a [`Lane`], a ring of pinned slots has a twin on the device. The CPU's threads fill a slot, the
//! bus copies it beside whatever kernels run, and only its re-laying joins their queue. Without one,
//! each transfer is written through that queue when its turn comes. As far as the plan allows, a
//! lane also pins the weights where they lie in the file, and then the bus needs no help.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use cubecl::server::{Handle, ServerError};
use cubecl_environment::future::DynFut;
use cuca_graph::{Bytes, Monitor, PINNED_BYTES, Piecewise, Result, Stage};

use super::Piece;
use super::streaming::{Streamed, Transfer};
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{Memory, failed, part};
use crate::exec::resident::Resident;

/// The most bytes in a transfer, unless one run has more.
const SLOT_BYTES: usize = 16 << 20;
/// Transfers that are sent past the one that is awaited, so that the bus never idles.
const AHEAD: usize = 3;
/// Without a lane, the transfers between two waits. They bound the driver's staging memory.
const IN_FLIGHT: usize = 8;
/// What one of the CPU's tasks copies.
const TASK_BYTES: usize = 64 << 10;

/// A multiple of every system's page size. Tensors that are nearer than two may share a page.
const PAGE_BYTES: usize = 64 << 10;

/// Copies from pinned memory to the same bytes of a device buffer, in order, and beside the kernels.
pub trait Lane {
    /// Those bytes of the pinned memory. No copy of them may be under way.
    fn pinned(&mut self, bytes: Range<usize>) -> &mut [u8];

    fn send(&mut self, bytes: Range<usize>) -> Result<()>;

    /// Tries to pin the pages of tensors that are neighbours in memory, for as long as the lane lives.
    fn pin(&mut self, tensors: &[Bytes]) -> bool;

    /// Sends `from` to the device's byte `at` if it is pinned so, and tells whether it is.
    fn send_from(&mut self, from: &[u8], at: usize) -> Result<bool>;

    /// Notes that all which has been sent completes this slot.
    fn mark(&mut self, slot: usize) -> Result<()>;

    /// Whether the slot's latest mark has been reached; with `wait`, once it has.
    fn has_arrived(&self, slot: usize, wait: bool) -> Result<bool>;
}

/// A ring of `slots` slots of `room` bytes, and its lane, where the backend has one.
#[allow(unused_variables)]
fn open_lane(
    memory: &Memory,
    slots: usize,
    room: usize,
) -> Result<Option<(Handle, Box<dyn Lane>)>> {
    #[cfg(feature = "cuda")]
    if crate::device::cuda::is_cuda(&memory.client) && slots * room <= PINNED_BYTES {
        let ring = memory.allocate(slots * room, "weights on their way")?;
        let lane = crate::cubecl_ext::pinned::Pinned::open(&memory.client, &ring, slots);
        return Ok(lane.map(|lane| (ring, Box::new(lane) as _)));
    }
    Ok(None)
}

/// Sends slices by way of the lane's own memory. Each has its byte there, and they are in order.
fn stage(lane: &mut dyn Lane, slices: &[(usize, &[u8])], cpu: &mut dyn Piecewise) -> Result<()> {
    let span = |slices: &[(usize, &[u8])]| {
        let (first, last) = slices.first().zip(slices.last())?;
        Some(first.0..last.0 + last.1.len())
    };
    let Some(all) = span(slices) else { return Ok(()) };
    let (mut done, mut rest, mut tasks) = (all.start, lane.pinned(all), vec![]);
    for &(at, from) in slices {
        let (to, after) = rest[at - done..].split_at_mut(from.len());
        tasks.extend(to.chunks_mut(TASK_BYTES).zip(from.chunks(TASK_BYTES)));
        (rest, done) = (after, at + from.len());
    }
    if slices.iter().map(|slice| slice.1.len()).sum::<usize>() > 2 * TASK_BYTES {
        cpu.copy(&mut tasks);
    } else {
        tasks.into_iter().for_each(|(to, from)| to.copy_from_slice(from));
    }
    // Neighbours go as one, with the padding between them.
    let runs = slices.chunk_by(|a, b| b.0 == (a.0 + a.1.len()).next_multiple_of(4));
    runs.filter_map(span).try_for_each(|bytes| lane.send(bytes))
}

pub struct Courier {
    lane: Option<Box<dyn Lane>>,
    ring: Handle,
    /// The bytes of a slot.
    pub room: usize,
    /// For each slot, the end of the kernel that last read it.
    readers: Vec<Option<DynFut<std::result::Result<(), ServerError>>>>,
    /// Each with the node that waits for it, if any does.
    queue: VecDeque<(Option<usize>, Transfer)>,
    /// How many have left the queue, how many of those in it are sent, and the bytes of the next.
    placed: usize,
    sent: usize,
    sent_bytes: usize,
}

/// A host node's pieces, each with its source.
pub fn pieces(model: &Resident, node: usize) -> impl Iterator<Item = (&Piece, &Streamed)> {
    let node = &model.nodes[node];
    node.products.iter().flat_map(|product| &product.pieces).zip(&node.streamed)
}

impl Courier {
    /// It also compiles the kernels that re-lay the model's formats.
    pub fn new(model: &Resident, cpu: &mut dyn Piecewise) -> Result<Self> {
        let all = || (0..model.nodes.len()).flat_map(|node| pieces(model, node));
        let slot = |(least, whole): (usize, usize)| whole.min(SLOT_BYTES).max(least);
        let room = all().map(|(_, source)| slot(source.transfer_bytes())).max();
        let room = room.unwrap_or(1).next_multiple_of(256);
        let node_bytes =
            |node| pieces(model, node).map(|it| it.1.transfer_bytes().1).sum::<usize>();
        let largest = (0..model.nodes.len()).map(node_bytes).max().unwrap_or(0);
        let slots = (largest.min(PINNED_BYTES) / room).max(2);
        let (ring, lane, slots) = match open_lane(&model.memory, slots, room)? {
            Some((ring, lane)) => (ring, Some(lane), slots),
            None => (model.memory.allocate(room, "weights on their way")?, None, 1),
        };
        let (readers, queue) = ((0..slots).map(|_| None).collect(), VecDeque::new());
        let mut courier =
            Self { lane, ring, room, readers, queue, placed: 0, sent: 0, sent_bytes: 0 };

        let mut compiled = HashSet::new();
        for (piece, source) in all().filter(|(piece, _)| compiled.insert(piece.layout)) {
            let mut transfers = vec![];
            // SAFETY: the piece is the source's own.
            unsafe { source.pack(0, (&piece.handle, 0), &mut transfers, room) };
            transfers.truncate(1);
            courier.add(transfers);
        }
        courier.finish(model, cpu).map(|()| courier)
    }

    /// Pins up to `most` bytes of the host's weights in place. It stops at the system's first refusal.
    pub fn pin(&mut self, model: &Resident, mut most: usize, monitor: Monitor) -> Result<()> {
        let Some(lane) = &mut self.lane else { return Ok(()) };
        let hosted =
            model.graph.nodes.iter().zip(&model.nodes).filter(|it| !it.1.streamed.is_empty());
        let sides = hosted.flat_map(|(node, _)| node.op.needs().products).flat_map(|it| it.sides);
        let mut tensors: Vec<_> =
            sides.map(|it| model.graph.weights[it.weight].bytes.clone()).collect();
        tensors.sort_by_key(|tensor| tensor.as_ptr());
        tensors.dedup_by_key(|tensor| tensor.as_ptr());
        let near =
            |a: &Bytes, b: &Bytes| b.as_ptr().addr() < a.as_ptr_range().end.addr() + 2 * PAGE_BYTES;
        for run in tensors.chunk_by(near) {
            monitor(Stage::Compile, 1, 1)?;
            let bytes: usize = run.iter().map(|tensor| tensor.len()).sum();
            if bytes <= most {
                most = if lane.pin(run) { most - bytes } else { 0 };
            }
        }
        Ok(())
    }

    pub fn is_pinned(&self) -> bool {
        self.lane.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Lists transfers that no node waits for.
    pub fn add(&mut self, transfers: Vec<Transfer>) {
        self.queue.extend(transfers.into_iter().map(|transfer| (None, transfer)));
    }

    /// Lists a host node's weights, of the experts that are `wanted`.
    pub fn order(&mut self, model: &Resident, node: usize, wanted: impl Fn(usize) -> bool) {
        for (piece, source) in pieces(model, node) {
            let mut transfers = vec![];
            for own in (0..piece.experts).filter(|own| wanted(piece.first_expert + own)) {
                // SAFETY: the piece is the source's own.
                unsafe { source.pack(own, (&piece.handle, own), &mut transfers, self.room) };
            }
            self.queue.extend(transfers.into_iter().map(|transfer| (Some(node), transfer)));
        }
    }

    /// Queues all that a node needs before it runs. Nodes come in the order that they were listed in.
    pub fn deliver(
        &mut self,
        model: &Resident,
        node: usize,
        cpu: &mut dyn Piecewise,
    ) -> Result<()> {
        for (piece, source) in pieces(model, node) {
            for (at, words) in &source.small {
                model.memory.write(&piece.handle, *at, words.clone());
            }
        }
        while self.queue.front().is_some_and(|next| next.0 == Some(node)) {
            self.place_next(model, cpu)?;
        }
        Ok(())
    }

    /// Queues all that is listed.
    pub fn finish(&mut self, model: &Resident, cpu: &mut dyn Piecewise) -> Result<()> {
        while !self.is_idle() {
            self.place_next(model, cpu)?;
        }
        Ok(())
    }

    /// Queues the transfers that have arrived, and sends about `bytes` more. It waits for nothing.
    pub fn advance(
        &mut self,
        model: &Resident,
        bytes: usize,
        cpu: &mut dyn Piecewise,
    ) -> Result<()> {
        let Some(lane) = &self.lane else {
            return if self.is_idle() { Ok(()) } else { self.place(model) };
        };
        if self.sent > 0 && lane.has_arrived(self.placed % self.readers.len(), false)? {
            self.place(model)?;
        }
        self.send(bytes, cpu).map(drop)
    }

    fn place_next(&mut self, model: &Resident, cpu: &mut dyn Piecewise) -> Result<()> {
        while self.sent <= AHEAD && self.send(usize::MAX, cpu)? {}
        self.place(model)
    }

    /// Goes on with the first transfer that is not sent. False if there is none, or no slot for it.
    fn send(&mut self, most: usize, cpu: &mut dyn Piecewise) -> Result<bool> {
        let next = self.queue.get(self.sent).filter(|_| self.sent < self.readers.len());
        let Some((lane, (_, transfer))) = self.lane.as_mut().zip(next) else { return Ok(false) };
        let slot = (self.placed + self.sent) % self.readers.len();
        if let Some(reader) = self.readers[slot].take() {
            block_on(reader).map_err(failed)?;
        }
        let segments = transfer.segments();
        let total = segments.last().map_or(0, |(at, last)| at + last.slice().len());
        let wanted = self.sent_bytes..total.min(self.sent_bytes.saturating_add(most));
        let (base, mut staged) = (slot * self.room, vec![]);
        for (at, segment) in &segments {
            let own = wanted.start.max(*at)..wanted.end.min(at + segment.slice().len());
            if !own.is_empty() {
                let from = &segment.slice()[own.start - at..own.end - at];
                if !lane.send_from(from, base + own.start)? {
                    staged.push((base + own.start, from));
                }
            }
        }
        stage(&mut **lane, &staged, cpu)?;
        self.sent_bytes = wanted.end;
        if wanted.end == total {
            lane.mark(slot)?;
            (self.sent, self.sent_bytes) = (self.sent + 1, 0);
        }
        Ok(true)
    }

    /// Queues the re-laying of the first transfer, which with a lane has been sent.
    fn place(&mut self, model: &Resident) -> Result<()> {
        let (client, slot) = (&model.memory.client, self.placed % self.readers.len());
        let raw = part(&self.ring, slot * self.room, self.room);
        let (_, transfer) = self.queue.pop_front().expect("a transfer is listed");
        self.placed += 1;
        if let Some(lane) = &self.lane {
            self.sent -= 1;
            lane.has_arrived(slot, true)?;
            transfer.repack(&model.memory, &raw);
            self.readers[slot] = Some(client.sync());
            return Ok(());
        }
        if self.placed.is_multiple_of(IN_FLIGHT) {
            block_on(client.sync_buffers([&raw])).map_err(failed)?;
        }
        for (at, segment) in transfer.segments() {
            let bytes = segment.bytes();
            client.write(&part(&raw, at, bytes.len()), bytes);
        }
        transfer.repack(&model.memory, &raw);
        Ok(())
    }
}
