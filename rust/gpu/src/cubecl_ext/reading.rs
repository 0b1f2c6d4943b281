//! A read that is queued now and awaited later.

use std::future::{Future, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::{Handle, ServerError};

use super::waiting::block_on;

type Copied = Result<Vec<Bytes>, ServerError>;

/// Dropping it waits for the copies. On Vulkan and Metal, CubeCL 0.11.4 would otherwise pool a buffer
/// that is still mapped, and a later read on that stream, even another model's, would fail.
pub struct Reading(Option<Pin<Box<dyn Future<Output = Copied> + Send>>>);

impl Future for Reading {
    type Output = Copied;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Copied> {
        let mut copies = self.0.take().expect("a read is awaited once");
        let polled = copies.as_mut().poll(context);
        self.0 = polled.is_pending().then_some(copies);
        polled
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if let Some(copies) = self.0.take().filter(|_| !std::thread::panicking()) {
            // A lost device ends the wait by a panic, and has no later reads.
            let _ = catch_unwind(AssertUnwindSafe(|| block_on(copies)));
        }
    }
}

/// Queues the copies now, and leaves the wait to whoever polls next. The future that CubeCL gives
/// borrows its client, and on CUDA blocks at its first poll.
pub fn start_reading(client: Client, handles: Vec<Handle>) -> Reading {
    let mut reading = Box::pin(async move {
        let (copies, mut paused) = (client.read_async(handles), false);
        poll_fn(
            |_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
        copies.await
    });
    let _ = reading.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    Reading(Some(reading))
}
