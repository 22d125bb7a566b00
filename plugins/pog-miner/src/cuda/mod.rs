//! The CUDA back end. The driver is loaded at run time, and the context lasts as long as the
//! process, on the thread that opened it.

#![allow(unsafe_code)]

mod code;
mod cublas;

use std::ffi::CString;

use anyhow::{Context, Result, anyhow, ensure};
use cublas::Cublas;
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUfunction};
use cudarc::driver::{DriverError, result};

use crate::gpu::accelerator::{
    Accelerator, AcceleratorInfo, Address, Arithmetic, KernelArguments, KernelStep, STEPS,
    THREADS_PER_GROUP,
};

/// These sizes must match `kernels/tensor.cuh`.
const INT8_STAGE_BYTES: u32 = 24 << 10;
const FP16_SHARED_BYTES: u32 = 36 << 10;

struct Multiplication {
    arithmetic: Arithmetic,
    function: CUfunction,
    cells_per_group: u32,
    shared_bytes: u32,
}

struct Cuda {
    description: AcceleratorInfo,
    steps: Vec<CUfunction>,
    multiplications: Vec<Multiplication>,
    allocations: Vec<Address>,
    cublas: Option<Cublas>,
}

fn named<T>(outcome: Result<T, DriverError>) -> Result<T> {
    outcome.map_err(|error| anyhow!("{:?}", error.0))
}

/// Check this first, because every other call into cudarc panics without the library.
pub fn is_installed() -> bool {
    // SAFETY: this only tries to load NVIDIA's library.
    unsafe { sys::is_culib_present() }
}

fn attribute(device: CUdevice, which: Attribute) -> Result<i32> {
    // SAFETY: the device came from the driver.
    named(unsafe { result::device::get_attribute(device, which) })
}

/// Lists the devices, each with its PCI address.
fn devices() -> Result<Vec<(String, CUdevice)>> {
    ensure!(is_installed(), "NVIDIA's driver library, libcuda, is not installed");
    named(result::init()).context("CUDA does not start")?;
    let describe = |ordinal| {
        let device = named(result::device::get(ordinal))?;
        let place = [
            Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ];
        let [domain, bus, slot] = place.map(|which| attribute(device, which));
        Ok((format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?), device))
    };
    (0..named(result::device::get_count())?).map(describe).collect()
}

pub fn addresses() -> Vec<String> {
    devices().unwrap_or_default().into_iter().map(|(address, _)| address).collect()
}

pub fn open(address: &str) -> Result<Box<dyn Accelerator>> {
    let (_, device) =
        devices()?.into_iter().find(|(own, _)| own == address).context("CUDA does not offer it")?;
    let capability = 10
        * attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let (built_for, code) =
        code::for_capability(capability).with_context(|| format!("sm_{capability} is too old"))?;
    // The driver's loader requires aligned code.
    let mut aligned = vec![0_u64; code.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut aligned)[..code.len()].copy_from_slice(code);
    // SAFETY: the device came from the driver, the context is never released, and `aligned` is a
    // whole cubin or PTX that ends in a NUL.
    let module = unsafe {
        // Waiting must not spin: six cards share two cores.
        named(
            sys::cuDevicePrimaryCtxSetFlags_v2(
                device,
                sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32,
            )
            .result(),
        )?;
        named(
            result::primary_ctx::retain(device)
                .and_then(|context| result::ctx::set_current(context)),
        )
        .context("it does not start")?;
        named(result::module::load_data(aligned.as_ptr().cast()))
            .context("cannot load the kernels")?
    };
    // SAFETY: the module is never unloaded.
    let function =
        |name: String| named(unsafe { result::module::get_function(module, CString::new(name)?) });

    let mut multiplications = Vec::new();
    for (arithmetic, since, rows, shared_bytes) in [
        (Arithmetic::Int8, 75, 256, INT8_STAGE_BYTES * if built_for >= 80 { 4 } else { 2 }),
        (Arithmetic::Fp16, 70, 128, FP16_SHARED_BYTES),
        (Arithmetic::Dp4a, 61, 128, 0),
        (Arithmetic::Fp32, 0, 128, 0),
    ] {
        if built_for >= since {
            let function = function(arithmetic.to_string())?;
            let allowance =
                sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            if shared_bytes > 0 {
                let bytes = shared_bytes.try_into()?;
                // SAFETY: the function came from the loaded module.
                named(unsafe { sys::cuFuncSetAttribute(function, allowance, bytes) }.result())?;
            }
            multiplications.push(Multiplication {
                arithmetic,
                function,
                cells_per_group: rows * 128,
                shared_bytes,
            });
        }
    }
    let name = named(result::device::get_name(device))?;
    let (_, total) = named(result::mem_get_info())?;
    let mut exact =
        Vec::from_iter(multiplications.iter().map(|multiplication| multiplication.arithmetic));
    // GTX 16 cards have Turing's instructions, but no tensor cores behind them.
    exact.sort_by_key(|arithmetic| name.contains("GTX 16") && *arithmetic != Arithmetic::Dp4a);
    let description = AcceleratorInfo {
        name,
        backend: "cuda",
        memory_bytes: (attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0)
            .then_some(total as u64),
        has_fp16: exact.contains(&Arithmetic::Fp16),
        exact,
        panel_lines: if built_for >= 70 { 8192 } else { 4096 },
    };
    let steps =
        (0..STEPS).map(|number| function(format!("step_{number}"))).collect::<Result<_>>()?;
    Ok(Box::new(Cuda {
        description,
        steps,
        multiplications,
        allocations: Vec::new(),
        cublas: None,
    }))
}

