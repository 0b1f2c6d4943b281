//! Finds a model's kernels by warming it up on an idle device, and has them compiled side by side
//! while its weights go up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};

use cubecl::CubeKernel;
use cubecl::device::DeviceId;
use cubecl::prelude::Client;
use cubecl_common::device::ServiceId;
use cubecl_environment::stream::StreamId;
use cuca_graph::{Graph, Limits, Result};

use super::capture::warm_up;
use super::resident::Resident;
use crate::cubecl_ext::compilers::Compile;
use crate::cubecl_ext::idle::{self, Event};
use crate::cubecl_ext::waiting::block_on;
use crate::device::hardware::Hardware;
use crate::device::memory::Memory;
use crate::ops::sample::Sampler;
use crate::weights::offload::Hosting;

const DEVICE_TYPE: u16 = 30;

/// Compiles while `load` runs, and gives it a test of whether that has ended. Whatever goes wrong
/// here is left for `load` to meet and report.
pub fn compiling<T>(
    (client, compile): (&Client, Compile),
    description: (Graph, &Hosting, Limits, Hardware),
    load: impl FnOnce(&dyn Fn() -> bool) -> T,
) -> T {
    let (stop, stream) = (AtomicBool::new(false), StreamId::current());
    let compile = || kernels(client, description).map(|all| compile(client, all, &stop));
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
    (graph, hosting, limits, hardware): (Graph, &Hosting, Limits, Hardware),
) -> Result<Vec<Box<dyn CubeKernel>>> {
    // Each real device has its idle twin, which serves one load at a time.
    static TWINS: Mutex<Vec<ServiceId>> = Mutex::new(Vec::new());
    let mut twins = TWINS.lock().unwrap_or_else(PoisonError::into_inner);
    let index = twins.iter().position(|known| *known == real.service_id()).unwrap_or_else(|| {
        twins.push(real.service_id());
        twins.len() - 1
    });
    let (sender, found) = mpsc::channel();
    let client = idle::client(
        DeviceId::new(DEVICE_TYPE, index as u16),
        real.name(),
        (real.properties().clone(), real.target_properties().clone()),
        Box::new(move |event| {
            if let Event::Kernel(kernel, _) = event {
                drop(sender.send(kernel));
            }
        }),
    );
    let memory = Memory { client, largest_buffer: hardware.largest_buffer };
    let model = Resident::load(graph, hosting, limits, hardware, memory, |_| Ok(()))?;
    Sampler::new(None).warm_up(&model)?;
    warm_up(&model, &|_, _, _| Ok(()), || true)?;
    let _ = block_on(model.memory.client.sync());
    Ok(found.try_iter().collect())
}
