//! The Vulkan back end. Shaders reach memory by address, so there are no descriptors.

#![allow(unsafe_code)]

mod adapter;
mod queue;

use adapter::{Adapter, Started};
use anyhow::{Context, Result};
use ash::vk::{self, MemoryPropertyFlags as Kind, PhysicalDeviceType as Build};
use queue::Queue;

use crate::device::SOFTWARE_VULKAN;
use crate::gpu::accelerator::{
    Accelerator, Address, Arguments, Arithmetic, Description, STEPS, Step, THREADS_PER_GROUP,
};

const STEPS_SHADER: &[u8] = include_bytes!("../../kernels/built/steps.spv");
const FP32_SHADER: &[u8] = include_bytes!("../../kernels/built/fp32.spv");
const FP16_SHADER: &[u8] = include_bytes!("../../kernels/built/fp16.spv");
const INT8_SHADER: &[u8] = include_bytes!("../../kernels/built/int8.spv");
const WINDOW_BYTES: usize = 4 << 20;
/// What every device takes in one dispatch.
const MAX_GROUPS: u32 = 65_535;

struct Buffer {
    handle: vk::Buffer,
    memory: vk::DeviceMemory,
    address: Address,
}

struct Vulkan {
    description: Description,
    adapter: Adapter,
    device: ash::Device,
    queue: Queue,
    steps: Vec<vk::Pipeline>,
    /// Each with the cells that one work group computes.
    multiplications: Vec<(Arithmetic, vk::Pipeline, u32)>,
    allocations: Vec<Buffer>,
    /// Memory that both sides see, and through which all else is copied.
    window: (Address, *mut u8),
}

pub fn addresses() -> Vec<String> {
    let ids = Adapter::all().unwrap_or_default().into_iter().filter_map(|adapter| adapter.id());
    ids.filter(|id| id != SOFTWARE_VULKAN).collect()
}

/// The first of the `allowed` memory types that is of this kind, and its heap.
fn memory_type(adapter: &Adapter, kind: Kind, allowed: u32) -> Result<(u32, usize)> {
    let (memory, _) = adapter.memory();
    let mut types = (0..).zip(memory.memory_types_as_slice());
    let found =
        types.find(|(index, own)| allowed >> index & 1 == 1 && own.property_flags.contains(kind));
    found.map(|(index, own)| (index, own.heap_index as usize)).context("it has no suitable memory")
}

fn allocate(adapter: &Adapter, device: &ash::Device, bytes: u64, kind: Kind) -> Result<Buffer> {
    let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
    let mut addressed =
        vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
    // SAFETY: the descriptions outlive the calls, and the memory meets the buffer's requirements.
    unsafe {
        let handle = device
            .create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None)?;
        let needs = device.get_buffer_memory_requirements(handle);
        let (index, _) = memory_type(adapter, kind, needs.memory_type_bits)?;
        let wish =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
        let memory = device.allocate_memory(&wish.push_next(&mut addressed), None)?;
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
    let Started { device, queue_family, has_fp16, cooperative } = adapter.start()?;
    let (queue, plainly) =
        (Queue::new(&device, queue_family)?, vk::PipelineShaderStageCreateFlags::empty());
    let mut multiplications = Vec::new();
    if let Some(shape @ [_, m, n, _]) = cooperative {
        let pipeline = queue.compile(
            INT8_SHADER,
            &shape,
            vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS,
        )?;
        multiplications.push((Arithmetic::Int8, pipeline, 16 * m * n));
    }
    multiplications.push((Arithmetic::Fp32, queue.compile(FP32_SHADER, &[], plainly)?, 128 * 128));
    let exact = multiplications.iter().map(|(arithmetic, ..)| *arithmetic).collect();
    if has_fp16 {
        multiplications.push((
            Arithmetic::Fp16,
            queue.compile(FP16_SHADER, &[], plainly)?,
            128 * 128,
        ));
    }

    let (build, (_, heap)) =
        (adapter.properties.device_type, memory_type(&adapter, Kind::DEVICE_LOCAL, u32::MAX)?);
    let description = Description {
        name: adapter.properties.device_name_as_c_str()?.to_string_lossy().into(),
        backend: "vulkan",
        memory_bytes: (build == Build::DISCRETE_GPU)
            .then(|| adapter.memory().0.memory_heaps[heap].size),
        exact,
        has_fp16,
        panel_lines: match build {
            Build::CPU => 512,
            Build::DISCRETE_GPU => 4096,
            _ => 2048,
        },
    };
    let (size, shared) = (WINDOW_BYTES as u64, Kind::HOST_VISIBLE | Kind::HOST_COHERENT);
    // The host reads uncached memory very slowly.
    let window = allocate(&adapter, &device, size, shared | Kind::HOST_CACHED)
        .or_else(|_| allocate(&adapter, &device, size, shared))?;
    // SAFETY: the memory is visible to the host, is this large, and is mapped once and for good.
    let mapped = unsafe { device.map_memory(window.memory, 0, size, vk::MemoryMapFlags::empty()) }?;
    let steps = (0..STEPS)
        .map(|step| queue.compile(STEPS_SHADER, &[step], plainly))
        .collect::<Result<_>>()?;
    let window = (window.address, mapped.cast());
    Ok(Box::new(Vulkan {
        description,
        adapter,
        device,
        queue,
        steps,
        multiplications,
        allocations: Vec::new(),
        window,
    }))
}

