//! Starts a Vulkan or Metal device, and keeps hold of its queue.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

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
            let probe: Probe = Arc::new(move || {
                let timeout = Some(Duration::from_millis(1));
                drop(polled.poll(wgpu::PollType::Wait { submission_index: None, timeout }));
            });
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
