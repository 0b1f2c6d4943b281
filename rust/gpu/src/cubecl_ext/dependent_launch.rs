//! Programmatic dependent launch for the graphs that CubeCL records on Hopper and later cards.
//!
//! CubeCL orders a graph's kernels strictly. While it still records, we change each edge to one
//! that lets the later kernel start early; that kernel then waits in `await_previous`.

use std::ptr::null_mut;

use cubecl::prelude::Client;
use cubecl_common::device_handle::DeviceHandle;
use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{
    self, CUgraph, CUgraphDependencyType, CUgraphEdgeData, CUstream, CUstreamCaptureStatus,
};

use crate::device::Answer;
use crate::device::cuda::{Server, is_cuda};

/// CUDA 12.3 brought edges with data.
const OLDEST_DRIVER: i32 = 12030;

/// From the port that `griddepcontrol.launch_dependents` triggers.
const EARLY: CUgraphEdgeData = CUgraphEdgeData {
    from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
    to_port: 0,
    type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
    reserved: [0; 5],
};

/// Changes the graph that `client` is recording, which must be the only one on its device.
pub fn overlap_kernels(client: &Client) -> Answer<()> {
    if !is_cuda(client) || !client.features().cube_cluster {
        return Ok(());
    }
    let mut driver = 0;
    // SAFETY: it writes one integer.
    let _ = unsafe { sys::cuDriverGetVersion(&mut driver) };
    if driver < OLDEST_DRIVER {
        return Ok(());
    }
    let change = |server: &mut Server| {
        let graph = streams(&format!("{server:?}")).find_map(recorded_graph);
        let graph = graph.ok_or("CubeCL shows no stream that is recording")?;
        loosen_edges(graph).map_err(|error| format!("a graph's edges cannot be changed: {error}"))
    };
    let device = DeviceHandle::<Server>::new(client.service_id().device);
    device.submit_blocking(change).map_err(|error| format!("{error:?}"))?
}

/// CubeCL 0.11.4 has no accessor for the driver's streams: only its server's debug text shows them.
pub(super) fn streams(server: &str) -> impl Iterator<Item = CUstream> {
    server.split("stream: Stream { sys: 0x").skip(1).filter_map(|rest| {
        let address = usize::from_str_radix(rest.split(',').next()?, 16).ok()?;
        Some(std::ptr::with_exposed_provenance_mut(address))
    })
}

pub(super) fn recorded_graph(stream: CUstream) -> Option<CUgraph> {
    let (mut status, mut graph) =
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut());
    // SAFETY: the server, which we hold, owns the stream. The outputs left null are optional.
    let asked = unsafe {
        let (id, last, edges, count) = (null_mut(), null_mut(), null_mut(), null_mut());
        sys::cuStreamGetCaptureInfo_v3(stream, &mut status, id, &mut graph, last, edges, count)
    };
    let recording = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    (asked.result().is_ok() && recording).then_some(graph)
}

/// A recording holds nothing but kernels, so each of its edges can be of this kind.
fn loosen_edges(graph: CUgraph) -> Result<(), DriverError> {
    let mut count = 0;
    // SAFETY: the graph lives until its recording ends, and each array has `count` elements.
    unsafe {
        sys::cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), &mut count).result()?;
        if count == 0 {
            return Ok(());
        }
        let (mut from, mut to) = (vec![null_mut(); count], vec![null_mut(); count]);
        let (from, to, early) = (from.as_mut_ptr(), to.as_mut_ptr(), vec![EARLY; count]);
        sys::cuGraphGetEdges_v2(graph, from, to, null_mut(), &mut count).result()?;
        sys::cuGraphRemoveDependencies_v2(graph, from, to, null_mut(), count).result()?;
        sys::cuGraphAddDependencies_v2(graph, from, to, early.as_ptr(), count).result()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn streams_are_read_from_the_debug_text() {
        let text = "[Slot { stream: Stream { sys: 0x55d0c0de, pool: 0x1 } }, None, \
                    Slot { stream: Stream { sys: 0x7f00, pool: 0x2 } }]";
        let found: Vec<_> = super::streams(text).map(|stream| stream.addr()).collect();
        assert_eq!(found, [0x55d0_c0de, 0x7f00]);
    }
}
