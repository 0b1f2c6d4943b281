//! A CubeCL device that holds and runs nothing, and hands on each kernel launched on it.
//!
//! Every read gives zeros.

use std::collections::HashSet;
use std::sync::Arc;

use cubecl::bytes::Bytes;
use cubecl::device::DeviceId;
use cubecl::future::DynFut;
use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::prelude::{Client, CubeCount};
use cubecl::profile::ProfileDuration;
use cubecl::{CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::id::{GraphId, KernelId};
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_server::server::*;
use cubecl_server::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};

pub enum Event {
    /// The first launch of a kernel, and the number of its buffers.
    Kernel(Box<dyn CubeKernel>, usize),
    /// A flush or a wait, after so many launches.
    Submitted(usize),
}

pub type Receiver = Box<dyn FnMut(Event) + Send>;

/// A device that looks like one of `runtime`. CubeCL keeps it for good under `device`, whose type
/// none of its own runtimes may have. From now on `receiver` gets its events.
pub fn client(
    device: DeviceId,
    runtime: &'static str,
    (properties, target): (DeviceProperties, TargetProperties),
    receiver: Receiver,
) -> Client {
    let layout = ContiguousMemoryLayoutPolicy::new(properties.memory.alignment as usize);
    let service = ServiceId::of::<Idle>(device);
    let (utilities, _) =
        ServerUtilities::init(service, runtime, properties, target, Arc::default(), layout);
    let server = Idle {
        utilities: Arc::new(utilities),
        seen: HashSet::new(),
        launches: 0,
        receiver: Box::new(drop),
    };
    let client = Client::try_init(device, server).unwrap_or_else(|_| Client::load::<Idle>(device));
    DeviceHandle::<Idle>::new(device).submit(|server| {
        server.seen.clear();
        server.receiver = receiver;
    });
    client
}

struct Idle {
    utilities: Arc<ServerUtilities>,
    seen: HashSet<KernelId>,
    launches: usize,
    receiver: Receiver,
}

type Outcome<T = ()> = Result<T, ServerError>;

impl DeviceService for Idle {
    fn init(_: DeviceId) -> Self {
        unreachable!("`client` registers each one")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl Server for Idle {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.launches += 1;
        if self.seen.insert(kernel.id()) {
            (self.receiver)(Event::Kernel(kernel, arguments.resources.len()));
        }
    }

    fn read(&mut self, parts: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Outcome<Vec<Bytes>>> {
        let zeros = |part: &CopyDescriptor| vec![0; part.shape.num_elements() * part.elem_size];
        Box::pin(std::future::ready(Ok(parts
            .iter()
            .map(zeros)
            .map(Bytes::from_bytes_vec)
            .collect())))
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Outcome {
        Ok(())
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, stream: StreamId) -> DynFut<Outcome> {
        Box::pin(std::future::ready(self.flush(stream)))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Outcome {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Outcome {
        (self.receiver)(Event::Submitted(std::mem::take(&mut self.launches)));
        Ok(())
    }

    fn begin_capture(&mut self, _: StreamId) -> Outcome {
        Ok(())
    }

    fn end_capture(&mut self, _: StreamId) -> Outcome<GraphId> {
        Ok(GraphId::new())
    }

    fn replay(&mut self, _: GraphId, _: StreamId) -> Outcome {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Outcome {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Outcome<ProfilingToken> {
        Err(unsupported().into())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("no profile starts")
    }
}

impl ServerCommunication for Idle {}

impl ServerStorage for Idle {
    type Storage = NoStorage;

    fn get_resource(&mut self, _: BufferBinding, _: StreamId) -> Outcome<ManagedResource<()>> {
        Err(unsupported().into())
    }
}

impl std::fmt::Debug for Idle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.utilities.name)
    }
}

fn unsupported() -> IoError {
    IoError::UnsupportedIoOperation { backtrace: Default::default() }
}

/// CubeCL asks each server for a type of storage.
enum NoStorage {}

impl ComputeStorage for NoStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        match *self {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        match *self {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match *self {}
    }

    fn dealloc(&mut self, _: StorageId) {}

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        match *self {}
    }
}
