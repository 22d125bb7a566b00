//! TFTP's wire format (RFC 1350 and 2347), read as leniently as firmware writes it.

const READ: u16 = 1;
const WRITE: u16 = 2;
const DATA: u16 = 3;
const ACK: u16 = 4;
const ERROR: u16 = 5;
const OPTION_ACK: u16 = 6;

pub const NOT_DEFINED: u16 = 0;
pub const NOT_FOUND: u16 = 1;
pub const ACCESS_VIOLATION: u16 = 2;
pub const OPTIONS_REFUSED: u16 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet {
    Read(ReadRequest),
    Write,
    Ack(u16),
    Error(u16),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadRequest {
    /// The name is kept as it was sent, and need not be text.
    pub name: Vec<u8>,
    pub block_size: Option<u64>,
    pub window_size: Option<u64>,
    pub timeout_seconds: Option<u64>,
    pub wants_size: bool,
}

impl Packet {
    /// Bytes past the end of a packet's fields are padding, and are ignored.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (opcode, body) = bytes.split_first_chunk()?;
        let number = || body.first_chunk().copied().map(u16::from_be_bytes);
        match u16::from_be_bytes(*opcode) {
            READ => ReadRequest::parse(body).map(Self::Read),
            WRITE => Some(Self::Write),
            ACK => number().map(Self::Ack),
            ERROR => number().map(Self::Error),
            _ => None,
        }
    }
}

impl ReadRequest {
    fn parse(body: &[u8]) -> Option<Self> {
        let mut fields = body.split(|&byte| byte == 0);
        let mut request = Self { name: fields.next()?.into(), ..Self::default() };
        let _mode = fields.next()?;
        while let (Some(option), Some(value)) = (fields.next(), fields.next()) {
            let number = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
            match option.to_ascii_lowercase().as_slice() {
                b"blksize" => request.block_size = number,
                b"windowsize" => request.window_size = number,
                b"timeout" => request.timeout_seconds = number,
                b"tsize" => request.wants_size = true,
                _ => {}
            }
        }
        Some(request)
    }

    /// Returns the name without its directories, and without the junk that follows it when
    /// firmware reads past the end of a DHCP option.
    pub fn file_name(&self) -> &str {
        let length = self.name.iter().take_while(|byte| byte.is_ascii_graphic()).count();
        let path = str::from_utf8(&self.name[..length]).unwrap_or_default();
        path.rsplit(['/', '\\']).next().unwrap_or_default()
    }
}

pub fn data(block: u16, payload: &[u8]) -> Vec<u8> {
    [&DATA.to_be_bytes(), &block.to_be_bytes(), payload].concat()
}

pub fn error(code: u16, message: &str) -> Vec<u8> {
    [&ERROR.to_be_bytes(), &code.to_be_bytes(), message.as_bytes(), &[0]].concat()
}

pub fn option_ack(options: &[(&str, u64)]) -> Vec<u8> {
    let pairs = options.iter().flat_map(|(name, value)| format!("{name}\0{value}\0").into_bytes());
    OPTION_ACK.to_be_bytes().into_iter().chain(pairs).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: &[u8]) -> ReadRequest {
        match Packet::parse(bytes) {
            Some(Packet::Read(request)) => request,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn names_with_trailing_junk_or_backslashes_are_understood() {
        for name in [&b"ipxe.efi\xff"[..], b"\\boot\\ipxe.efi", b"/../ipxe.efi\x01\x04junk"] {
            assert_eq!(read(&[b"\0\x01", name, b"\0octet\0"].concat()).file_name(), "ipxe.efi");
        }
    }

    #[test]
    fn padding_is_ignored() {
        let request = read(b"\0\x01a\0octet\0TSIZE\x000\0blksize\x001468\0\0\xff");
        assert_eq!((request.wants_size, request.block_size), (true, Some(1468)));
        assert_eq!(Packet::parse(b"\0\x04\0\x07\0\0\0\0"), Some(Packet::Ack(7)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_file_name_is_never_a_path(name in prop::collection::vec(prop::sample::select(&b"a./\\\xff\n"[..]), 0..12), rest: Vec<u8>) {
            let request = read(&[&b"\0\x01"[..], &name, b"\0", &rest].concat());
            prop_assert!(request.file_name().bytes().all(|byte| byte == b'a' || byte == b'.'));
        }
    }
}
