//! The scripts of iPXE and GRUB. They never give up: nobody is there to press a key.

use std::net::SocketAddrV4;

use rigboot_formats::Mac;
use rigboot_formats::image::{CpuSignature, Image};
use rigboot_formats::wire::blob_path;
use serde::Deserialize;

use super::paths::{ipxe_script_url, loader_error_path, script_path, stage1_path};
use crate::model::boot::Boot;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    Ipxe,
    Grub,
}

/// What the head knows of a node's hardware from its earlier boots.
#[derive(Clone, Copy)]
pub struct Stage1Needs {
    pub all_drivers: bool,
    pub cpu: Option<CpuSignature>,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ipxe => "iPXE",
            Self::Grub => "GRUB",
        }
    }

    /// Returns the script that the loader reads by itself as it starts. It is the same for all
    /// nodes, and asks for the node's own script. For iPXE that spares a second round of DHCP.
    pub fn entry(self, head: SocketAddrV4) -> String {
        match self {
            Self::Ipxe => {
                let url = ipxe_script_url(head, "${netX/mac:hexhyp}");
                // `netX` is the NIC that was opened last, so only one may be open. The NIC that the
                // firmware booted from is the one with an address. If none has one, all are tried.
                format!(
                    "#!ipxe
set syslog {log} ||
set index:int32 0
:search
isset ${{net${{index}}/mac}} || goto lease
isset ${{net${{index}}/ip}} && set nic net${{index}} && goto open ||
inc index
goto search
:open
ifopen ${{nic}} && goto ask ||
:lease
ifclose ||
dhcp ${{nic}} || goto wait
:ask
chain --autofree {url} ||
:wait
echo Rigboot: waiting for the head at {head}
sleep 3
goto lease
",
                    log = head.ip()
                )
            }
            Self::Grub => {
                let path = script_path("grub", "${net_default_mac}");
                format!(
                    "while true; do
  source (http,{head}){path}
  echo Rigboot: waiting for the head at {head}
  sleep 5
done
"
                )
            }
        }
    }

    /// Returns the words that make this loader give the kernel these arguments.
    fn escape(self, arguments: &[&str]) -> String {
        match self {
            // iPXE has no quotes. It splits a line at spaces, looks for comments and separators, and
            // only then replaces a setting that is not set with nothing.
            Self::Ipxe => {
                let words = arguments.iter().flat_map(|argument| argument.split(' ')).map(|word| {
                    let is_special = word.starts_with('#') || ["", ";", "&&", "||"].contains(&word);
                    if is_special { format!("${{nothing}}{word}") } else { word.into() }
                });
                Vec::from_iter(words).join(" ")
            }
            // GRUB would escape a double quote. It puts its own around an argument with a space,
            // which the kernel reads as it reads a quoted value.
            Self::Grub => {
                let words = arguments.iter().map(|own| format!("'{}'", own.replace('"', "")));
                Vec::from_iter(words).join(" ")
            }
        }
    }

    pub fn boot(
        self,
        head: SocketAddrV4,
        boot: &Boot,
        image: &Image,
        hardware: Stage1Needs,
        kernel_args: &[&str],
    ) -> String {
        let kernel_args = self.escape(kernel_args);
        let kernel = blob_path(image.kernel.hash);
        let known_cpu = format!("{:08x}", hardware.cpu.map_or(0, |cpu| cpu.0));
        // GRUB can name neither its NIC nor its CPU.
        let (nic, cpu) = match self {
            Self::Ipxe if hardware.all_drivers => ("all", "${cpu}"),
            Self::Ipxe => ("${netX/busid:hexhyp}", "${cpu}"),
            Self::Grub => ("all", known_cpu.as_str()),
        };
        let stage1 = format!("{}?cpu={cpu}", stage1_path(image.stage1.hash, nic));
        // Loaders have no random numbers, so the MAC spreads a rack's retries.
        let pause = 2 + boot.mac.0[5] % 5;
        let error_path = loader_error_path(boot.id, "${errno}");
        match self {
            // Under UEFI, the kernel finds its initramfs only if `initrd=` names it. An iPXE
            // reports an error by fetching its number. The answer is a script, which reboots a node
            // whose plan has changed. Only Rigboot's own iPXE can read the CPU's signature.
            Self::Ipxe => format!(
                "#!ipxe
set cpu {known_cpu}
isset ${{cpuid/0.1}} && set cpu ${{cpuid/0.1:hexraw}} ||
:fetch
imgfree ||
kernel --name vmlinuz --timeout 60000 http://{head}{kernel} initrd=stage1 {kernel_args} || goto wait
initrd --name stage1 --timeout 60000 http://{head}{stage1} || goto wait
boot ||
:wait
chain --autofree --timeout 3000 http://{head}{error_path} ||
echo Rigboot: waiting for the head at {head}
sleep {pause}
goto fetch
"
            ),
            // After a failure, the entry script asks again.
            Self::Grub => {
                format!(
                    "if linux (http,{head}){kernel} {kernel_args}; then
  if initrd '(http,{head}){stage1}'; then boot; fi
fi
"
                )
            }
        }
    }

    /// Returns the script for a node that cannot boot yet. An error status would send the node
    /// back to its firmware.
    pub fn wait(self, head: SocketAddrV4, mac: Mac) -> String {
        let advice = format!(
            "echo Rigboot: this node cannot boot yet. On the head, run: rigboot node show {mac}"
        );
        match self {
            Self::Ipxe => {
                let url = ipxe_script_url(head, &mac.dashed());
                format!(
                    "#!ipxe\n:wait\n{advice}\nsleep 10\nchain --autofree --replace {url} || goto wait\n"
                )
            }
            Self::Grub => format!("{advice}\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_argument_ends_a_loaders_command() {
        let arguments = ["m=64K$0x1;2", "d=\"a  ; #b\"", "||"];
        assert_eq!(
            Dialect::Ipxe.escape(&arguments),
            "m=64K$0x1;2 d=\"a ${nothing} ${nothing}; ${nothing}#b\" ${nothing}||"
        );
        assert_eq!(Dialect::Grub.escape(&arguments), "'m=64K$0x1;2' 'd=a  ; #b' '||'");
    }
}