fn launch(
    function: CUfunction,
    groups: u32,
    threads: u32,
    shared_bytes: u32,
    mut arguments: KernelArguments,
) -> Result<()> {
    let parameters = &mut [(&raw mut arguments).cast()];
    // SAFETY: every kernel takes one `KernelArguments`, which the driver copies during the call. A fault
    // on the device is an error, and cannot touch this process.
    named(unsafe {
        result::launch_kernel(
            function,
            (groups, 1, 1),
            (threads, 1, 1),
            shared_bytes,
            result::stream::null(),
            parameters,
        )
    })
}

impl Accelerator for Cuda {
    fn description(&self) -> &AcceleratorInfo {
        &self.description
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(named(result::mem_get_info())?.0 as u64)
    }

    fn allocate(&mut self, bytes: u64) -> Result<Address> {
        // SAFETY: the host never reads through this address.
        let address = named(unsafe { result::malloc_sync(bytes.try_into()?) })?;
        self.allocations.push(address);
        Ok(address)
    }

    fn free_all(&mut self) -> Result<()> {
        self.finish()?;
        // SAFETY: each was allocated above and is freed once, with no work under way.
        self.allocations
            .drain(..)
            .try_for_each(|address| named(unsafe { result::free_sync(address) }))
    }

    fn launch(&mut self, step: KernelStep, arguments: KernelArguments) -> Result<()> {
        launch(
            self.steps[step as usize],
            arguments.count.div_ceil(THREADS_PER_GROUP),
            THREADS_PER_GROUP,
            0,
            arguments,
        )
    }

    fn multiply(&mut self, arithmetic: Arithmetic, arguments: KernelArguments) -> Result<()> {
        let found = self
            .multiplications
            .iter()
            .find(|multiplication| multiplication.arithmetic == arithmetic);
        let Multiplication { function, cells_per_group, shared_bytes, .. } =
            *found.with_context(|| format!("it has no {arithmetic}"))?;
        launch(function, arguments.m * arguments.n / cells_per_group, 256, shared_bytes, arguments)
    }

    fn read(&mut self, from: Address, into: &mut [u8]) -> Result<()> {
        // SAFETY: the driver writes just `into`, and is done when it returns.
        named(unsafe { result::memcpy_dtoh_sync(into, from) })
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the driver reads just `bytes`, and is done with them when it returns.
        named(unsafe { result::memcpy_htod_sync(to, bytes) })
    }

    fn finish(&mut self) -> Result<()> {
        named(result::ctx::synchronize())
    }

    fn has_cublas(&self) -> bool {
        cublas::is_installed()
    }

    fn multiply_by_cublas(
        &mut self,
        arithmetic: Arithmetic,
        arguments: KernelArguments,
    ) -> Result<()> {
        let cublas = self.cublas.take().map_or_else(Cublas::start, Ok)?;
        self.cublas.insert(cublas).multiply(arithmetic, arguments)
    }
}
