//! Sums by NCCL's all-reduce, on each backend's own stream.
//!
//! cudarc has bindings, but does not look for the library under `libnccl.so.2`, which is the only
//! name that PyPI's package and NVIDIA's runtime packages give it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use cubecl::server::Handle;
use cuca_graph::{Error, Member, Result};
use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::{Way, agreed};
use crate::cubecl_ext::raw_stream::{RawStream, address};
use crate::device::memory::Memory;

/// `ncclFloat32` and `ncclSum`.
const FLOATS: c_int = 7;
const SUM: c_int = 0;

/// An `ncclComm_t`, as a number that can go to another thread.
type Communicator = usize;
type AllReduce =
    unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, usize, CUstream) -> c_int;

struct Api {
    init_all: unsafe extern "C" fn(*mut Communicator, c_int, *const c_int) -> c_int,
    all_reduce: AllReduce,
    abort: unsafe extern "C" fn(Communicator) -> c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

// SAFETY: NVIDIA's initialisers are sound, and the signatures are those of `nccl.h`.
static API: LazyLock<Option<Api>> = LazyLock::new(|| unsafe {
    let library = Library::new("libnccl.so.2").ok()?;
    Some(Api {
        init_all: *library.get("ncclCommInitAll").ok()?,
        all_reduce: *library.get("ncclAllReduce").ok()?,
        abort: *library.get("ncclCommAbort").ok()?,
        explain: *library.get("ncclGetErrorString").ok()?,
        _library: library,
    })
});

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any status.
        let why = unsafe { CStr::from_ptr((self.explain)(status)) };
        Err(Error::Device(format!("NCCL answered: {}", why.to_string_lossy())))
    }

    /// One for each of these cards.
    fn connect(&self, cards: &[c_int]) -> Result<Vec<Communicator>> {
        let mut all = vec![0; cards.len()];
        // SAFETY: both arrays have that many elements.
        self.check(unsafe { (self.init_all)(all.as_mut_ptr(), cards.len() as _, cards.as_ptr()) })?;
        Ok(all)
    }
}

pub struct Nccl {
    api: &'static Api,
    communicator: Communicator,
    stream: RawStream,
}

impl Nccl {
    /// NCCL itself refuses a card that is listed twice.
    pub fn open(memory: &Memory, member: &Member) -> Result<Self> {
        let absent = || Error::Device("libnccl.so.2 was not found".into());
        let api = API.as_ref().ok_or_else(absent)?;
        let stream = agreed(member, RawStream::of(&memory.client))?;
        let cards = member.gather(c_int::from(memory.client.service_id().device.index_id))?;
        let cards: Vec<_> = cards.iter().map(|card| **card).collect();
        // One member connects them all, so that none waits for another that could not.
        let connected = member.gather((member.rank == 0).then(|| api.connect(&cards)))?;
        let all = Option::clone(&connected[0]).expect("the first member has connected them")?;
        Ok(Self { api, communicator: all[member.rank], stream })
    }
}

impl Way for Nccl {
    fn sum(&mut self, memory: &Memory, member: &Member, floats: &Handle) -> Result<()> {
        let at = address(&memory.client, floats)? as *mut c_void;
        let count = floats.size_in_used() as usize / 4;
        self.stream.enter()?;
        // NCCL's kernel would wait for ever for a member that has failed.
        member.gather(())?;
        // SAFETY: the buffer has `count` floats, and the model keeps it until its stream is idle.
        self.api.check(unsafe {
            (self.api.all_reduce)(at, at, count, FLOATS, SUM, self.communicator, self.stream.raw())
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: nothing uses the communicator after this, which also ends its unfinished sums.
        unsafe { (self.api.abort)(self.communicator) };
    }
}
