//! Compiles CUDA kernels on many cores.
//!
//! A CubeCL server compiles one kernel at a time. So each worker has a server of its own, and what
//! it compiles reaches the real one through CubeCL's store of kernels and the driver's cache.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use cubecl::CubeKernel;
use cubecl::prelude::{Client, CubeCount};
use cubecl_common::device::DeviceService;
use cubecl_environment::stream::StreamId;
use cubecl_server::compiler::{KernelCacheKey, build_id_hash, compilation_store, store_compiled};
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::server::{KernelArguments, Server as _};

use crate::device::RECORDING;
use crate::device::cuda::Server;

/// Each takes about 100 MiB while it compiles.
const WORKERS: usize = 12;

/// Compiles those of `kernels` that no earlier call has, until `stop` is set. A kernel that fails
/// here fails again when it is launched, which reports it.
pub fn compile(client: &Client, mut kernels: Vec<Box<dyn CubeKernel>>, stop: &AtomicBool) {
    let card = &client.properties().identity.fingerprint;
    let Some(mut known) = compilation_store::<KernelCacheKey, bool>("cuda-compiled", card) else {
        return;
    };
    let key = |kernel: &dyn CubeKernel| KernelCacheKey::new(&kernel.id(), build_id_hash());
    kernels.retain(|kernel| known.remove(&key(&**kernel)).is_none());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (workers, device) = (cores.min(WORKERS).min(kernels.len()), client.service_id().device);
    let (queue, stream) = (Mutex::new(kernels.into_iter()), StreamId::current());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let _unrecorded = RECORDING.read().unwrap_or_else(PoisonError::into_inner);
        let (mut server, mut done) = (Server::init(device), vec![]);
        while let Some(kernel) = next().filter(|_| !stop.load(Ordering::Relaxed)) {
            done.push(key(&*kernel));
            let (none, arguments) = (CubeCount::Static(0, 0, 0), KernelArguments::default());
            // SAFETY: a skipped launch only compiles.
            unsafe { server.launch(kernel, none, arguments, stream, LaunchMode::Skip) };
        }
        done
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        for key in workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()) {
            store_compiled(&mut known, key, true);
        }
    });
    if workers > 0 {
        release_heap();
    }
}

/// glibc keeps what each thread's compiler has freed.
fn release_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature, and the call only gives free pages back.
        unsafe extern "C" {
            safe fn malloc_trim(spare: usize) -> i32;
        }
        malloc_trim(0);
    }
}