impl Vulkan {
    fn window(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lasts, and the device is idle: a dispatch needs `self`, and ends
        // before it returns.
        unsafe { std::slice::from_raw_parts_mut(self.window.1, WINDOW_BYTES) }
    }

    fn copy(&mut self, a: Address, b: Address, bytes: usize) -> Result<()> {
        self.launch(
            Step::CopyWords,
            Arguments { a, b, count: bytes as u32 / 4, ..Arguments::default() },
        )
    }
}

impl Accelerator for Vulkan {
    fn description(&self) -> &Description {
        &self.description
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(self.adapter.memory().1[memory_type(&self.adapter, Kind::DEVICE_LOCAL, u32::MAX)?.1])
    }

    fn allocate(&mut self, bytes: u64) -> Result<Address> {
        let buffer = allocate(&self.adapter, &self.device, bytes, Kind::DEVICE_LOCAL)?;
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

    fn launch(&mut self, step: Step, arguments: Arguments) -> Result<()> {
        let (most, end) = (MAX_GROUPS * THREADS_PER_GROUP, arguments.first + arguments.count);
        for first in (arguments.first..end).step_by(most as usize) {
            let count = most.min(end - first);
            self.queue.run(
                self.steps[step as usize],
                count.div_ceil(THREADS_PER_GROUP),
                &Arguments { first, count, ..arguments },
            )?;
        }
        Ok(())
    }

    fn multiply(&mut self, arithmetic: Arithmetic, arguments: Arguments) -> Result<()> {
        let found = self.multiplications.iter().find(|(own, ..)| *own == arithmetic);
        let (_, pipeline, cells_per_group) =
            *found.with_context(|| format!("it has no {arithmetic}"))?;
        self.queue.run(pipeline, arguments.m * arguments.n / cells_per_group, &arguments)
    }

    fn read(&mut self, from: Address, into: &mut [u8]) -> Result<()> {
        for (from, part) in (from..).step_by(WINDOW_BYTES).zip(into.chunks_mut(WINDOW_BYTES)) {
            self.copy(from, self.window.0, part.len())?;
            part.copy_from_slice(&self.window()[..part.len()]);
        }
        Ok(())
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        for (to, part) in (to..).step_by(WINDOW_BYTES).zip(bytes.chunks(WINDOW_BYTES)) {
            self.window()[..part.len()].copy_from_slice(part);
            self.copy(self.window.0, to, part.len())?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
