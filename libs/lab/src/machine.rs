//! A QEMU machine with a serial console and one cable into a private network.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_formats::command::output_of;
use rigboot_formats::{Hash, Mac};

use crate::{Network, Process, SoftwareTpm};

const QEMU: &str = "qemu-system-x86_64";
const OVMF: &str = "/usr/share/OVMF";

#[derive(Clone, Debug)]
pub enum Boot {
    /// QEMU's option ROM is itself an iPXE.
    Bios,
    UefiPxe,
    UefiHttp,
    /// The machine boots by UEFI PXE, with Microsoft's keys enrolled.
    SecureBoot,
    /// The machine starts straight into a kernel, with no network boot.
    Kernel {
        kernel: PathBuf,
        initramfs: PathBuf,
        arguments: String,
    },
}

#[derive(Clone, Debug)]
pub struct MachineSpec {
    pub mac: Mac,
    pub boot: Boot,
    pub memory_mb: u32,
    /// QEMU's name for the NIC's model. UEFI has a driver only for the usual one.
    pub nic: &'static str,
    /// The mainboard's serial number, which the head binds a machine without a TPM to.
    pub serial_number: String,
    /// Whether the machine has a TPM 2.0. That takes swtpm.
    pub tpm: bool,
    /// Whether to add a display device with AMD's vendor ID, to which amdgpu does not bind.
    pub amd_display: bool,
    /// KVM is never detected automatically, because on some hosts `/dev/kvm` opens and guests then
    /// crash.
    pub kvm: bool,
    /// UEFI variables in place of OVMF's own, such as with more keys enrolled.
    pub uefi_variables: Option<PathBuf>,
    pub extra_qemu_args: Vec<String>,
}

impl MachineSpec {
    /// The machine with MAC 52:54:00:00:00:`number`.
    pub fn new(number: u8, boot: Boot) -> Self {
        let mac = Mac([0x52, 0x54, 0, 0, 0, number]);
        Self {
            mac,
            boot,
            memory_mb: 1024,
            nic: "virtio-net-pci",
            serial_number: Hash::of(&mac.0).short(),
            tpm: false,
            amd_display: false,
            kvm: false,
            uefi_variables: None,
            extra_qemu_args: Vec::new(),
        }
    }
}

pub fn require_qemu() -> Result<()> {
    output_of(Command::new(QEMU).arg("--version"))
        .context("QEMU is missing; install qemu-system-x86 and ipxe-qemu")?;
    anyhow::ensure!(Path::new(OVMF).exists(), "UEFI firmware is missing from {OVMF}; install ovmf");
    Ok(())
}

/// A running machine. Dropping it cuts the machine's power.
pub struct Machine {
    pub mac: Mac,
    /// The process's log is the serial console, and its input is the keyboard.
    pub console: Process,
    /// The name of the machine's port on the bridge.
    pub port: String,
    _tpm: Option<SoftwareTpm>,
}

impl Machine {
    /// The console's log, the firmware's settings and the TPM's keys go into `directory`.
    pub fn power_on(network: &Network, spec: &MachineSpec, directory: &Path) -> Result<Self> {
        let port = network.add_tap()?;
        let file = |ending: &str| format!("{}.{ending}", spec.mac.dashed());
        let mut qemu = network.command(QEMU);
        qemu.current_dir(directory);
        qemu.args([
            "-nodefaults",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-machine",
            "q35,graphics=off",
        ]);
        qemu.args(if spec.kvm {
            ["-accel", "kvm", "-cpu", "host"]
        } else {
            ["-accel", "tcg", "-cpu", "qemu64"]
        });
        // Without this setting the chipset's watchdog expires and resets nothing.
        qemu.args(["-global", "ICH9-LPC.noreboot=off"]);
        // The clock starts in 2001, as it does on a rig with a dead clock battery.
        qemu.args([
            "-m",
            &spec.memory_mb.to_string(),
            "-rtc",
            "base=2001-01-01",
            "-device",
            "virtio-rng-pci",
        ]);
        qemu.args(["-netdev", &format!("tap,id=cable,ifname={port},script=no,downscript=no")]);
        let mut nic = format!("{},netdev=cable,mac={},addr=0x10,bootindex=1", spec.nic, spec.mac);
        match &spec.boot {
            Boot::Bios => {}
            Boot::UefiPxe | Boot::UefiHttp | Boot::SecureBoot => {
                nic.push_str(",romfile=");
                let secure = matches!(spec.boot, Boot::SecureBoot);
                let (code, settings) = if secure { (".secboot", ".ms") } else { ("", "") };
                std::fs::copy(
                    spec.uefi_variables
                        .clone()
                        .unwrap_or(format!("{OVMF}/OVMF_VARS_4M{settings}.fd").into()),
                    directory.join(file("vars")),
                )?;
                qemu.args([
                    "-drive",
                    &format!("if=pflash,format=raw,readonly=on,file={OVMF}/OVMF_CODE_4M{code}.fd"),
                ]);
                qemu.args(["-drive", &format!("if=pflash,format=raw,file={}", file("vars"))]);
                if secure {
                    qemu.args([
                        "-machine",
                        "smm=on",
                        "-global",
                        "driver=cfi.pflash01,property=secure,value=on",
                    ]);
                }
                // The firmware tries PXE before HTTP unless PXE is switched off.
                for version in [4, 6].iter().filter(|_| matches!(spec.boot, Boot::UefiHttp)) {
                    qemu.args([
                        "-fw_cfg",
                        &format!("name=opt/org.tianocore/IPv{version}PXESupport,string=n"),
                    ]);
                }
            }
            Boot::Kernel { kernel, initramfs, arguments } => {
                qemu.arg("-kernel")
                    .arg(kernel)
                    .arg("-initrd")
                    .arg(initramfs)
                    .args(["-append", arguments]);
            }
        }
        qemu.args(["-device", &nic]);
        if spec.amd_display {
            qemu.args(["-device", "ati-vga,romfile="]);
        }
        qemu.args(["-smbios", &format!("type=2,serial={}", spec.serial_number)]);
        let tpm = spec.tpm.then(|| SoftwareTpm::start_for_qemu(&directory.join(file("tpm"))));
        let tpm = tpm.transpose()?;
        if tpm.is_some() {
            let socket = format!("socket,id=swtpm,path={}/{}", file("tpm"), SoftwareTpm::SOCKET);
            qemu.args(["-chardev", &socket, "-tpmdev", "emulator,id=tpm,chardev=swtpm"]);
            qemu.args(["-device", "tpm-crb,tpmdev=tpm"]);
        }
        let console =
            Process::start(qemu.args(&spec.extra_qemu_args), &directory.join(file("log")))?;
        Ok(Self { mac: spec.mac, console, port, _tpm: tpm })
    }
}
