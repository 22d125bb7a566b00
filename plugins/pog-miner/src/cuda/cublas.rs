//! cuBLAS, where the machine has it. It is used for figures only.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::gpu::accelerator::{Address, Arithmetic, KernelArguments};

/// Only a toolkit installs the name without a version. cudarc's own loader does not know of version
/// 13.
const NAMES: [&str; 4] = ["libcublas.so", "libcublas.so.13", "libcublas.so.12", "libcublas.so.11"];

const CUBLAS_OP_N: c_int = 0;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_GEMM_DEFAULT: c_int = -1;
const CUDA_R_32F: c_int = 0;
const CUDA_R_16F: c_int = 2;

type Create = unsafe extern "C" fn(handle: *mut *mut c_void) -> c_int;
type GemmEx = unsafe extern "C" fn(
    handle: *mut c_void,
    a_operation: c_int,
    b_operation: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: *const f32,
    a: Address,
    a_type: c_int,
    a_stride: c_int,
    b: Address,
    b_type: c_int,
    b_stride: c_int,
    beta: *const f32,
    c: Address,
    c_type: c_int,
    c_stride: c_int,
    compute_type: c_int,
    algorithm: c_int,
) -> c_int;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: this only tries to load NVIDIA's library.
    NAMES.into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

pub fn is_installed() -> bool {
    LIBRARY.is_some()
}

pub struct Cublas {
    handle: *mut c_void,
    gemm: GemmEx,
}

impl Cublas {
    /// A CUDA context must be current.
    pub fn start() -> Result<Self> {
        let library = LIBRARY.as_ref().context("there is no cuBLAS")?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the functions have these types from version 11 on, and the library is never
        // unloaded.
        let (status, gemm) = unsafe {
            let create: Create = *library.get("cublasCreate_v2")?;
            (create(&raw mut handle), *library.get("cublasGemmEx")?)
        };
        ensure!(status == 0, "cuBLAS does not start (status {status})");
        Ok(Self { handle, gemm })
    }

    /// Sums are FP32 for both types, as in PyTorch.
    pub fn multiply(
        &self,
        arithmetic: Arithmetic,
        KernelArguments { a, b, c, n, .. }: KernelArguments,
    ) -> Result<()> {
        let Self { handle, gemm } = *self;
        let kind = if arithmetic == Arithmetic::Fp16 { CUDA_R_16F } else { CUDA_R_32F };
        let as_is = CUBLAS_OP_N;
        let sums = CUBLAS_COMPUTE_32F;
        let method = CUBLAS_GEMM_DEFAULT;
        let n = n.try_into()?;
        // SAFETY: the handle is live, the two factors are read during the call, and all other
        // pointers are the device's, where a fault is an error and cannot touch this process.
        let status = unsafe {
            gemm(
                handle, as_is, as_is, n, n, n, &1.0, a, kind, n, b, kind, n, &0.0, c, kind, n,
                sums, method,
            )
        };
        ensure!(status == 0, "cuBLAS cannot multiply (status {status})");
        Ok(())
    }
}
