//! Finds a Vulkan device, and what it can do. Nothing here is destroyed before the process ends.

#![allow(unsafe_code)]

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use ash::{Entry, Instance, ext, khr, vk};

use crate::device::SOFTWARE_VULKAN;

pub struct Adapter {
    entry: Entry,
    instance: Instance,
    handle: vk::PhysicalDevice,
    pub properties: vk::PhysicalDeviceProperties,
    extensions: Vec<vk::ExtensionProperties>,
}

pub struct LogicalDevice {
    pub device: ash::Device,
    pub queue_family: u32,
    pub has_fp16: bool,
    /// The shape is the size of a subgroup, and M, N and K of an INT8 cooperative matrix.
    pub cooperative: Option<[u32; 4]>,
}

impl Adapter {
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: this loads the system's Vulkan loader, which every clone of the entry keeps loaded.
        let entry = unsafe { Entry::load() }
            .ok()
            .context("the Vulkan loader, libvulkan, is not installed")?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        // SAFETY: the descriptions outlive the call, and each handle comes from this instance.
        unsafe {
            let instance = entry
                .create_instance(
                    &vk::InstanceCreateInfo::default().application_info(&application),
                    None,
                )
                .context("Vulkan does not start")?;
            let describe = |handle| {
                let properties = instance.get_physical_device_properties(handle);
                let extensions = instance.enumerate_device_extension_properties(handle)?;
                Ok(Self {
                    entry: entry.clone(),
                    instance: instance.clone(),
                    handle,
                    properties,
                    extensions,
                })
            };
            instance
                .enumerate_physical_devices()
                .context("no Vulkan driver finds a device")?
                .into_iter()
                .map(describe)
                .collect()
        }
    }

    fn has(&self, extension: &CStr) -> bool {
        self.extensions.iter().any(|own| own.extension_name_as_c_str() == Ok(extension))
    }

    fn property<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut wanted = T::default();
        // SAFETY: the handle is this instance's, and the chain outlives the call.
        unsafe {
            self.instance.get_physical_device_properties2(
                self.handle,
                &mut vk::PhysicalDeviceProperties2::default().push_next(&mut wanted),
            )
        };
        wanted
    }

    fn feature<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self) -> T {
        let mut wanted = T::default();
        // SAFETY: the handle is this instance's, and the chain outlives the call.
        unsafe {
            self.instance.get_physical_device_features2(
                self.handle,
                &mut vk::PhysicalDeviceFeatures2::default().push_next(&mut wanted),
            )
        };
        wanted
    }

    pub fn id(&self) -> Option<String> {
        if self.properties.device_type == vk::PhysicalDeviceType::CPU {
            return Some(SOFTWARE_VULKAN.into());
        }
        let place: vk::PhysicalDevicePCIBusInfoPropertiesEXT =
            self.has(ext::pci_bus_info::NAME).then(|| self.property())?;
        Some(format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            place.pci_domain, place.pci_bus, place.pci_device, place.pci_function
        ))
    }

    /// Returns the memory types and heaps, and the bytes that each heap has free.
    pub fn memory(&self) -> (vk::PhysicalDeviceMemoryProperties, [u64; vk::MAX_MEMORY_HEAPS]) {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let has_budget = self.has(ext::memory_budget::NAME);
        let mut asked = vk::PhysicalDeviceMemoryProperties2::default();
        if has_budget {
            asked = asked.push_next(&mut budget);
        }
        // SAFETY: the handle is this instance's, and the chain outlives the call.
        unsafe { self.instance.get_physical_device_memory_properties2(self.handle, &mut asked) };
        let memory = asked.memory_properties;
        let free = |heap: usize| {
            if has_budget {
                budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])
            } else {
                memory.memory_heaps[heap].size
            }
        };
        (memory, std::array::from_fn(free))
    }

    fn cooperative_shape(&self) -> Option<[u32; 4]> {
        if self.properties.api_version < vk::API_VERSION_1_3
            || !self.has(khr::cooperative_matrix::NAME)
        {
            return None;
        }
        let functions = khr::cooperative_matrix::Instance::new(&self.entry, &self.instance);
        // SAFETY: the device has the extension.
        let shapes =
            unsafe { functions.get_physical_device_cooperative_matrix_properties(self.handle) }
                .ok()?;
        let suits = |shape: &&vk::CooperativeMatrixPropertiesKHR<'_>| {
            let types = [shape.a_type, shape.b_type, shape.c_type, shape.result_type];
            let narrow = vk::ComponentTypeKHR::SINT8;
            let wide = vk::ComponentTypeKHR::SINT32;
            types == [narrow, narrow, wide, wide]
                && shape.scope == vk::ScopeKHR::SUBGROUP
                && shape.saturating_accumulation == vk::FALSE
                && [shape.m_size, shape.n_size, shape.k_size]
                    .iter()
                    .all(|size| [8, 16, 32].contains(size))
        };
        let shape = shapes
            .iter()
            .filter(suits)
            .max_by_key(|shape| shape.m_size * shape.n_size * shape.k_size)?;
        Some([
            self.property::<vk::PhysicalDeviceSubgroupProperties>().subgroup_size,
            shape.m_size,
            shape.n_size,
            shape.k_size,
        ])
    }

    pub fn start(&self) -> Result<LogicalDevice> {
        ensure!(
            self.properties.api_version >= vk::API_VERSION_1_2,
            "its driver is older than Vulkan 1.2"
        );
        let offered: vk::PhysicalDeviceVulkan12Features = self.feature();
        let has_fp16 = offered.shader_float16 == vk::TRUE;
        let cooperative = self.cooperative_shape().filter(|_| offered.shader_int8 == vk::TRUE);
        // SAFETY: the handle is this instance's.
        let families =
            unsafe { self.instance.get_physical_device_queue_family_properties(self.handle) };
        // A queue without graphics leaves a screen usable, and its watchdog allows more time.
        let computing = (0..)
            .zip(&families)
            .filter(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let (queue_family, _) = computing
            .min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS))
            .context("it cannot compute")?;

        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(queue_family)
            .queue_priorities(&[1.0])];
        let basic = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let mut newer = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .shader_float16(has_fp16)
            .shader_int8(cooperative.is_some())
            .vulkan_memory_model(cooperative.is_some());
        let mut subgroups = vk::PhysicalDeviceVulkan13Features::default()
            .compute_full_subgroups(true)
            .maintenance4(true);
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let extensions = [khr::cooperative_matrix::NAME.as_ptr()];
        let mut request = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&basic)
            .push_next(&mut newer);
        if cooperative.is_some() {
            request = request
                .enabled_extension_names(&extensions)
                .push_next(&mut subgroups)
                .push_next(&mut matrices);
        }
        // SAFETY: all that `request` points to outlives the call.
        let device = unsafe { self.instance.create_device(self.handle, &request, None) };
        let device =
            device.context("it does not start, with 64-bit integers and buffer addresses")?;
        Ok(LogicalDevice { device, queue_family, has_fp16, cooperative })
    }
}
