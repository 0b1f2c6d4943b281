//! Vulkan and Metal cards, in the order in which wgpu, and so CubeCL, numbers them.

use std::sync::{Mutex, PoisonError};

use cubecl::future::block_on;
use wgpu::{Adapter, Backends, DeviceType, Features, Instance, InstanceDescriptor, InstanceFlags};

use super::{Answer, Card, DeviceList, Kind};

const NEEDED: [(Features, &str); 2] =
    [(Features::SUBGROUP, "subgroup operations"), (Features::SHADER_F16, "16-bit floats")];

pub fn list_devices(api: Backends, backend: &str) -> Answer<DeviceList> {
    let mut devices: Vec<Card> = Vec::new();
    for adapter in adapters(api) {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::IntegratedGpu => Kind::Integrated,
            DeviceType::Cpu => Kind::Software,
            DeviceType::VirtualGpu | DeviceType::Other => continue,
        };
        let index = devices.iter().filter(|card| card.kind == kind).count();
        let device = match kind {
            Kind::Discrete => format!("{backend}:{index}"),
            Kind::Integrated => format!("{backend}:integrated:{index}"),
            Kind::Software if index == 0 => format!("{backend}:software"),
            Kind::Software => continue,
        };
        let lacking = NEEDED.iter().find(|(feature, _)| !adapter.features().contains(*feature));
        let driver = format!("{} {}", info.driver, info.driver_info);
        let card = Card {
            device,
            name: info.name,
            kind,
            index,
            driver: if driver == " " { backend.into() } else { driver.trim().into() },
            shared_memory: kind != Kind::Discrete,
            problem: lacking.map(|(_, what)| format!("it lacks {what}, or its driver is too old")),
            ..Card::default()
        };
        let card = card.of_class("other");
        #[cfg(feature = "vulkan")]
        let card = with_vulkan_facts(&adapter, card);
        #[cfg(all(feature = "metal", target_vendor = "apple"))]
        let card = with_metal_facts(&adapter, card);
        devices.push(card);
    }
    Ok(DeviceList { devices, ..DeviceList::default() })
}

fn adapters(api: Backends) -> Vec<Adapter> {
    // Instances are slow to make, and some drivers crash if one ends while another starts.
    static INSTANCES: Mutex<Vec<(Backends, Instance)>> = Mutex::new(Vec::new());
    if !Instance::enabled_backend_features().contains(api) {
        return Vec::new();
    }
    let mut instances = INSTANCES.lock().unwrap_or_else(PoisonError::into_inner);
    let at = instances.iter().position(|(known, _)| *known == api).unwrap_or_else(|| {
        let base = InstanceDescriptor::new_without_display_handle();
        let descriptor =
            InstanceDescriptor { backends: api, flags: InstanceFlags::empty(), ..base };
        instances.push((api, Instance::new(descriptor)));
        instances.len() - 1
    });
    block_on(instances[at].1.enumerate_adapters(api))
}

