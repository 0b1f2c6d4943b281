//! Carries transfers to the device, in the order that they were listed.
//!
//! With a [`Lane`], a ring of pinned slots has a twin on the device. The CPU's threads fill a slot, the
//! bus copies it beside whatever kernels run, and only its re-laying joins their queue. Without one,
//! each transfer is written through that queue when its turn comes.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use cubecl::server::{Handle, ServerError};
use cubecl_environment::future::DynFut;
use cuca_graph::{PINNED_BYTES, Piecewise, Result};

use super::Piece;
use super::streaming::{Streamed, Transfer};
use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{failed, part};
use crate::exec::resident::Resident;

/// The most bytes in a transfer, unless one run has more.
const SLOT_BYTES: usize = 16 << 20;
/// Transfers that are sent past the one that is awaited, so that the bus never idles.
const AHEAD: usize = 3;
/// Without a lane, the transfers between two waits. They bound the driver's staging memory.
const IN_FLIGHT: usize = 8;
/// What one of the CPU's tasks copies.
const TASK_BYTES: usize = 64 << 10;

/// Copies from pinned memory to the same bytes of a device buffer, in order, and beside the kernels.
pub trait Lane {
    /// Those bytes of the pinned memory. No copy of them may be under way.
    fn pinned(&mut self, bytes: Range<usize>) -> &mut [u8];

    fn send(&mut self, bytes: Range<usize>) -> Result<()>;

    /// Notes that all which has been sent completes this slot.
    fn mark(&mut self, slot: usize) -> Result<()>;

    /// Whether the slot's latest mark has been reached; with `wait`, once it has.
    fn has_arrived(&self, slot: usize, wait: bool) -> Result<bool>;
}

#[allow(unused_variables)]
fn open_lane(model: &Resident, ring: &Handle, slots: usize) -> Option<Box<dyn Lane>> {
    if std::env::var("CUCA_X_LANE").is_ok_and(|it| it == "none") {
        return None;
    }
    if std::env::var("CUCA_X_LANE").is_ok_and(|it| it == "twin") {
        let bytes = vec![0; ring.size_in_used() as usize];
        return Some(Box::new(Twin(model.memory.client.clone(), ring.clone(), bytes)));
    }
    #[cfg(feature = "cuda")]
    if let Some(lane) = crate::cubecl_ext::pinned::Pinned::open(&model.memory.client, ring, slots) {
        return Some(Box::new(lane));
    }
    None
}

struct Twin(cubecl::prelude::Client, Handle, Vec<u8>);

impl Lane for Twin {
    fn pinned(&mut self, bytes: Range<usize>) -> &mut [u8] {
        &mut self.2[bytes]
    }
    fn send(&mut self, bytes: Range<usize>) -> Result<()> {
        let bytes = bytes.start / 4 * 4..bytes.end.next_multiple_of(4);
        let data = cubecl::bytes::Bytes::from_elems(self.2[bytes.clone()].to_vec());
        self.0.write(&part(&self.1, bytes.start, bytes.len()), data);
        Ok(())
    }
    fn mark(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
    fn has_arrived(&self, _: usize, _: bool) -> Result<bool> {
        Ok(true)
    }
}

type Laps = std::collections::BTreeMap<&'static str, (u32, f64)>;
thread_local!(static TIMES: std::cell::RefCell<(std::time::Instant, Laps)> = std::cell::RefCell::new((std::time::Instant::now(), Default::default())));

pub fn lap(name: &'static str) {
    TIMES.with_borrow_mut(|(last, all)| {
        let (now, own) = (std::time::Instant::now(), all.entry(name).or_default());
        *own = (own.0 + 1, own.1 + (now - std::mem::replace(last, now)).as_secs_f64());
        if name == "between" && knob("TIMES", 0) > 0 {
            let laps = all.iter().map(|(name, (count, sum))| {
                format!("{name} {count}x{:.1}us", sum * 1e6 / *count as f64)
            });
            eprintln!("{}", laps.collect::<Vec<_>>().join(", "));
            all.clear();
        }
    });
}

pub fn knob(name: &str, usual: usize) -> usize {
    std::env::var(format!("CUCA_X_{name}")).ok().and_then(|it| it.parse().ok()).unwrap_or(usual)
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
        let allocate = |slots| model.memory.allocate(slots * room, "weights on their way");

        let (mut slots, mut lane) = ((largest.min(PINNED_BYTES) / room).max(2), None);
        if model.memory.client.name() != "cuda" && std::env::var("CUCA_X_LANE").is_err() {
            slots = 1;
        }
        let ring = allocate(slots)?;
        if slots > 1 && slots * room <= PINNED_BYTES {
            lane = open_lane(model, &ring, slots);
        }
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
        lap("before send");
        let segments = transfer.segments();
        let total = segments.last().map_or(0, |(at, last)| at + last.slice().len());
        let wanted = self.sent_bytes..total.min(self.sent_bytes.saturating_add(most));
        let bytes = slot * self.room + wanted.start..slot * self.room + wanted.end;

        let (mut rest, mut done, mut tasks) = (lane.pinned(bytes.clone()), wanted.start, vec![]);
        for (at, segment) in &segments {
            let own = wanted.start.max(*at)..wanted.end.min(at + segment.slice().len());
            if !own.is_empty() {
                let (to, after) = rest[own.start - done..].split_at_mut(own.len());
                let from = &segment.slice()[own.start - at..own.end - at];
                tasks.extend(to.chunks_mut(TASK_BYTES).zip(from.chunks(TASK_BYTES)));
                (rest, done) = (after, own.end);
            }
        }
        lap("list");
        cpu.copy(&mut tasks);
        lap("copy");
        lane.send(bytes)?;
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
            lap("before place");
            lane.has_arrived(slot, true)?;
            lap("arrival");
            transfer.repack(&model.memory, &raw);
            self.readers[slot] = Some(client.sync());
            lap("repack");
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
