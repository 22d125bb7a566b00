//! cuBLAS, where the machine has it. It is used for figures only.

#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::{Context, Result};
use cudarc::cublas::sys::{
    self, cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType,
};

use crate::gpu::accelerator::{Arguments, Arithmetic};

pub fn is_installed() -> bool {
    // SAFETY: this only tries to load NVIDIA's library.
    unsafe { sys::is_culib_present() }
}

pub struct Cublas(sys::cublasHandle_t);

impl Cublas {
    /// A CUDA context must be current.
    pub fn start() -> Result<Self> {
        cudarc::cublas::result::create_handle().map(Self).context("cuBLAS does not start")
    }

    /// Sums are FP32 for both types, as in PyTorch.
    pub fn multiply(
        &self,
        arithmetic: Arithmetic,
        Arguments { a, b, c, n, .. }: Arguments,
    ) -> Result<()> {
        let kind = if arithmetic == Arithmetic::Fp16 {
            cudaDataType::CUDA_R_16F
        } else {
            cudaDataType::CUDA_R_32F
        };
        let (as_is, n, [one, zero]) =
            (cublasOperation_t::CUBLAS_OP_N, n.try_into()?, [1.0_f32, 0.0]);
        let [a, b, c] = [a, b, c].map(|address| address as *mut c_void);
        let (sums, method) =
            (cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT);
        let [one, zero] = [&raw const one, &raw const zero].map(<*const f32>::cast);
        // SAFETY: the handle is live, the two factors are read during the call, and all other
        // pointers are the device's, where a fault is an error and cannot touch this process.
        let status = unsafe {
            sys::cublasGemmEx(
                self.0, as_is, as_is, n, n, n, one, a, kind, n, b, kind, n, zero, c, kind, n, sums,
                method,
            )
        };
        status.result().context("cuBLAS cannot multiply")
    }
}
