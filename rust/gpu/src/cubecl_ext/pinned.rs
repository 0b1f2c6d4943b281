//! A CUDA stream of our own, which copies from pinned memory while CubeCL's stream runs kernels.

use std::ops::Range;
use std::ptr::null_mut;

use cubecl::prelude::Client;
use cubecl::server::Handle;
use cuca_graph::{Bytes, Result};
use cudarc::driver::result::{self, DriverError, device, event, primary_ctx, stream};
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstream, CUstreamCaptureMode,
};

use super::waiting::block_on;
use crate::device::cuda::Server;
use crate::device::memory::failed;
use crate::weights::courier::Lane;

type Driven<T> = std::result::Result<T, DriverError>;

/// A mapped file cannot be written to, so the driver must not ask for that.
const READ_ONLY: u32 = sys::CU_MEMHOSTREGISTER_READ_ONLY;

pub struct Pinned {
    card: CUdevice,
    context: CUcontext,
    /// These two are null until they are made.
    stream: CUstream,
    host: *mut u8,
    /// One for each slot.
    marks: Vec<CUevent>,
    /// Each range that is pinned in place, with the tensors that keep it alive.
    in_place: Vec<(Range<*const u8>, Vec<Bytes>)>,
    /// Keeps the `bytes` bytes from `address` on alive.
    _ring: Handle,
    address: u64,
    bytes: usize,
}

impl Pinned {
    /// Nothing if the system will not pin that much.
    pub fn open(client: &Client, ring: &Handle, slots: usize) -> Option<Self> {
        let address = client.get_resource::<Server>(ring.clone()).ok()?.resource().ptr;
        // The ring was allocated in the order of CubeCL's stream.
        block_on(client.sync()).ok()?;
        let card = device::get(client.service_id().device.index_id.into()).ok()?;
        // SAFETY: `card` comes from the driver, and `drop` releases the context. It is CubeCL's too.
        let context = unsafe { primary_ctx::retain(card) }.ok()?;
        let (stream, host, bytes) = (null_mut(), null_mut(), ring.size_in_used() as usize);
        let mut this = Self {
            card,
            context,
            stream,
            host,
            marks: vec![],
            in_place: vec![],
            _ring: ring.clone(),
            address,
            bytes,
        };
        let made = within(context, || {
            this.stream = stream::create(stream::StreamKind::NonBlocking)?;
            for _ in 0..slots {
                this.marks.push(event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?);
            }
            // SAFETY: the driver gives that many bytes, which are zeroed before any slice shows them.
            unsafe {
                this.host = result::malloc_host(bytes, 0)?.cast();
                this.host.write_bytes(0, bytes);
            }
            Ok(())
        });
        made.ok().map(|()| this)
    }
}

/// Calls the driver in `context`, in a way that does not end another model's recording of a graph.
fn within<T>(context: CUcontext, work: impl FnOnce() -> Driven<T>) -> Result<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the context is retained, and the thread gets its own context and mode back.
    unsafe {
        sys::cuCtxPushCurrent_v2(context).result().map_err(failed)?;
        let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        let outcome = work();
        let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        sys::cuCtxPopCurrent_v2(&mut null_mut()).result().and(outcome).map_err(failed)
    }
}

impl Lane for Pinned {
    fn pinned(&mut self, bytes: Range<usize>) -> &mut [u8] {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        // SAFETY: they lie in the allocation, which only the bus reads besides.
        unsafe { std::slice::from_raw_parts_mut(self.host.add(bytes.start), bytes.len()) }
    }

    fn send(&mut self, bytes: Range<usize>) -> Result<()> {
        let (context, stream, to) = (self.context, self.stream, self.address + bytes.start as u64);
        let from = &*self.pinned(bytes);
        // SAFETY: both sides have those bytes, and `drop` waits for the copy before it frees either.
        within(context, || unsafe { result::memcpy_htod_async(to, from, stream) })
    }

    fn pin(&mut self, tensors: &[Bytes]) -> bool {
        let Some((first, last)) = tensors.first().zip(tensors.last()) else { return false };
        let range = first.as_ptr()..last.as_ptr_range().end;
        let (start, bytes) = (range.start.cast_mut().cast(), range.end.addr() - range.start.addr());
        // SAFETY: the driver only locks the pages, and fails if one is not mapped. `drop` unlocks them
        // before it lets go of the tensors.
        let lock = || unsafe { sys::cuMemHostRegister_v2(start, bytes, READ_ONLY).result() };
        let pinned = within(self.context, lock).is_ok();
        self.in_place.extend(pinned.then(|| (range, tensors.to_vec())));
        pinned
    }

    fn send_from(&mut self, from: &[u8], at: usize) -> Result<bool> {
        let own = from.as_ptr_range();
        if !self.in_place.iter().any(|(range, _)| range.start <= own.start && own.end <= range.end)
        {
            return Ok(false);
        }
        assert!(at + from.len() <= self.bytes);
        let (to, stream) = (self.address + at as u64, self.stream);
        // SAFETY: as in `send`.
        within(self.context, || unsafe { result::memcpy_htod_async(to, from, stream) })
            .map(|()| true)
    }

    fn mark(&mut self, slot: usize) -> Result<()> {
        // SAFETY: the event and the stream live as long as `self`, here and below.
        within(self.context, || unsafe { event::record(self.marks[slot], self.stream) })
    }

    fn has_arrived(&self, slot: usize, wait: bool) -> Result<bool> {
        let ask = if wait { event::synchronize } else { event::query };
        // SAFETY: see `mark`.
        within(self.context, || match unsafe { ask(self.marks[slot]) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            answer => answer.map(|()| true),
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: each was made by `open`, and is not used again. A lost device frees them itself.
        unsafe {
            let _ = within(self.context, || {
                if !self.stream.is_null() {
                    stream::synchronize(self.stream)?;
                    stream::destroy(self.stream)?;
                }
                for (range, _) in &self.in_place {
                    sys::cuMemHostUnregister(range.start.cast_mut().cast()).result()?;
                }
                self.marks.iter().try_for_each(|&mark| event::destroy(mark))?;
                if self.host.is_null() { Ok(()) } else { result::free_host(self.host.cast()) }
            });
            let _ = primary_ctx::release(self.card);
        }
    }
}