#[cfg(feature = "vulkan")]
fn with_vulkan_facts(adapter: &Adapter, mut card: Card) -> Card {
    use ash::vk;

    use super::profile::{Level, VulkanFacts};

    // SAFETY: the handles are only queried, and `adapter` keeps them alive.
    let Some(hal) = (unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }) else { return card };
    let (shared, capabilities) = (hal.shared_instance(), hal.physical_device_capabilities());
    let version = shared.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 {
        card.problem = Some("its driver has only Vulkan 1.0: update it".into());
        return card;
    }
    let explicit_layout = ash::khr::workgroup_memory_explicit_layout::NAME;
    if card.kind != Kind::Software && !capabilities.supports_extension(explicit_layout) {
        let name = explicit_layout.to_string_lossy();
        card.problem.get_or_insert(format!("its driver lacks {name}: update it"));
    }
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCorePropertiesAMD::default();
    if capabilities.supports_extension(ash::nv::shader_sm_builtins::NAME) {
        properties = properties.push_next(&mut nvidia);
    } else if capabilities.supports_extension(ash::amd::shader_core_properties::NAME) {
        properties = properties.push_next(&mut amd);
    }
    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    if capabilities.supports_extension(ash::khr::shader_integer_dot_product::NAME) {
        properties = properties.push_next(&mut dots);
    }
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    // SAFETY: both calls are core in Vulkan 1.1, and the chained structures are supported.
    unsafe {
        let (instance, device) = (shared.raw_instance(), hal.raw_physical_device());
        instance.get_physical_device_properties2(device, &mut properties);
        instance.get_physical_device_memory_properties2(device, &mut memory);
    }
    let (memory, info) = (memory.memory_properties, adapter.get_info());
    if let Some(heap) = heap_in_use(memory.memory_types_as_slice(), card.kind) {
        let size = memory.memory_heaps[heap].size;
        card.total_memory = Some(size);
        card.free_memory =
            has_budget.then(|| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]));
        if card.kind == Kind::Integrated && info.vendor == 0x1002 {
            // On Windows that heap is just what the firmware set aside.
            let reserved = super::reserved_by_firmware(&info.device_pci_bus_id);
            card.reserved_memory = if cfg!(windows) { size } else { reserved.unwrap_or(0) };
        }
    }
    let arrays = amd.shader_engine_count * amd.shader_arrays_per_engine_count;
    let cores = nvidia.shader_sm_count + arrays * amd.compute_units_per_shader_array;
    card.cores = (cores > 0).then_some(cores);
    let facts = VulkanFacts {
        name: &info.name,
        ids: (info.vendor, info.device),
        smallest_subgroup: info.subgroup_min_size,
        mixed_dots: dots.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated != 0,
    };
    let class = if card.kind == Kind::Software { "software" } else { facts.profile() };
    let mut card = Card { id: super::uuid(ids.device_uuid), ..card }.of_class(class);
    if !capabilities.supports_extension(ash::khr::cooperative_matrix::NAME) {
        card.level = Level::Lanes;
    }
    card
}

/// CubeCL allocates from the first type of memory that is local to the device. On an integrated GPU it
/// prefers one that the host can write.
#[cfg(feature = "vulkan")]
fn heap_in_use(types: &[ash::vk::MemoryType], kind: Kind) -> Option<usize> {
    use ash::vk::MemoryPropertyFlags as Flags;

    let first = |flags| types.iter().find(|it| it.property_flags.contains(flags));
    let writable = first(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
    let chosen = writable.filter(|_| kind == Kind::Integrated).or(first(Flags::DEVICE_LOCAL));
    chosen.map(|it| it.heap_index as usize)
}

#[cfg(all(feature = "metal", target_vendor = "apple"))]
fn with_metal_facts(adapter: &Adapter, card: Card) -> Card {
    use objc2_metal::MTLDevice;

    // SAFETY: the device is only queried, and `adapter` keeps it alive.
    let Some(hal) = (unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }) else { return card };
    let device = hal.raw_device();
    let total = device.recommendedMaxWorkingSetSize();
    Card {
        id: super::uuid(u128::from(device.registryID()).to_be_bytes()),
        total_memory: Some(total),
        free_memory: Some(total.saturating_sub(device.currentAllocatedSize() as u64)),
        ..card.of_class("apple")
    }
}

#[cfg(feature = "vulkan")]
#[test]
fn an_integrated_gpu_is_budgeted_by_the_heap_that_the_host_can_write() {
    use ash::vk::{MemoryPropertyFlags as Flags, MemoryType};

    let writable = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    let types = [(Flags::HOST_VISIBLE, 1), (Flags::DEVICE_LOCAL, 0), (writable, 2)]
        .map(|(property_flags, heap_index)| MemoryType { property_flags, heap_index });
    assert_eq!(heap_in_use(&types, Kind::Integrated), Some(2));
    assert_eq!(heap_in_use(&types, Kind::Discrete), Some(0));
}
