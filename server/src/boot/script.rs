//! The iPXE scripts. They never give up: nobody is there to press a key.

use std::net::SocketAddrV4;

use rigboot_formats::Mac;
use rigboot_formats::image::Image;
use rigboot_formats::wire::blob_path;

use super::script_url;

/// A UEFI iPXE asks for this beside itself. It spares a second round of DHCP.
pub fn autoexec(head: SocketAddrV4) -> String {
    let url = script_url(head, "${netX/mac:hexhyp}");
    format!(
        "#!ipxe
ifopen ||
isset ${{netX/ip}} && goto ask ||
:lease
dhcp || goto wait
:ask
chain {url} ||
:wait
echo Rigboot: waiting for the head at {head}
sleep 3
goto lease
"
    )
}

pub fn boot(head: SocketAddrV4, mac: Mac, image: &Image, kernel_args: &str) -> String {
    let (kernel, stage1) = (blob_path(image.kernel.hash), blob_path(image.stage1.hash));
    // iPXE has no random numbers, so the MAC spreads a rack's retries.
    let pause = 2 + mac.0[5] % 5;
    // Under UEFI, the kernel finds its initramfs only if `initrd=` names it.
    format!(
        "#!ipxe
:fetch
imgfree ||
kernel --name vmlinuz --timeout 60000 http://{head}{kernel} initrd=stage1 {kernel_args} || goto wait
initrd --name stage1 --timeout 60000 http://{head}{stage1} || goto wait
boot ||
:wait
echo Rigboot: waiting for the head at {head}
sleep {pause}
goto fetch
"
    )
}

/// Says why there is nothing to boot, and asks again.
pub fn wait(head: SocketAddrV4, mac: Mac) -> String {
    let url = script_url(head, &mac.dashed());
    format!(
        "#!ipxe
:wait
echo Rigboot: the head has nothing for this node yet. On the head: rigboot node show {mac}
sleep 10
chain --autofree --replace {url} || goto wait
"
    )
}
