//! Sums by copies between CUDA cards. Each member copies its terms into a slot of every other's
//! inbox and records an event; its stream waits for the others' events, and a kernel adds the slots.
//!
//! Rounds take the two halves of the inboxes in turn. So a slot is written again only after an event
//! that its owner recorded in the round between, behind the kernel that read it.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Member, Result};
use cudarc::driver::sys::{self, CUevent, CUevent_flags};

use super::{Way, agreed};
use crate::cubecl_ext::raw_stream::{RawStream, address, checked};
use crate::device::memory::{Memory, part};
use crate::ops::common::Floats;
use crate::ops::{ACROSS, buffer, grid, units};

/// A longer sum takes several rounds.
const SLOT_BYTES: usize = 4 << 20;
const SLOT_FOURS: usize = SLOT_BYTES / 16;

/// Adds in the order of the ranks. `terms` stand for the slot of `own`. Offsets count in fours.
#[cube(launch_unchecked)]
fn add_slots(
    terms: &mut [Floats],
    inbox: &[Floats],
    first: usize,
    count: usize,
    #[comptime] own: usize,
    #[comptime] ranks: usize,
) {
    if ABSOLUTE_POS < count {
        let mut total = Floats::new(0.0f32);
        #[unroll]
        for rank in 0..ranks {
            if comptime![rank == own] {
                total += terms[ABSOLUTE_POS];
            } else {
                total += inbox[first + comptime![rank * SLOT_FOURS] + ABSOLUTE_POS];
            }
        }
        terms[ABSOLUTE_POS] = total;
    }
}

/// What a member shows the others. It lives until all of them have gone.
struct Post {
    stream: RawStream,
    /// [2, ranks, [`SLOT_BYTES`]], and its address.
    inbox: (Handle, u64),
    /// The addresses of an event for each half.
    sent: [usize; 2],
}

impl Post {
    fn new(memory: &Memory, stream: RawStream, ranks: usize) -> Result<Self> {
        let inbox = memory.allocate(2 * ranks * SLOT_BYTES, "the other GPUs' terms")?;
        let at = address(&memory.client, &inbox)?;
        let mut post = Self { stream, inbox: (inbox, at), sent: [0; 2] };
        stream.enter()?;
        for sent in &mut post.sent {
            let (mut event, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
            // SAFETY: it writes one handle.
            checked(unsafe { sys::cuEventCreate(&mut event, flags) })?;
            *sent = event.expose_provenance();
        }
        Ok(post)
    }

    fn event(&self, half: usize) -> CUevent {
        with_exposed_provenance_mut(self.sent[half])
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        for half in (0..2).filter(|&half| self.sent[half] != 0) {
            // SAFETY: no member can name the event after this, and waits that are queued outlive it.
            let _ = unsafe { sys::cuEventDestroy_v2(self.event(half)) };
        }
    }
}

pub struct Peers {
    /// By rank.
    posts: Vec<Arc<Post>>,
    rank: usize,
    /// That of the next round.
    half: usize,
}

impl Peers {
    pub fn open(memory: &Memory, member: &Member) -> Result<Self> {
        // No member allocates until all have their streams, since that would spoil a recording.
        let stream = agreed(member, RawStream::of(&memory.client))?;
        let posts = member.gather(agreed(member, Post::new(memory, stream, member.size()))?)?;
        for post in &posts {
            // SAFETY: CubeCL keeps every context. Where this fails, the driver copies by way of the
            // host's memory, or else the two are one card.
            let _ = unsafe { sys::cuCtxEnablePeerAccess(post.stream.context(), 0) };
        }
        Ok(Self { posts, rank: member.rank, half: 0 })
    }

    fn round(&mut self, memory: &Memory, member: &Member, terms: &Handle) -> Result<()> {
        let (half, ranks, bytes) = (self.half, self.posts.len(), terms.size_in_used() as usize);
        self.half = 1 - half;
        let (own, source) = (&self.posts[self.rank], address(&memory.client, terms)?);
        let (stream, context) = (own.stream.raw(), own.stream.context());
        let others = || self.posts.iter().filter(|post| !Arc::ptr_eq(post, own));
        own.stream.enter()?;
        for other in others() {
            let slot = other.inbox.1 + ((half * ranks + self.rank) * SLOT_BYTES) as u64;
            // SAFETY: the terms fit the slot, and `drop` waits for the copy before the inbox can go.
            checked(unsafe {
                sys::cuMemcpyPeerAsync(slot, other.stream.context(), source, context, bytes, stream)
            })?;
        }
        // SAFETY: `posts` keeps the events, here and below.
        checked(unsafe { sys::cuEventRecord(own.event(half), stream) })?;
        // A stream waits for an event as it was last recorded.
        member.gather(())?;
        for other in others() {
            checked(unsafe { sys::cuStreamWaitEvent(stream, other.event(half), 0) })?;
        }
        // SAFETY: the kernel stops at the end of the terms, which fit a slot.
        unsafe {
            add_slots::launch_unchecked(
                &memory.client,
                grid([(bytes / 16).div_ceil(ACROSS), 1, 1]),
                units(ACROSS),
                buffer(terms),
                buffer(&own.inbox.0),
                half * ranks * SLOT_FOURS,
                bytes / 16,
                self.rank,
                ranks,
            );
        }
        Ok(())
    }
}

impl Way for Peers {
    fn sum(&mut self, memory: &Memory, member: &Member, floats: &Handle) -> Result<()> {
        let bytes = floats.size_in_used() as usize;
        (0..bytes).step_by(SLOT_BYTES).try_for_each(|start| {
            self.round(memory, member, &part(floats, start, SLOT_BYTES.min(bytes - start)))
        })
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // SAFETY: CubeCL never frees a stream.
        let _ = unsafe { sys::cuStreamSynchronize(self.posts[self.rank].stream.raw()) };
    }
}
