//! Makes a file a block device.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

nix::ioctl_write_int_bad!(loop_set_fd, 0x4C00);
nix::ioctl_none_bad!(loop_clear_fd, 0x4C01);
nix::ioctl_none_bad!(loop_find_free, 0x4C82);

pub struct LoopDevice {
    pub path: String,
    device: File,
}

impl LoopDevice {
    /// The device is read-only if `backing` is.
    pub fn attach(backing: &File) -> Result<Self> {
        let control = File::open("/dev/loop-control").context("cannot open /dev/loop-control")?;
        // SAFETY: the descriptor is open, and this request takes no argument.
        let path = format!("/dev/loop{}", unsafe { loop_find_free(control.as_raw_fd()) }?);
        let device = File::open(&path)?;
        // SAFETY: both descriptors are open, and the kernel takes the second by value.
        unsafe { loop_set_fd(device.as_raw_fd(), backing.as_raw_fd()) }?;
        Ok(Self { path, device })
    }

    /// Has the kernel let go of the file as soon as the device is no longer mounted.
    pub fn release_when_unused(self) -> Result<()> {
        // SAFETY: the descriptor is open, and this request takes no argument.
        unsafe { loop_clear_fd(self.device.as_raw_fd()) }?;
        Ok(())
    }
}
