//! The few functions that libfabric exports.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use nix::libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, sigaction};

use super::abi::{Fabric, FabricAttr, Info};

type Text = *const c_char;

pub struct Library {
    pub getinfo: unsafe extern "C" fn(u32, Text, Text, u64, *const Info, *mut *mut Info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> Text,
    _handle: libloading::Library,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        LIBRARY.get_or_init(|| keeping_signal_handlers(Self::load)).as_ref().map_err(|error| {
            let cause = std::error::Error::source(error).unwrap_or(error);
            anyhow!("cannot load libfabric ({cause}); install it, on Debian as libfabric1")
        })
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the fields have these functions' types, and the library is never unloaded.
        unsafe {
            let handle = libloading::Library::new("libfabric.so.1")?;
            Ok(Self {
                getinfo: *handle.get("fi_getinfo")?,
                dupinfo: *handle.get("fi_dupinfo")?,
                freeinfo: *handle.get("fi_freeinfo")?,
                fabric: *handle.get("fi_fabric")?,
                strerror: *handle.get("fi_strerror")?,
                _handle: handle,
            })
        }
    }

    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: it returns a terminated string for any number.
        unsafe { CStr::from_ptr((self.strerror)(error.saturating_abs())) }.to_string_lossy().into()
    }

    pub fn check(&self, status: c_int, action: &str) -> Result<()> {
        ensure!(status >= 0, "libfabric cannot {action}: {}", self.describe(status));
        Ok(())
    }
}

/// Debian's libfabric links to libpsm_infinipath, which takes these signals over as it is loaded.
/// Ctrl-C would then end a Python program at once.
fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    let handlers = [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT].map(|signal| {
        let mut handler = MaybeUninit::zeroed();
        // SAFETY: this only reads the handler, into room of the right type.
        unsafe { sigaction(signal, null(), handler.as_mut_ptr()) };
        (signal, handler)
    });
    let result = work();
    for (signal, handler) in handlers {
        // SAFETY: this puts back what was there.
        unsafe { sigaction(signal, handler.as_ptr(), null_mut()) };
    }
    result
}
