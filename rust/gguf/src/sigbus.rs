//! Keeps the process alive when a mapped file is cut short, or its disk goes away.
//!
//! Reading such a page raises SIGBUS, on whichever thread. The handler puts zeros in the place of the
//! whole map, notes that it did, and lets the read go on. Any other SIGBUS goes to whoever handled
//! it before. A handler can neither lock nor allocate, so the ranges are in a list that only grows.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

/// One map's addresses. It is used again once its guard is dropped.
#[derive(Default)]
struct Entry {
    taken: AtomicBool,
    /// 0 while there is no map. It is set after `len`, and cleared before the map goes.
    start: AtomicUsize,
    len: AtomicUsize,
    faulted: AtomicBool,
    next: OnceLock<Box<Entry>>,
}

static FIRST: OnceLock<Box<Entry>> = OnceLock::new();
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Guards one map, and must be dropped before it.
pub struct Guard(&'static Entry);

impl Guard {
    pub fn new(map: &[u8]) -> Self {
        PREVIOUS.get_or_init(install);
        let mut entry: &'static Entry = FIRST.get_or_init(Box::default);
        while entry.taken.swap(true, SeqCst) {
            entry = entry.next.get_or_init(Box::default);
        }
        entry.faulted.store(false, SeqCst);
        entry.len.store(map.len(), SeqCst);
        entry.start.store(map.as_ptr().expose_provenance(), SeqCst);
        Self(entry)
    }

    /// Whether the map holds zeros now.
    pub fn has_faulted(&self) -> bool {
        self.0.faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.taken.store(false, SeqCst);
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Gives the action that was in force.
fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and `handle` has the signature that SA_SIGINFO asks for.
    unsafe {
        let [mut ours, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        ours.sa_sigaction = handle as Handler as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut previous);
        previous
    }
}

/// Whether `address` is in a guarded map, which then holds zeros.
fn replace_map(address: usize) -> bool {
    std::iter::successors(FIRST.get(), |entry| entry.next.get()).any(|entry| {
        let (start, len) = (entry.start.load(SeqCst), entry.len.load(SeqCst));
        // Read twice, in case the entry was passing to another map.
        if start == 0
            || !(start..start + len).contains(&address)
            || entry.start.load(SeqCst) != start
        {
            return false;
        }
        entry.faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        let start = ptr::with_exposed_provenance_mut(start);
        // SAFETY: the range is exactly a map of ours, which the faulting thread still borrows. It
        // stays readable, and its owner unmaps the new pages as it would have the old.
        unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    })
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: under SA_SIGINFO the system passes a valid `info`. It has an address if it is of a
    // fault, which a positive code says.
    if unsafe { (*info).si_code > 0 && replace_map((*info).si_addr().addr()) } {
        return;
    }
    let special = [libc::SIG_DFL, libc::SIG_IGN];
    // SAFETY: an action's flags say which of the two signatures its handler has. `signal` and
    // `raise` may be called in a handler; the signal is blocked here, and ends the process on return.
    unsafe {
        match PREVIOUS.get().filter(|action| !special.contains(&action.sa_sigaction)) {
            Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(action.sa_sigaction)(signal, info, context);
            }
            Some(action) => {
                mem::transmute::<usize, extern "C" fn(c_int)>(action.sa_sigaction)(signal)
            }
            None => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
}
