//! The Vulkan back end. Shaders reach memory by address, so there are no descriptors.

#![allow(unsafe_code)]

mod adapter;
mod queue;

use adapter::{Adapter, LogicalDevice};
use anyhow::{Context, Result};
use ash::vk::{self, MemoryPropertyFlags as MemoryFlags, PhysicalDeviceType as DeviceType};
use queue::Queue;

use crate::device::SOFTWARE_VULKAN;
use crate::gpu::accelerator::{
    Accelerator, AcceleratorInfo, Address, Arithmetic, KernelArguments, KernelStep, STEPS,
    THREADS_PER_GROUP,
};

const STEPS_SHADER: &[u8] = include_bytes!("../../kernels/built/steps.spv");
const FP32_SHADER: &[u8] = include_bytes!("../../kernels/built/fp32.spv");
const FP16_SHADER: &[u8] = include_bytes!("../../kernels/built/fp16.spv");
const INT8_SHADER: &[u8] = include_bytes!("../../kernels/built/int8.spv");
const STAGING_BYTES: usize = 4 << 20;
/// Every device takes this many work groups in one dispatch.
const MAX_GROUPS: u32 = 65_535;

struct Buffer {
    handle: vk::Buffer,
    memory: vk::DeviceMemory,
    address: Address,
}

struct Vulkan {
    description: AcceleratorInfo,
    adapter: Adapter,
    device: ash::Device,
    queue: Queue,
    steps: Vec<vk::Pipeline>,
    /// Each pipeline comes with the number of cells that one work group computes.
    multiplications: Vec<(Arithmetic, vk::Pipeline, u32)>,
    allocations: Vec<Buffer>,
    /// Both the host and the device see this memory, and all copies go through it.
    staging: (Address, *mut u8),
}

pub fn addresses() -> Vec<String> {
    let ids = Adapter::all().unwrap_or_default().into_iter().filter_map(|adapter| adapter.id());
    ids.filter(|id| id != SOFTWARE_VULKAN).collect()
}

/// Returns the first of the `allowed` memory types that is of this kind, and its heap.
fn memory_type(adapter: &Adapter, kind: MemoryFlags, allowed: u32) -> Result<(u32, usize)> {
    let (memory, _) = adapter.memory();
    let mut types = (0..).zip(memory.memory_types_as_slice());
    let found =
        types.find(|(index, own)| allowed >> index & 1 == 1 && own.property_flags.contains(kind));
    found.map(|(index, own)| (index, own.heap_index as usize)).context("it has no suitable memory")
}

fn allocate(
    adapter: &Adapter,
    device: &ash::Device,
    bytes: u64,
    kind: MemoryFlags,
) -> Result<Buffer> {
    let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
    let mut addressed =
        vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
    // SAFETY: the descriptions outlive the calls, and the memory meets the buffer's requirements.
    unsafe {
        let handle = device
            .create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None)?;
        let needs = device.get_buffer_memory_requirements(handle);
        let (index, _) = memory_type(adapter, kind, needs.memory_type_bits)?;
        let request =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
        let memory = device.allocate_memory(&request.push_next(&mut addressed), None)?;
        device.bind_buffer_memory(handle, memory, 0)?;
        Ok(Buffer {
            handle,
            memory,
            address: device
                .get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(handle)),
        })
    }
}

