//! Waits for a device, and does not wait for ever on one that is lost.
//!
//! wgpu reports a lost device by panicking in the thread that polls it. That is CubeCL's own thread,
//! after whose death no read completes. So a long wait polls too, and takes that panic here, where
//! the session turns it into an error.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use cubecl::prelude::Client;
use cubecl::server::ServerError;

const PATIENCE: Duration = Duration::from_millis(500);

/// Polls one device.
pub type Probe = Arc<dyn Fn() + Send + Sync>;

thread_local! {
    static PROBES: RefCell<Vec<Probe>> = RefCell::default();
}

/// Has this thread's long waits call `probe`.
#[cfg(any(feature = "vulkan", feature = "metal", test))]
pub fn watch(probe: &Probe) {
    PROBES.with_borrow_mut(|probes| {
        if !probes.iter().any(|known| Arc::ptr_eq(known, probe)) {
            probes.push(probe.clone());
        }
    });
}

/// Runs `work` on CubeCL's thread for the device, where a launch or a read wakes no other thread.
/// Other users of the device wait meanwhile.
///
/// # Safety
///
/// `work` need not be `Send`, since this thread sleeps until it is done. But it must use nothing
/// that is tied to this thread, such as a lock's guard.
pub unsafe fn on_device_thread<T: Send + 'static>(
    client: &Client,
    work: impl FnOnce() -> T,
) -> Result<T, ServerError> {
    struct Lent<F>(F);
    // SAFETY: by this function's contract.
    unsafe impl<F> Send for Lent<F> {}
    let (lent, probes) = (Lent(work), PROBES.with_borrow(Vec::clone));
    client.exclusive(move || {
        PROBES.set(probes);
        ({ lent }.0)()
    })
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    let start = Instant::now();
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        if start.elapsed() >= PATIENCE {
            PROBES.with_borrow(|probes| probes.iter().for_each(|probe| probe()));
        }
        thread::park_timeout(PATIENCE);
    }
}

#[cfg(test)]
mod tests {
    use cuca_graph::Error;

    #[test]
    fn a_lost_device_ends_a_wait_that_nothing_else_would() {
        super::watch(&(std::sync::Arc::new(|| -> () { panic!("the device is lost") }) as _));
        assert_eq!(super::block_on(async { 7 }), 7);
        let waited = Error::catch(Error::Device, || super::block_on(std::future::pending()));
        assert!(matches!(waited, Err::<(), _>(Error::Device(why)) if why.contains("is lost")));
    }
}
