//! Fetches a blob into a file, across as many attempts as it takes, and verifies it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use http_body_util::BodyExt;
use hyper::header::RANGE;
use hyper::{Method, StatusCode};
use rigboot_formats::{Blob, Hash};
use tokio::time::timeout;

use crate::client::{Endpoint, Refused, STALL_TIMEOUT};

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    /// The next attempt resumes where this one ended.
    #[error("{0:#}")]
    Interrupted(#[from] anyhow::Error),
    #[error("the head does not serve it: {0}")]
    Refused(Refused),
    #[error("it is cut short: {received} of {expected} bytes")]
    CutShort { received: u64, expected: u64 },
    #[error("it is altered: its contents do not match the hash {}", .0.short())]
    Altered(Hash),
    #[error("it cannot be stored: {0}")]
    Storage(#[from] io::Error),
}

impl DownloadError {
    /// Classifies an error of [`Endpoint::send`].
    pub(crate) fn of_request(error: anyhow::Error) -> Self {
        error.downcast().map_or_else(Self::Interrupted, Self::Refused)
    }
}

pub struct Download<'a> {
    blob: Blob,
    file: &'a File,
    /// The hasher has seen exactly the bytes that are in the file.
    hasher: blake3::Hasher,
}

impl<'a> Download<'a> {
    pub fn new(blob: Blob, file: &'a File) -> Self {
        Self { blob, file, hasher: blake3::Hasher::new() }
    }

    /// After `Ok`, the file holds exactly the blob. Until then the file must not be used.
    pub async fn attempt(&mut self, source: &Endpoint, path: &str) -> Result<(), DownloadError> {
        let result = self.receive(source, path).await;
        if !matches!(result, Ok(()) | Err(DownloadError::Interrupted(_))) {
            self.hasher.reset();
        }
        self.file.set_len(self.hasher.count())?;
        result
    }

    async fn receive(&mut self, source: &Endpoint, path: &str) -> Result<(), DownloadError> {
        let mut request = source.request(Method::GET, path);
        if (1..self.blob.size).contains(&self.hasher.count()) {
            request = request.header(RANGE, format!("bytes={}-", self.hasher.count()));
        }
        let response = source.send(request, Vec::new()).await.map_err(DownloadError::of_request)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.hasher.reset();
        }
        let mut body = response.into_body();
        while let Some(frame) = timeout(STALL_TIMEOUT, body.frame()).await.context("it stalled")? {
            let frame = frame.context("the transfer broke off")?;
            let Some(data) = frame.data_ref() else { continue };
            if self.hasher.count() + data.len() as u64 > self.blob.size {
                return Err(DownloadError::Altered(self.blob.hash));
            }
            self.file.write_all_at(data, self.hasher.count())?;
            self.hasher.update(data);
        }
        if self.hasher.count() < self.blob.size {
            Err(DownloadError::CutShort { received: self.hasher.count(), expected: self.blob.size })
        } else if Hash::from(self.hasher.finalize()) != self.blob.hash {
            Err(DownloadError::Altered(self.blob.hash))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::thread::JoinHandle;

    use super::*;

    /// Answers one connection with each script, and returns the requests.
    fn server(answers: &'static [&'static str]) -> (Endpoint, JoinHandle<Vec<String>>) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Endpoint::Plain(listener.local_addr().unwrap());
        let serve = move |answer: &&str| {
            let mut stream = listener.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            stream.write_all(answer.as_bytes()).unwrap();
            request
        };
        (endpoint, std::thread::spawn(move || answers.iter().map(serve).collect()))
    }

    #[tokio::test]
    async fn a_broken_transfer_resumes_at_its_offset() {
        let (source, requests) = server(&[
            "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nplu",
            "HTTP/1.1 206 Partial Content\r\nContent-Length: 3\r\n\r\ngin",
        ]);
        let file = tempfile::tempfile().unwrap();
        let mut download = Download::new(Blob::of(b"plugin"), &file);
        assert!(matches!(download.attempt(&source, "/").await, Err(DownloadError::Interrupted(_))));
        download.attempt(&source, "/").await.unwrap();
        assert_eq!(io::read_to_string(&file).unwrap(), "plugin");
        assert!(requests.join().unwrap()[1].contains("range: bytes=3-"));
    }

    #[tokio::test]
    async fn wrong_bytes_are_named_and_thrown_away() {
        let (source, _) = server(&[
            "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nplug",
            "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nplugon",
            "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nplugins",
            "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nplugin",
        ]);
        let file = tempfile::tempfile().unwrap();
        let mut download = Download::new(Blob::of(b"plugin"), &file);
        for cause in ["cut short: 4 of 6", "altered", "altered", "404"] {
            let error = download.attempt(&source, "/").await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert_eq!(file.metadata().unwrap().len(), 0);
        }
        download.attempt(&source, "/").await.unwrap();
    }
}
