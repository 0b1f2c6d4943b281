//! AMD's cards, through the HIP runtime. Compiled in every GPU build, so that it is always checked.

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libloading::{Library, library_filename};

use super::profile::{self, Level};
use super::{Answer, Card, DeviceList, Kind, reserved_by_firmware, uuid};

const NO_DEVICE: c_int = 100;
const ATTRIBUTE_INTEGRATED: c_int = 16;
const ATTRIBUTE_GENERATION: c_int = 23;

/// Never unloaded.
static HIP: LazyLock<Option<Library>> = LazyLock::new(|| library("amdhip64"));
/// Whether the compiler's library is there, and the folder of headers that CubeCL hands it.
static COMPILER: LazyLock<(bool, Option<PathBuf>)> = LazyLock::new(|| {
    let answer = Command::new("hipconfig").arg("-p").output().ok();
    let root = answer.map(|answer| String::from_utf8_lossy(&answer.stdout).trim().to_owned());
    (
        library("hiprtc").map(std::mem::forget).is_some(),
        root.map(|it| Path::new(&it).join("include")),
    )
});

/// Looked for where CubeCL looks.
fn library(name: &str) -> Option<Library> {
    let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os);
    let folders = roots.flat_map(|root| ["lib", ""].map(|end| Path::new(&root).join(end)));
    folders.chain([PathBuf::new()]).find_map(|folder| {
        // SAFETY: this loads AMD's library, whose initialisers are sound.
        unsafe { Library::new(folder.join(library_filename(name))) }.ok()
    })
}

/// What [`COMPILER`] lacks for kernels of this level.
fn missing((library, headers): &(bool, Option<PathBuf>), level: Level) -> Option<String> {
    let lacks = |header| !headers.as_ref().is_some_and(|folder| folder.join(header).exists());
    let (what, cure) = match headers {
        _ if !library => ("AMD's compiler (libhiprtc)", "install ROCm and set ROCM_PATH"),
        None => ("`hipconfig`", "put ROCm's bin folder on the PATH"),
        _ if lacks("hip/hip_runtime.h") => ("HIP's headers", "install hip-dev"),
        _ if level > Level::Lanes && lacks("rocwmma/rocwmma.hpp") => {
            ("rocWMMA's headers", "install rocwmma-dev")
        }
        _ => return None,
    };
    Some(format!("{what} could not be found: {cure}, or use the vulkan backend"))
}

/// Calls a HIP function whose parameters have these types. It gives the status of a failure.
macro_rules! call {
    ($hip:expr, $name:ident($($value:expr => $type:ty),*)) => {
        // SAFETY: each use spells out the signature in hip_runtime_api.h, with live pointers.
        match unsafe {
            $hip.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))
                .map_or(-1, |function| function($($value),*))
        } {
            0 => Ok(()),
            status => Err(status),
        }
    };
}

pub fn list_devices() -> Answer<DeviceList> {
    let hip = HIP.as_ref().ok_or(
        "AMD's HIP runtime (libamdhip64) was not found: install ROCm and set ROCM_PATH, or use \
         the vulkan backend",
    )?;
    let mut count = 0;
    let devices = call!(hip, hipGetDeviceCount(&mut count => *mut c_int))
        .and_then(|()| (0..count).map(|index| card(hip, index)).collect());
    match devices {
        Ok(devices) => Ok(DeviceList { devices, ..DeviceList::default() }),
        Err(NO_DEVICE) => Ok(DeviceList::default()),
        Err(status) => Err(format!("HIP answered error {status}: check that `rocminfo` works")),
    }
}

fn card(hip: &Library, index: c_int) -> Result<Card, c_int> {
    let (mut name, mut bus) = ([0u8; 256], [0u8; 256]);
    let (name_at, bus_at) = (name.as_mut_ptr().cast(), bus.as_mut_ptr().cast());
    let (mut integrated, mut generation, mut version) = (0, 0, 0);
    call!(hip, hipDeviceGetName(name_at => *mut c_char, 255 => c_int, index => c_int))?;
    call!(hip, hipDeviceGetPCIBusId(bus_at => *mut c_char, 255 => c_int, index => c_int))?;
    call!(hip, hipRuntimeGetVersion(&mut version => *mut c_int))?;
    call!(hip, hipDeviceGetAttribute(
        &mut integrated => *mut c_int, ATTRIBUTE_INTEGRATED => c_int, index => c_int
    ))?;
    call!(hip, hipDeviceGetAttribute(
        &mut generation => *mut c_int, ATTRIBUTE_GENERATION => c_int, index => c_int
    ))?;
    let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
    let memory = memory(hip, index).ok();
    let card = Card {
        device: format!("rocm:{index}"),
        name: text(&name).into(),
        kind: if integrated != 0 { Kind::Integrated } else { Kind::Discrete },
        index: index as usize,
        id: id_of_bus(&text(&bus)),
        driver: format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100),
        free_memory: memory.map(|(free, _)| free as u64),
        total_memory: memory.map(|(_, total)| total as u64),
        shared_memory: integrated != 0,
        reserved_memory: reserved_by_firmware(&text(&bus)).filter(|_| integrated != 0).unwrap_or(0),
        ..Card::default().of_class(profile::amd(generation, integrated != 0))
    };
    Ok(Card { problem: missing(&COMPILER, card.level), ..card })
}

/// Free and total bytes. HIP tells them only of the thread's current device, which is restored.
fn memory(hip: &Library, index: c_int) -> Result<(usize, usize), c_int> {
    let (mut before, mut free, mut total) = (0, 0, 0);
    call!(hip, hipGetDevice(&mut before => *mut c_int))?;
    call!(hip, hipSetDevice(index => c_int))?;
    let read = call!(hip, hipMemGetInfo(&mut free => *mut usize, &mut total => *mut usize));
    call!(hip, hipSetDevice(before => c_int)).and(read).map(|()| (free, total))
}

/// The UUID that AMD's Vulkan drivers on Linux make of `domain:bus:device.function`: those four as
/// little-endian words. HIP's own UUID is another.
fn id_of_bus(bus: &str) -> String {
    let mut parts = bus.split([':', '.']).map(|part| u32::from_str_radix(part, 16).unwrap_or(0));
    uuid(bytemuck::cast([(); 4].map(|()| parts.next().unwrap_or(0).to_le_bytes())))
}

#[test]
fn a_bus_address_becomes_the_vulkan_uuid() {
    assert_eq!(id_of_bus("0000:c3:00.1"), "00000000-c300-0000-0000-000001000000");
}

#[test]
fn each_missing_part_of_the_compiler_is_named() {
    let folder = std::env::temp_dir().join(format!("cuca-hip-{}", std::process::id()));
    std::fs::create_dir_all(folder.join("hip/hip_runtime.h")).unwrap();
    let says = |compiler, level| missing(&compiler, level).unwrap_or_default();
    assert!(says((false, None), Level::Lanes).contains("libhiprtc"));
    assert!(says((true, None), Level::Lanes).contains("hipconfig"));
    assert!(says((true, Some(folder.clone())), Level::Portable).contains("rocwmma-dev"));
    assert_eq!(says((true, Some(folder.clone())), Level::Lanes), "");
    std::fs::remove_dir_all(folder).unwrap();
}
