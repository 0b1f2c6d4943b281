//! Starting a device.

use std::sync::{Mutex, Once, PoisonError};

use cuca_graph::Error;

use crate::device::Answer;

/// Gives the first panic's message. When CubeCL's device thread panics while it starts, the caller's
/// own panic says only that a channel closed.
pub fn catch_any_thread<T>(work: impl FnOnce() -> T) -> Answer<T> {
    static FIRST: Mutex<Option<String>> = Mutex::new(None);
    static HOOK: Once = Once::new();
    let first = || FIRST.lock().unwrap_or_else(PoisonError::into_inner);
    HOOK.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            first().get_or_insert_with(|| panic.payload_as_str().unwrap_or("a panic").into());
            previous(panic);
        }));
    });
    first().take();
    Error::catch(Error::Device, || Ok(work()))
        .map_err(|own| first().take().unwrap_or_else(|| own.to_string()))
}

/// CubeCL 0.11.4 writes invalid SPIR-V for shared memory where a driver does not list explicit
/// layouts. Older releases of Mesa's software driver do not, but they accept them.
#[cfg(feature = "vulkan")]
pub fn declare_shared_memory_explicitly(client: &cubecl::prelude::Client) {
    use cubecl::wgpu::{AutoCompiler, WgpuServer};
    use cubecl_common::device_handle::DeviceHandle;

    let server = DeviceHandle::<WgpuServer<AutoCompiler>>::new(client.service_id().device);
    server.submit(|server| server.compilation_options.vulkan.supports_explicit_smem = true);
    server.flush_queue();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_the_device_thread_is_reported_by_its_own_message_each_time() {
        for cause in ["no memory", "no driver"] {
            let start = || std::thread::spawn(move || panic!("{cause}")).join().expect("closed");
            assert_eq!(catch_any_thread::<()>(start).unwrap_err(), cause);
        }
    }
}
