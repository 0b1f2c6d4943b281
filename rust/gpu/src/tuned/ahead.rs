//! Finds a model's kernels by rehearsing it on an idle device, and has them compiled side by side
//! while its weights go up. On CUDA only, where compiling is slowest.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};

use cubecl::CubeKernel;
use cubecl::device::DeviceId;
use cubecl::prelude::Client;
use cubecl_environment::stream::StreamId;
use cuca_graph::{Graph, Limits, Result};

use super::hardware::Hardware;
use super::memory::Memory;
use super::offload::Seat;
use super::replay::rehearse;
use super::resident::Resident;
use super::sampler::Sampler;
use crate::drivers::compilers;
use crate::idle;
use crate::waiting::block_on;

const DEVICE_TYPE: u16 = 30;

/// Compiles while `load` runs, and gives it a test of whether that has ended. Whatever goes wrong
/// here is left for `load` to meet and report.
pub fn compiling<T>(
    client: &Client,
    model: (Graph, &[Seat], Limits, Hardware),
    load: impl FnOnce(&dyn Fn() -> bool) -> T,
) -> T {
    let (stop, stream) = (AtomicBool::new(false), StreamId::current());
    let compile = || kernels(client, model).map(|all| compilers::compile(client, all, &stop));
    std::thread::scope(|scope| {
        let compiler = scope.spawn(|| stream.executes(compile));
        let loaded = load(&|| compiler.is_finished());
        stop.store(true, Ordering::Relaxed);
        drop(compiler.join());
        loaded
    })
}

fn kernels(
    real: &Client,
    (graph, seats, limits, hardware): (Graph, &[Seat], Limits, Hardware),
) -> Result<Vec<Box<dyn CubeKernel>>> {
    static IN_USE: Mutex<()> = Mutex::new(());
    let _alone = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
    let (sender, found) = mpsc::channel();
    let client = idle::client(
        DeviceId::new(DEVICE_TYPE, real.service_id().device.index_id),
        real.name(),
        (real.properties().clone(), real.target_properties().clone()),
        Box::new(move |kernel, _| drop(sender.send(kernel))),
    );
    let memory = Memory { client, largest_buffer: hardware.largest_buffer };
    let on = Resident::load(graph, seats, limits, hardware, memory, |_| Ok(()))?;
    Sampler::new(None).warm_up(&on)?;
    rehearse(&on, &|_, _, _| Ok(()), || true)?;
    let _ = block_on(on.memory.client.sync());
    Ok(found.try_iter().collect())
}
