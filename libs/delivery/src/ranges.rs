//! HTTP ranges, as the head and the nodes serve them.

use std::ops::Range;

use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, RANGE};
use hyper::{HeaderMap, Response, StatusCode};

/// Answers a request for a file of `size` bytes. The response's body is the range to send. A
/// request for one range gets that range, and a header that HTTP lets a server ignore gets the
/// whole file.
pub fn answer(size: u64, request: &HeaderMap) -> Response<Range<u64>> {
    let asked = request
        .get(RANGE)
        .and_then(|value| http_range_header::parse_range_header(value.to_str().ok()?).ok())
        .filter(|asked| asked.ranges.len() == 1 && size > 0);
    let granted = asked.map(|asked| {
        let range = asked.validate(size).ok()?.pop()?;
        (!range.is_empty() && *range.end() < size).then(|| range.into_inner())
    });
    let (status, part, (header, value)) = match granted {
        None => (StatusCode::OK, 0..size, (ACCEPT_RANGES, "bytes".into())),
        Some(Some((first, last))) => (
            StatusCode::PARTIAL_CONTENT,
            first..last + 1,
            (CONTENT_RANGE, format!("bytes {first}-{last}/{size}")),
        ),
        Some(None) => {
            (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, (CONTENT_RANGE, format!("bytes */{size}")))
        }
    };
    let length = part.end - part.start;
    let mut response = Response::new(part);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response.headers_mut().extend(HeaderValue::try_from(value).map(|value| (header, value)));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_clipped_refused_or_ignored() {
        for (asked, status, range, part) in [
            ("bytes=2-4", 206, Some("bytes 2-4/10"), 2..5),
            ("bytes=7-", 206, Some("bytes 7-9/10"), 7..10),
            ("bytes=-3", 206, Some("bytes 7-9/10"), 7..10),
            ("bytes=8-18446744073709551615", 206, Some("bytes 8-9/10"), 8..10),
            ("bytes=10-", 416, Some("bytes */10"), 0..0),
            ("bytes=0-1,4-5", 200, None, 0..10),
            ("lines=1-2", 200, None, 0..10),
        ] {
            let response = answer(10, &HeaderMap::from_iter([(RANGE, asked.parse().unwrap())]));
            let sent = response.headers().get(CONTENT_RANGE).map(|value| value.to_str().unwrap());
            assert_eq!(
                (response.status().as_u16(), sent, response.body()),
                (status, range, &part),
                "{asked}"
            );
        }
    }
}
