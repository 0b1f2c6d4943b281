//! A stand-in device that runs nothing, and writes out the source of each kernel launched on it.
//!
//! It takes the kernels for a card that we do not have through CubeCL's code generator, and checks
//! them against that card's limits. Tests reach it as the device `source:CARD`, which no
//! `LocalDevice` names. Every read gives zeros.

mod cards;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::bytes::Bytes;
use cubecl::device::DeviceId;
use cubecl::future::DynFut;
use cubecl::prelude::{Client, CubeCount};
use cubecl::profile::ProfileDuration;
use cubecl::{Compiler, CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_cpp::shared::CppCompiler;
use cubecl_cpp::target::{Cuda, Hip, Metal, Target};
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::id::{GraphId, KernelId};
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_server::server::*;
use cubecl_server::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};
use cuca_graph::Error;

use cards::{Card, NAMES};

/// A type of device that none of CubeCL's runtimes has.
const DEVICE_TYPE: u16 = 31;

static FOLDER: Mutex<PathBuf> = Mutex::new(PathBuf::new());

/// Each kernel is written to `folder` once a process, as `NAME.EXTENSION`, or as `NAME.error`.
pub fn client(card: &str, folder: Option<&Path>) -> cuca_graph::Result<Client> {
    let (Some(index), Some(folder)) = (NAMES.iter().position(|&name| name == card), folder) else {
        return Err(Error::Config(format!("`source:` needs one of {NAMES:?}, and a cache_dir")));
    };
    crate::cache::configure();
    *FOLDER.lock().unwrap_or_else(PoisonError::into_inner) = folder.into();
    Ok(Client::load::<Writer>(DeviceId::new(DEVICE_TYPE, index as u16)))
}

struct Writer {
    card: Card,
    utilities: Arc<ServerUtilities>,
    seen: HashSet<KernelId>,
}

type Outcome<T = ()> = Result<T, ServerError>;

impl Writer {
    fn generate(&self, kernel: &dyn CubeKernel, bindings: usize) -> cuca_graph::Result<String> {
        let Card { language, properties, options, .. } = &self.card;
        if let Some(written_by_hand) = kernel.source() {
            return Ok(written_by_hand.source);
        }
        let code = match language {
            Target::Metal => CppCompiler::<Metal>::default().compile(kernel.define(), options),
            Target::Hip => CppCompiler::<Hip>::default().compile(kernel.define(), options),
            Target::Cuda => CppCompiler::<Cuda>::default().compile(kernel.define(), options),
        };
        let code = code.map_err(|error| Error::Device(error.to_string()))?;
        let (units, most) = (kernel.id().cube_dim.num_elems(), &properties.hardware);
        let needs = [
            ("bytes of shared memory", code.shared_memory_size, most.max_shared_memory_size),
            ("units", units as usize, most.max_units_per_cube as usize),
            ("buffers", bindings, most.max_bindings as usize),
        ];
        match needs.iter().find(|(_, needed, most)| needed > most) {
            Some((what, needed, most)) => Err(Error::Device(format!("{needed} {what}, of {most}"))),
            None => Ok(code.source),
        }
    }
}

impl DeviceService for Writer {
    fn init(device: DeviceId) -> Self {
        let card = Card::named(NAMES[usize::from(device.index_id)]);
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(device),
            card.runtime,
            card.properties.clone(),
            card.target.clone(),
            Arc::default(),
            ContiguousMemoryLayoutPolicy::new(card.properties.memory.alignment as usize),
        );
        Self { card, utilities: Arc::new(utilities), seen: HashSet::new() }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl Server for Writer {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        let id = kernel.id();
        if !self.seen.insert(id.clone()) {
            return;
        }
        let source =
            Error::catch(Error::Device, || self.generate(&*kernel, arguments.resources.len()));
        let (extension, text) = match (source, self.card.language) {
            (Ok(source), Target::Metal) => ("metal", source),
            (Ok(source), Target::Hip) => ("hip", source),
            (Ok(source), Target::Cuda) => ("cu", source),
            (Err(error), _) => ("error", format!("{error}\n{}", id.stable_format())),
        };
        let path = kernel.name().split('<').next().unwrap_or_default();
        let name = path.rsplit("::").next().unwrap_or_default();
        let file = format!("{name}-{:08x}.{extension}", id.stable_hash() as u32);
        let folder = FOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = std::fs::write(folder.join(file), text);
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

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Outcome> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Outcome {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Outcome {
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

impl ServerCommunication for Writer {}

impl ServerStorage for Writer {
    type Storage = NoStorage;

    fn get_resource(&mut self, _: BufferBinding, _: StreamId) -> Outcome<ManagedResource<()>> {
        Err(unsupported().into())
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.card.runtime)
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
