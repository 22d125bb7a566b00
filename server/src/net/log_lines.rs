//! Turns the datagrams of iPXE's syslog and the kernel's netconsole into lines.

/// The format is `<PRIORITY>TEXT`, as in RFC 3164.
pub fn from_syslog(datagram: &[u8]) -> String {
    let text = String::from_utf8_lossy(datagram);
    let after_priority = text.strip_prefix('<').and_then(|rest| rest.split_once('>'));
    after_priority
        .filter(|(priority, _)| priority.parse::<u8>().is_ok())
        .map_or(&*text, |(_, rest)| rest)
        .into()
}

/// The format is `LEVEL,SEQUENCE,MICROSECONDS,FLAGS;TEXT`. Indented lines may follow, which only
/// name the device.
pub fn from_netconsole(datagram: &[u8]) -> String {
    let text = String::from_utf8_lossy(datagram);
    let extended = || {
        let (header, body) = text.split_once(';')?;
        let microseconds: u64 = header.split(',').nth(2)?.parse().ok()?;
        Some(format!(
            "[{:>5}.{:06}] {}",
            microseconds / 1_000_000,
            microseconds % 1_000_000,
            body.lines().next()?
        ))
    };
    extended().unwrap_or_else(|| text.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn headers_go_and_anything_else_stays() {
        assert_eq!(from_syslog(b"<6>ipxe: Configuring"), "ipxe: Configuring");
        assert_eq!(from_syslog(b"<html>"), "<html>");
        assert_eq!(
            from_netconsole(b"3,512,7004200,-;amdgpu: timeout; reset\n SUBSYSTEM=pci\n"),
            "[    7.004200] amdgpu: timeout; reset"
        );
        assert_eq!(from_netconsole(b"plain; text"), "plain; text");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_survives_any_header(header in "[0-9,<é-]{0,30}", message in "[a-z][a-z;<> ]{0,20}") {
            let datagram = format!("{header};{message}");
            prop_assert!(from_netconsole(datagram.as_bytes()).ends_with(&message));
            prop_assert!(from_syslog(datagram.as_bytes()).ends_with(&message));
        }
    }
}
