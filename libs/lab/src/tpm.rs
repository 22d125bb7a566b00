//! A TPM 2.0 that swtpm simulates.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::Process;
use crate::process::killed_with_this_thread;

const POLL: Duration = Duration::from_millis(20);
const MAX_POLLS: u32 = 3000;

/// Dropping it cuts the TPM's power. Its keys stay in its directory, for the next start.
pub struct SoftwareTpm {
    _process: Process,
}

impl SoftwareTpm {
    /// The name of the socket in the TPM's directory.
    pub const SOCKET: &str = "socket";

    /// The socket takes the TPM's own commands, as a device does.
    pub fn start(directory: &Path) -> Result<Self> {
        Self::start_with(directory, "--server", &["--flags", "not-need-init,startup-clear"])
    }

    /// The socket is for QEMU, whose firmware starts the TPM.
    pub(crate) fn start_for_qemu(directory: &Path) -> Result<Self> {
        Self::start_with(directory, "--ctrl", &[])
    }

    fn start_with(directory: &Path, socket_option: &str, options: &[&str]) -> Result<Self> {
        std::fs::create_dir_all(directory)?;
        // swtpm writes this file once it listens.
        let ready = directory.join("pid");
        let _ = std::fs::remove_file(&ready);
        let mut swtpm = killed_with_this_thread("swtpm");
        swtpm.current_dir(directory).args(["socket", "--tpm2", "--tpmstate", "dir=."]);
        swtpm.args(["--pid", "file=pid", socket_option]);
        swtpm.arg(format!("type=unixio,path={}", Self::SOCKET)).args(options);
        let mut process = Process::start(&mut swtpm, &directory.join("log"))?;
        for _ in 0..MAX_POLLS {
            process.require_running()?;
            if ready.exists() {
                return Ok(Self { _process: process });
            }
            std::thread::sleep(POLL);
        }
        bail!("swtpm does not start; {}", process.tail())
    }
}
