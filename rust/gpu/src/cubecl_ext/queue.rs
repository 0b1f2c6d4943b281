//! Starts a Vulkan or Metal device, and keeps hold of its queue.

use std::sync::{Arc, Mutex, PoisonError};

use cubecl::device::WgpuDevice;
use cubecl::wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuSetup, try_init_setup};

use super::waiting::{Probe, watch};
use crate::device::{Answer, SUBMITTED_LAUNCHES, Waiter};

static STARTED: Mutex<Vec<(WgpuDevice, WgpuSetup, Probe)>> = Mutex::new(Vec::new());

/// CubeCL's own polling thread waits for the newest submission, so a read would end only with the
/// step that was queued behind it. The waiter that this gives waits for no more than it must.
pub fn start(device: &WgpuDevice) -> Answer<Waiter> {
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    let known = started.iter().find(|(known, ..)| known == device).cloned();
    let (_, setup, probe) = match known {
        Some(known) => known,
        None => {
            let setup = RuntimeOptions::with_tasks_max(Some(SUBMITTED_LAUNCHES))
                .and_then(|options| try_init_setup::<AutoGraphicsApi>(device, options))
                .map_err(|error| error.to_string())?;
            let polled = setup.device.clone();
            // Not a wait with a timeout: wgpu 30 panics if another thread sees that work end first.
            let probe: Probe = Arc::new(move || drop(polled.poll(wgpu::PollType::Poll)));
            started.push((device.clone(), setup.clone(), probe.clone()));
            (device.clone(), setup, probe)
        }
    };
    watch(&probe);
    Ok(Box::new(move || {
        let (submission_index, device) = (Some(setup.queue.submit([])), setup.device.clone());
        // A failure shows in the read that this waits for.
        Box::new(move || {
            drop(device.poll(wgpu::PollType::Wait { submission_index, timeout: None }))
        })
    }))
}

/// Another server on the Vulkan device behind `client`, which compiles kernels just as that one does.
#[cfg(feature = "vulkan")]
pub fn twin(client: &cubecl::prelude::Client) -> Option<impl cubecl_server::server::Server> {
    use cubecl::wgpu::{AutoCompiler, WgpuServer};
    use cubecl_common::device::Device;
    use cubecl_common::device_handle::DeviceHandle;
    use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
    use cubecl_server::server::ServerUtilities;

    let (service, properties) = (client.service_id(), client.properties());
    let setup = setup(|device| device.to_id() == service.device)?;
    let real = DeviceHandle::<WgpuServer<AutoCompiler>>::new(service.device);
    let options = real.submit_blocking(|server| server.compilation_options).ok()?;
    let (utilities, captures) = ServerUtilities::init(
        service,
        client.name(),
        properties.clone(),
        client.target_properties().clone(),
        Arc::default(),
        ContiguousMemoryLayoutPolicy::new(properties.memory.alignment as usize),
    );
    Some(WgpuServer::<AutoCompiler>::new(
        properties.memory.clone(),
        Default::default(),
        options,
        setup.device,
        setup.queue,
        SUBMITTED_LAUNCHES,
        setup.backend,
        cubecl::profile::TimingMethod::System,
        utilities,
        captures,
    ))
}

/// See `metal_options`.
#[cfg(all(feature = "metal", target_vendor = "apple"))]
pub fn set_metal_options(device: &WgpuDevice, client: &cubecl::prelude::Client) -> Answer<()> {
    let adapter = setup(|known| known == device).ok_or("has not started")?.adapter;
    let adopt = move || {
        // SAFETY: only the device's class is looked at, and `adapter` keeps it alive.
        if let Some(hal) = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() } {
            super::metal_options::adopt_this_thread(hal.raw_device().as_ref());
        }
    };
    client.exclusive(adopt).map_err(|error| error.to_string())
}

#[cfg(any(feature = "vulkan", target_vendor = "apple"))]
fn setup(wanted: impl Fn(&WgpuDevice) -> bool) -> Option<WgpuSetup> {
    let started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    started.iter().find(|(device, ..)| wanted(device)).map(|(_, setup, _)| setup.clone())
}
