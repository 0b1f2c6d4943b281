//! NVIDIA's cards and compiler. cudarc loads the same libraries for us as for CubeCL.

use std::any::TypeId;
use std::sync::LazyLock;

use cubecl::cuda::CudaRuntime;
use cubecl::prelude::Client;
use cubecl_server::runtime::Runtime;
use cudarc::driver::result::{self, DriverError, device, primary_ctx};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use cudarc::nvrtc::sys as nvrtc;
use nvml_wrapper::Nvml;

use super::{Answer, Card, DeviceList, Kind, profile, uuid};

/// The first cards with `dp4a`.
const OLDEST_CARD: (i32, i32) = (6, 1);
const OLDEST_DRIVER: (i32, i32) = (12, 0);

/// The driver's management library, which reads a card's memory without making a context on it.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

pub type Server = <CudaRuntime as Runtime>::Server;

/// Whether a real card is behind it, and not a mock.
pub fn is_cuda(client: &Client) -> bool {
    client.service_id().service == TypeId::of::<Server>()
}

pub fn list_devices() -> Answer<DeviceList> {
    // SAFETY: this loads NVIDIA's library, whose initialisers are sound.
    if !unsafe { sys::is_culib_present() } {
        return Err("the NVIDIA driver (libcuda) was not found: install it, and in a container \
                    pass the GPU through, as with `docker run --gpus all`"
            .into());
    }
    let mut version = 0;
    // SAFETY: it writes one integer, and may be called before `cuInit`.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(explain)?;
    let version @ (major, minor) = (version / 1000, version % 1000 / 10);
    let mut listed = DeviceList { cuda_version: Some(version), ..DeviceList::default() };
    let count = match result::init().and_then(|()| device::get_count()) {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(listed),
        count => count.map_err(explain)?,
    };
    if version < OLDEST_DRIVER {
        return Err(format!(
            "the NVIDIA driver runs CUDA {major}.{minor}: install one for CUDA 12 or later"
        ));
    }
    let driver = match NVML.as_ref().and_then(|nvml| nvml.sys_driver_version().ok()) {
        Some(release) => format!("NVIDIA {release}, CUDA {major}.{minor}"),
        None => format!("CUDA {major}.{minor}"),
    };
    for index in 0..count {
        listed.devices.push(Card { driver: driver.clone(), ..card(index).map_err(explain)? });
    }
    Ok(listed)
}

fn explain(error: DriverError) -> String {
    let name = error.error_name().map_or("an unknown error".into(), |name| name.to_string_lossy());
    format!(
        "the NVIDIA driver answered {name}: check that `nvidia-smi` works, and reboot if the \
         driver was just updated"
    )
}

/// What one multiprocessor's matrix units do with halves and f32 sums. A GeForce does half as much
/// as other cards with its chip.
fn flops_per_cycle(capability: (i32, i32), name: &str) -> Option<u64> {
    match capability {
        (7, 5) | (8, 6 | 9) | (12, 0) => Some(if name.contains("GeForce") { 512 } else { 1024 }),
        (7, 0) => Some(1024),
        (8, 0) => Some(2048),
        (9, 0) => Some(4096),
        (10, _) => Some(8192),
        _ => None,
    }
}

fn card(index: i32) -> Result<Card, DriverError> {
    let handle = device::get(index)?;
    // SAFETY: `handle` comes from the driver, here and below.
    let attribute = |which| unsafe { device::get_attribute(handle, which) };
    let total = unsafe { device::total_mem(handle) }?;
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let integrated = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let amount = |which| attribute(which).map_or(0, |value| value as u64);
    let kilohertz = amount(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    let bus_bits = amount(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    let id = uuid(bytemuck::cast(device::get_uuid(handle)?.bytes));
    let name = device::get_name(handle)?;
    let core_cycles = 1000
        * amount(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)
        * amount(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let class = profile::nvidia(&name, Some((major, minor)));
    let card = Card {
        matrix_rate: flops_per_cycle((major, minor), &name)
            .map(|flops| flops * core_cycles)
            .filter(|&rate| rate > 0),
        device: format!("cuda:{index}"),
        name,
        kind: if integrated { Kind::Integrated } else { Kind::Discrete },
        index: index as usize,
        total_memory: Some(total as u64),
        free_memory: free_by_nvml(&id).or_else(|| free_by_context(handle).ok()),
        id,
        shared_memory: integrated,
        // Two transfers a cycle.
        bandwidth: Some(2 * 1000 * kilohertz * bus_bits / 8).filter(|&rate| rate > 0),
        compute_capability: Some((major, minor)),
        problem: ((major, minor) < OLDEST_CARD)
            .then(|| format!("its compute capability is {major}.{minor}, and 6.1 is needed")),
        ..Card::default()
    };
    Ok(card.of_class(class))
}

/// NVML numbers cards in its own way, so it is asked by UUID: a whole card's, or a MIG slice's.
fn free_by_nvml(id: &str) -> Option<u64> {
    let nvml = NVML.as_ref()?;
    let card =
        ["GPU", "MIG"].iter().find_map(|kind| nvml.device_by_uuid(format!("{kind}-{id}")).ok());
    Some(card?.memory_info().ok()?.free)
}

/// Borrows the card's primary context, which ends again unless the process has another use for it.
fn free_by_context(handle: CUdevice) -> Result<u64, DriverError> {
    // SAFETY: the context is current only while it is retained, and the thread's own is restored.
    unsafe {
        let mut context = primary_ctx::retain(handle)?;
        let memory = sys::cuCtxPushCurrent_v2(context).result().and_then(|()| {
            let memory = result::mem_get_info();
            sys::cuCtxPopCurrent_v2(&mut context).result().and(memory)
        });
        primary_ctx::release(handle)?;
        Ok(memory?.0 as u64)
    }
}

/// Names the NVRTC in use. The Python package has loaded one that suits the driver and the card.
pub fn compiler() -> Answer<String> {
    const CURE: &str = "reinstall cuca-cuda with its dependencies, or install a CUDA toolkit";
    // SAFETY: this loads NVIDIA's library, whose initialisers are sound.
    if !unsafe { nvrtc::is_culib_present() } {
        return Err(format!("NVIDIA's compiler (libnvrtc) was not found: {CURE}"));
    }
    let headers = cubecl::cuda::install::cuda_path().map(|root| root.join("include"));
    if !headers.is_some_and(|headers| headers.join("cuda_fp16.h").exists()) {
        return Err(format!("CUDA's headers are not under $CUDA_PATH/include: {CURE}"));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { nvrtc::nvrtcVersion(&mut major, &mut minor) };
    Ok(format!("nvrtc{major}_{minor}"))
}
