//! Serves artifacts straight from the page cache, so a byte is copied once and no client holds
//! a buffer of its own.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use axum::http::header::{ACCEPT_RANGES, CONTENT_RANGE, RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;

const MAX_MAPPINGS: usize = 200;

/// A file's inode and size, which change when a damaged blob is replaced.
type Identity = (u64, u64);

#[derive(Default)]
pub struct Mappings(Mutex<HashMap<PathBuf, (Identity, Bytes)>>);

impl Mappings {
    pub fn clear(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    pub fn open(&self, path: &Path) -> io::Result<Bytes> {
        let file = File::open(path)?;
        let identity = file.metadata().map(|metadata| (metadata.ino(), metadata.len()))?;
        let mut mappings = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, bytes)) = mappings.get(path).filter(|(known, _)| *known == identity) {
            return Ok(bytes.clone());
        }
        // SAFETY: blobs are read-only, and are replaced but never rewritten. Should someone cut
        // one short all the same, only the kernel reads these bytes, and it fails that one write.
        let bytes = Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?);
        if mappings.len() >= MAX_MAPPINGS {
            mappings.clear();
        }
        mappings.insert(path.into(), (identity, bytes.clone()));
        Ok(bytes)
    }
}

/// One range gets that range. Anything that HTTP lets a server ignore gets the whole.
pub fn respond(file: Bytes, request: &HeaderMap) -> Response {
    let size = file.len() as u64;
    let asked = request
        .get(RANGE)
        .and_then(|value| http_range_header::parse_range_header(value.to_str().ok()?).ok());
    let Some(asked) = asked.filter(|asked| asked.ranges.len() == 1 && size > 0) else {
        return ([(ACCEPT_RANGES, "bytes")], file).into_response();
    };
    match asked
        .validate(size)
        .ok()
        .and_then(|mut ranges| ranges.pop())
        .filter(|range| !range.is_empty() && *range.end() < size)
    {
        Some(range) => {
            let (first, last) = range.into_inner();
            let part = file.slice(first as usize..=last as usize);
            (
                StatusCode::PARTIAL_CONTENT,
                [(CONTENT_RANGE, format!("bytes {first}-{last}/{size}"))],
                part,
            )
                .into_response()
        }
        None => (StatusCode::RANGE_NOT_SATISFIABLE, [(CONTENT_RANGE, format!("bytes */{size}"))])
            .into_response(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_clipped_refused_or_ignored() {
        for (asked, status, range) in [
            ("bytes=2-4", 206, Some("bytes 2-4/10")),
            ("bytes=7-", 206, Some("bytes 7-9/10")),
            ("bytes=-3", 206, Some("bytes 7-9/10")),
            ("bytes=8-18446744073709551615", 206, Some("bytes 8-9/10")),
            ("bytes=10-", 416, Some("bytes */10")),
            ("bytes=0-1,4-5", 200, None),
            ("lines=1-2", 200, None),
        ] {
            let response = respond(
                Bytes::from_static(b"0123456789"),
                &HeaderMap::from_iter([(RANGE, asked.parse().unwrap())]),
            );
            let sent = response.headers().get(CONTENT_RANGE).map(|value| value.to_str().unwrap());
            assert_eq!((response.status().as_u16(), sent), (status, range), "{asked}");
        }
    }
}
