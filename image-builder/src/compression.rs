//! Opens files by what they hold, whatever they are called.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use liblzma::stream::{self, Stream};
use rigboot_formats::plugin::archive::WINDOW_BYTES;

/// An xz decoder needs this much memory beside its window.
const XZ_STATE_BYTES: u64 = 1 << 20;

pub fn decompress<'a>(mut input: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(WINDOW_BYTES.ilog2())?;
            Box::new(WindowLimit(decoder))
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            let memory = WINDOW_BYTES + XZ_STATE_BYTES;
            let stream = Stream::new_stream_decoder(memory, stream::CONCATENATED)?;
            Box::new(WindowLimit(liblzma::bufread::XzDecoder::new_stream(input, stream)))
        }
        _ => Box::new(input),
    })
}

/// Says what to do when a decoder refuses a window. Both libraries call that a matter of memory.
struct WindowLimit<R>(R);

impl<R: Read> Read for WindowLimit<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.to_string().contains("memory") {
            true => io::Error::other(format!(
                "{error}; the limit for the compression window is {} MiB, so compress it with a smaller one",
                WINDOW_BYTES >> 20
            )),
            false => error,
        })
    }
}

pub fn open(path: &Path) -> Result<impl Read + use<>> {
    let cannot = || format!("cannot read {}", path.display());
    // An archive is read several times, and a pipe would wait for ever the second time.
    ensure!(fs::metadata(path).with_context(cannot)?.is_file(), "{path:?} is not a file");
    let file = File::open(path).with_context(cannot)?;
    Ok(BufReader::with_capacity(1 << 17, decompress(BufReader::new(file))?))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn text_of(compressed: &[u8]) -> Result<String> {
        Ok(io::read_to_string(decompress(compressed)?)?)
    }

    /// Packs "x" with a small window, and then changes the header to ask for `2^log` bytes.
    fn with_windows_of(log: u8) -> [Vec<u8>; 2] {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.write_all(b"x").unwrap();
        let mut zstd = encoder.finish().unwrap();
        zstd[5] = (log - 10) << 3;
        let mut xz = liblzma::encode_all(&b"x"[..], 0).unwrap();
        xz[16] = (log - 12) * 2;
        let mut checksum = flate2::Crc::new();
        checksum.update(&xz[12..20]);
        xz[20..24].copy_from_slice(&checksum.sum().to_le_bytes());
        [zstd, xz]
    }

    #[test]
    fn a_window_of_128_mib_is_read_and_a_larger_one_is_refused() {
        for (fits, over) in with_windows_of(27).into_iter().zip(with_windows_of(28)) {
            assert_eq!(text_of(&fits.repeat(2)).unwrap(), "xx");
            let error = text_of(&over).unwrap_err().to_string();
            assert!(error.contains("compression window is 128 MiB"), "{error}");
        }
    }
}
