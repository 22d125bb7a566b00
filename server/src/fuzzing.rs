//! Entry points for the fuzz targets in `tests/fuzz`.

pub use crate::net::dhcp::fuzz as dhcp;
pub use crate::net::tftp::fuzz as tftp;

pub fn syslog(datagram: &[u8]) {
    for line in [
        crate::net::log_lines::from_syslog(datagram),
        crate::net::log_lines::from_netconsole(datagram),
    ] {
        assert!(!rigboot_formats::text::printable(&line, 1000).contains(char::is_control));
    }
}
