//! Python's arrays, by their addresses.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::Result;
use pyo3::prelude::*;
use rigboot_weights::memory::Memory;
use rigboot_weights::tensor::Tensor;

/// An array as the Python half describes it.
#[derive(FromPyObject)]
pub struct Array {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    /// The address of the array's values, which are contiguous.
    address: usize,
    /// The object that keeps the values at that address.
    owner: Py<PyAny>,
}

impl Array {
    pub fn tensor(&self) -> Result<Tensor> {
        let tensor = Tensor {
            name: self.name.clone(),
            dtype: self.dtype.parse()?,
            shape: self.shape.clone(),
        };
        tensor.check().map(|()| tensor)
    }

    pub fn values(&self, bytes: u64) -> &[u8] {
        if bytes == 0 {
            return &[];
        }
        // SAFETY: the Python half vouches for the address, and checks before each push that the array
        // has not moved. The manual says that it must not change during one.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, bytes as usize) }
    }

    pub fn into_memory(self) -> Result<Memory> {
        let bytes = self.tensor()?.bytes() as usize;
        // SAFETY: the Python half has checked that the array is writable, and the memory keeps its
        // owner. No Rust code makes a reference to a receiver's arrays.
        Ok(unsafe { Memory::foreign(self.address, bytes, Arc::new(self.owner)) })
    }
}
