//! Keeps CubeCL's cache of launch arguments from overwriting live entries.

use cuca_graph::Result;

use crate::device::SUBMITTED_LAUNCHES;
use crate::device::memory::failed;
use crate::exec::resident::Resident;
use crate::ops::copy_quads;

/// Call after recording, on Vulkan and Metal, before any launch that is not replayed.
///
/// CubeCL 0.11.4 keeps launches' scalars in a cache of 512 buffers, and a graph pins those that it
/// uses. With few left unpinned, one is evicted and overwritten while a launch that reads it still
/// waits for its submission: that launch computes garbage, or never ends. The cache may outgrow its
/// limit during a capture, so an abandoned one adds more spare entries than a submission can use.
pub fn add_spare_scalars(model: &Resident) -> Result<()> {
    let client = &model.memory.client;
    if !client.name().starts_with("wgpu") {
        return Ok(());
    }
    client.graph_prepare().map_err(failed)?;
    for spare in 0..2 * SUBMITTED_LAUNCHES {
        // SAFETY: it copies nothing.
        unsafe { copy_quads(client, &model.nothing, spare, 0, 0) };
    }
    // To stop a capture that never started is an error, and the only way to abandon it.
    drop(client.stop_capture());
    Ok(())
}
