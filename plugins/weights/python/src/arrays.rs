//! Python's arrays, by their addresses.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::Result;
use pyo3::prelude::*;
use rigboot_weights::memory::Memory;
use rigboot_weights::tensor::Tensor;

/// A name, a type, a shape, the address of contiguous values, and the object that keeps them there.
#[derive(FromPyObject)]
pub struct Array(String, String, Vec<u64>, usize, Py<PyAny>);

impl Array {
    pub fn tensor(&self) -> Result<Tensor> {
        let tensor = Tensor { name: self.0.clone(), dtype: self.1.parse()?, shape: self.2.clone() };
        tensor.check().map(|()| tensor)
    }

    pub fn values(&self, bytes: u64) -> &[u8] {
        if bytes == 0 {
            return &[];
        }
        // SAFETY: the Python half vouches for the address, and checks before each push that the array
        // has not moved. The manual says that it must not change during one.
        unsafe { std::slice::from_raw_parts(self.3 as *const u8, bytes as usize) }
    }

    pub fn into_memory(self) -> Result<Memory> {
        let bytes = self.tensor()?.bytes() as usize;
        // SAFETY: the Python half has checked that the array is writable, and the memory keeps its
        // owner. No Rust code reads a receiver's arrays.
        Ok(unsafe { Memory::foreign(self.3, bytes, Arc::new(self.4)) })
    }
}
