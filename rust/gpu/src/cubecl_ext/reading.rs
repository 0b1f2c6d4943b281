//! A read that is queued now and awaited later.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::{Handle, ServerError};

pub type Reading = Pin<Box<dyn Future<Output = Result<Vec<Bytes>, ServerError>> + Send>>;

/// Queues the copies now, and leaves the wait to whoever polls next. The future that CubeCL gives
/// borrows its client, and on CUDA blocks at its first poll.
pub fn start_reading(client: Client, handles: Vec<Handle>) -> Reading {
    let mut reading: Reading = Box::pin(async move {
        let (copies, mut paused) = (client.read_async(handles), false);
        poll_fn(
            |_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
        copies.await
    });
    let _ = reading.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    reading
}