pub fn open(id: &str) -> Result<Box<dyn Accelerator>> {
    let adapter = (Adapter::all()?.into_iter().find(|adapter| adapter.id().as_deref() == Some(id)))
        .context("no Vulkan driver offers it")?;
    let LogicalDevice { device, queue_family, has_fp16, cooperative } = adapter.start()?;
    let queue = Queue::new(&device, queue_family)?;
    let no_flags = vk::PipelineShaderStageCreateFlags::empty();
    let mut multiplications = Vec::new();
    if let Some(shape @ [_, m, n, _]) = cooperative {
        let pipeline = queue.compile(
            INT8_SHADER,
            &shape,
            vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS,
        )?;
        multiplications.push((Arithmetic::Int8, pipeline, 16 * m * n));
    }
    multiplications.push((Arithmetic::Fp32, queue.compile(FP32_SHADER, &[], no_flags)?, 128 * 128));
    let exact = multiplications.iter().map(|(arithmetic, ..)| *arithmetic).collect();
    if has_fp16 {
        multiplications.push((
            Arithmetic::Fp16,
            queue.compile(FP16_SHADER, &[], no_flags)?,
            128 * 128,
        ));
    }

    let device_type = adapter.properties.device_type;
    let (_, heap) = memory_type(&adapter, MemoryFlags::DEVICE_LOCAL, u32::MAX)?;
    let description = AcceleratorInfo {
        name: adapter.properties.device_name_as_c_str()?.to_string_lossy().into(),
        backend: "vulkan",
        memory_bytes: (device_type == DeviceType::DISCRETE_GPU)
            .then(|| adapter.memory().0.memory_heaps[heap].size),
        exact,
        has_fp16,
        panel_lines: match device_type {
            DeviceType::CPU => 512,
            DeviceType::DISCRETE_GPU => 4096,
            _ => 2048,
        },
    };
    let size = STAGING_BYTES as u64;
    let shared = MemoryFlags::HOST_VISIBLE | MemoryFlags::HOST_COHERENT;
    // The host reads uncached memory very slowly.
    let staging = allocate(&adapter, &device, size, shared | MemoryFlags::HOST_CACHED)
        .or_else(|_| allocate(&adapter, &device, size, shared))?;
    // SAFETY: the memory is visible to the host, is this large, and is mapped once and for good.
    let mapped =
        unsafe { device.map_memory(staging.memory, 0, size, vk::MemoryMapFlags::empty()) }?;
    let steps = (0..STEPS)
        .map(|step| queue.compile(STEPS_SHADER, &[step], no_flags))
        .collect::<Result<_>>()?;
    let staging = (staging.address, mapped.cast());
    Ok(Box::new(Vulkan {
        description,
        adapter,
        device,
        queue,
        steps,
        multiplications,
        allocations: Vec::new(),
        staging,
    }))
}

impl Vulkan {
    fn staging(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lasts, and the device is idle: a dispatch needs `self`, and ends
        // before it returns.
        unsafe { std::slice::from_raw_parts_mut(self.staging.1, STAGING_BYTES) }
    }

    fn copy(&mut self, a: Address, b: Address, bytes: usize) -> Result<()> {
        self.launch(
            KernelStep::CopyWords,
            KernelArguments { a, b, count: bytes as u32 / 4, ..KernelArguments::default() },
        )
    }
}

impl Accelerator for Vulkan {
    fn description(&self) -> &AcceleratorInfo {
        &self.description
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(self.adapter.memory().1
            [memory_type(&self.adapter, MemoryFlags::DEVICE_LOCAL, u32::MAX)?.1])
    }

    fn allocate(&mut self, bytes: u64) -> Result<Address> {
        let buffer = allocate(&self.adapter, &self.device, bytes, MemoryFlags::DEVICE_LOCAL)?;
        Ok(self.allocations.push_mut(buffer).address)
    }

    fn free_all(&mut self) -> Result<()> {
        for Buffer { handle, memory, .. } in self.allocations.drain(..) {
            // SAFETY: each is destroyed once, and the device is idle.
            unsafe {
                self.device.destroy_buffer(handle, None);
                self.device.free_memory(memory, None);
            }
        }
        Ok(())
    }

    fn launch(&mut self, step: KernelStep, arguments: KernelArguments) -> Result<()> {
        let most = MAX_GROUPS * THREADS_PER_GROUP;
        let end = arguments.first + arguments.count;
        for first in (arguments.first..end).step_by(most as usize) {
            let count = most.min(end - first);
            self.queue.run(
                self.steps[step as usize],
                count.div_ceil(THREADS_PER_GROUP),
                &KernelArguments { first, count, ..arguments },
            )?;
        }
        Ok(())
    }

    fn multiply(&mut self, arithmetic: Arithmetic, arguments: KernelArguments) -> Result<()> {
        let found = self.multiplications.iter().find(|(own, ..)| *own == arithmetic);
        let (_, pipeline, cells_per_group) =
            *found.with_context(|| format!("it has no {arithmetic}"))?;
        self.queue.run(pipeline, arguments.m * arguments.n / cells_per_group, &arguments)
    }

    fn read(&mut self, from: Address, into: &mut [u8]) -> Result<()> {
        for (from, part) in (from..).step_by(STAGING_BYTES).zip(into.chunks_mut(STAGING_BYTES)) {
            self.copy(from, self.staging.0, part.len())?;
            part.copy_from_slice(&self.staging()[..part.len()]);
        }
        Ok(())
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        for (to, part) in (to..).step_by(STAGING_BYTES).zip(bytes.chunks(STAGING_BYTES)) {
            self.staging()[..part.len()].copy_from_slice(part);
            self.copy(self.staging.0, to, part.len())?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
