//! Compiles shaders, and runs one dispatch at a time to its end.

#![allow(unsafe_code)]

use std::io::Cursor;

use anyhow::{Context, Result};
use ash::{Device, vk};

use crate::gpu::accelerator::KernelArguments;

pub struct Queue {
    device: Device,
    queue: vk::Queue,
    commands: vk::CommandBuffer,
    fence: vk::Fence,
    layout: vk::PipelineLayout,
}

impl Queue {
    pub fn new(device: &Device, family: u32) -> Result<Self> {
        let given = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(size_of::<KernelArguments>() as u32)];
        let pool = vk::CommandPoolCreateInfo::default()
            .queue_family_index(family)
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
        // SAFETY: the device was made with a queue of this family, and the descriptions outlive
        // the calls.
        unsafe {
            let one = vk::CommandBufferAllocateInfo::default()
                .command_pool(device.create_command_pool(&pool, None)?)
                .command_buffer_count(1);
            Ok(Self {
                device: device.clone(),
                queue: device.get_device_queue(family, 0),
                commands: device.allocate_command_buffers(&one)?[0],
                fence: device.create_fence(&vk::FenceCreateInfo::default(), None)?,
                layout: device.create_pipeline_layout(
                    &vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&given),
                    None,
                )?,
            })
        }
    }

    /// `constants` are the shader's specialisation constants, from number 0 on.
    pub fn compile(
        &self,
        spirv: &[u8],
        constants: &[u32],
        flags: vk::PipelineShaderStageCreateFlags,
    ) -> Result<vk::Pipeline> {
        let code = ash::util::read_spv(&mut Cursor::new(spirv))?;
        let entry = |number: u32| vk::SpecializationMapEntry {
            constant_id: number,
            offset: 4 * number,
            size: 4,
        };
        let entries = Vec::from_iter((0..constants.len() as u32).map(entry));
        let values = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(constants));
        // SAFETY: the code is one of our shaders, whose features the device was made with, and the
        // descriptions outlive the calls.
        let pipelines = unsafe {
            let module = self
                .device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .flags(flags);
            let stage = stage.module(module).name(c"main").specialization_info(&values);
            let pipeline =
                vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
            self.device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None)
        };
        Ok(pipelines.map_err(|(_, error)| error).context("cannot compile a shader")?[0])
    }

    pub fn run(
        &mut self,
        pipeline: vk::Pipeline,
        groups: u32,
        arguments: &KernelArguments,
    ) -> Result<()> {
        let Self { ref device, queue, commands, fence, layout } = *self;
        let shaders = vk::PipelineStageFlags::COMPUTE_SHADER;
        let host = vk::PipelineStageFlags::HOST;
        let readers = vk::AccessFlags::SHADER_READ
            | vk::AccessFlags::SHADER_WRITE
            | vk::AccessFlags::HOST_READ;
        let written = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(readers)];
        // SAFETY: all handles are this device's, and the commands before these have ended.
        unsafe {
            device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default())?;
            device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline);
            device.cmd_push_constants(
                commands,
                layout,
                vk::ShaderStageFlags::COMPUTE,
                0,
                bytemuck::bytes_of(arguments),
            );
            device.cmd_dispatch(commands, groups, 1, 1);
            device.cmd_pipeline_barrier(
                commands,
                shaders,
                shaders | host,
                vk::DependencyFlags::empty(),
                &written,
                &[],
                &[],
            );
            device.end_command_buffer(commands)?;
            device.queue_submit(
                queue,
                &[vk::SubmitInfo::default().command_buffers(&[commands])],
                fence,
            )?;
            device.wait_for_fences(&[fence], true, u64::MAX)?;
            Ok(device.reset_fences(&[fence])?)
        }
    }
}
