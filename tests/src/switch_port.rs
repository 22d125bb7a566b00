//! A switch port between a guest and its bridge, which can drop and change frames. The host's
//! kernel may have neither VLANs nor a spanning tree.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use rigboot_delivery::client::with_short_socket_path;
use rigboot_lab::MachineSpec;

use crate::Data;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    FromGuest,
    ToGuest,
}

/// Has `pass` see each frame of the guest's NIC. It returns the frame to send on, if any.
pub fn interpose(
    data: &Data,
    spec: &mut MachineSpec,
    pass: impl FnMut(Direction, Vec<u8>) -> Option<Vec<u8>> + Send + 'static,
) {
    let pass = Arc::new(Mutex::new(pass));
    let arguments = &mut spec.extra_qemu_args;
    arguments.extend(["-set".into(), "netdev.cable.vnet_hdr=off".into()]);
    for (queue, direction) in [("rx", Direction::FromGuest), ("tx", Direction::ToGuest)] {
        let [taken, returned] = ["out", "in"].map(|end| {
            let id = format!("{queue}-{end}");
            arguments.extend(["-chardev".into(), format!("socket,id={id},path={id}.sock")]);
            with_short_socket_path(&data.path(format!("{id}.sock")), |path| {
                UnixListener::bind(path)
            })
            .unwrap()
        });
        let filter = format!(
            "filter-redirector,id={queue},netdev=cable,queue={queue},outdev={queue}-out,indev={queue}-in"
        );
        arguments.extend(["-object".into(), filter]);
        let pass = pass.clone();
        // QEMU waits while it writes a frame, so reading must not wait for it to take one back.
        let (send, passed) = std::sync::mpsc::channel::<Vec<u8>>();
        std::thread::spawn(move || -> std::io::Result<()> {
            let mut output = returned.accept()?.0;
            passed.iter().try_for_each(|frame| {
                output.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat())
            })
        });
        std::thread::spawn(move || -> std::io::Result<()> {
            let mut input = std::io::BufReader::new(taken.accept()?.0);
            loop {
                let mut length = [0; 4];
                input.read_exact(&mut length)?;
                let mut frame = vec![0; u32::from_be_bytes(length) as usize];
                input.read_exact(&mut frame)?;
                if let Some(frame) = pass.lock().unwrap()(direction, frame) {
                    let _ = send.send(frame);
                }
            }
        });
    }
}

/// Returns the destination port and the payload, if the untagged frame holds UDP over IPv4.
pub fn udp_in(frame: &[u8]) -> Option<(u16, &[u8])> {
    (frame.get(12..15)? == [8, 0, 0x45] && *frame.get(23)? == 17).then_some(())?;
    let field = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    Some((field(36)?, frame.get(42..34 + usize::from(field(38)?))?))
}
