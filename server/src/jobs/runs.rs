//! The routes by which nodes get their runs and hand in results.
//!
//! A job's key lets a caller work on that job. Which node it is, the head tells by its address.

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use rigboot_delivery::client::Stream;
use rigboot_formats::Hash;
use rigboot_formats::text::printable;
use rigboot_formats::wire::MAX_DETAIL_CHARS;
use rigboot_spool::Job;
use rigboot_spool::orders::{
    Assignment, Exit, Files, MAX_LOG_BYTES, MAX_OFFER_BYTES, Offer, Outcome, RESULT_PROTOCOL,
    Returned, RunId, run_path,
};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_util::io::ReaderStream;

use crate::Head;
use crate::http::{Failure, Peer, REQUEST_TIME, bearer_token};

/// More than any run can have had, so that sums stay finite.
const MAX_CPU_SECONDS: f64 = 1e12;

pub fn routes() -> Router<Arc<Head>> {
    let run = run_path("{job}", "{run}");
    Router::new()
        .route(&run, get(async |open: OpenRun| Json(open.assignment)))
        .route(&format!("{run}/files/{{hash}}"), get(file))
        .route(&format!("{run}/result"), get(result))
}

#[derive(Deserialize)]
struct RunPath {
    job: u32,
    run: RunId,
    hash: Option<Hash>,
}

/// A run that has no result yet.
struct OpenRun {
    job: Job,
    path: RunPath,
    assignment: Assignment,
}

impl FromRequestParts<Arc<Head>> for OpenRun {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, head: &Arc<Head>) -> Result<Self, Failure> {
        let path = Path::<RunPath>::from_request_parts(request, head).await;
        let Path(path) = path.map_err(|_| Failure::not_found("such run"))?;
        let key = bearer_token(&request.headers).map(|key| Hash::of(&key.0));
        let job = head.jobs.spool.job(path.job);
        let job = job.map(|job| anyhow::Ok((job.ticket()?, job))).transpose()?;
        let (ticket, job) = (job.filter(|(ticket, _)| Some(Hash::of(&ticket.key.0)) == key))
            .ok_or_else(|| {
                Failure(StatusCode::UNAUTHORIZED, "this is not the key of that job".into())
            })?;
        let peer =
            request.extensions.get::<Peer>().and_then(|peer| head.roster.boot_at(peer.remote));
        let (mac, _) = peer.ok_or_else(|| {
            Failure(StatusCode::FORBIDDEN, "no node booted at this address".into())
        })?;
        let is_open = !job.has_result(path.run) && !job.is_cancelled();
        let orders =
            if is_open { job.batch(path.run.batch).map_err(gone_if_missing)? } else { Vec::new() };
        let order = (orders.into_iter().nth(path.run.index as usize))
            .ok_or_else(|| Failure(StatusCode::GONE, "this run is no longer wanted".into()))?;
        let node = head.config().nodes.name_of(mac);
        Ok(Self { job, path, assignment: Assignment { task: ticket.task, order, node } })
    }
}

/// A node gives up at a refusal, and tries again after a fault of the head's.
fn gone_if_missing(error: anyhow::Error) -> Failure {
    match error.downcast_ref().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::NotFound) => Failure(StatusCode::GONE, format!("{error:#}")),
        _ => error.into(),
    }
}

/// Only inputs, so that no node can copy another's result.
async fn file(OpenRun { job, path, assignment }: OpenRun) -> Result<Body, Failure> {
    let is_input = |hash: &Hash| assignment.inputs().any(|(_, input)| input.blob.hash == *hash);
    let hash = path.hash.filter(is_input).ok_or_else(|| Failure::not_found("such input"))?;
    let file = job.open_file(hash).map_err(gone_if_missing)?;
    Ok(Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), 1 << 16)))
}

/// A raw stream, since a result may take longer than a request may.
async fn result(open: OpenRun, request: Request) -> impl IntoResponse {
    tokio::spawn(async move {
        let mut stream = BufReader::new(TokioIo::new(hyper::upgrade::on(request).await?));
        let mut line = String::new();
        tokio::time::timeout(
            REQUEST_TIME,
            (&mut stream).take(MAX_OFFER_BYTES).read_line(&mut line),
        )
        .await??;
        match open.check(&line) {
            Ok(offer) => open.take(offer, &mut stream).await?,
            Err(error) => stream.write_all(printable(&error.to_string(), 200).as_bytes()).await?,
        }
        // After any other fault, such as a full disk, the node hears nothing and tries again.
        stream.write_all(b"\n").await?;
        anyhow::Ok(stream.shutdown().await?)
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, RESULT_PROTOCOL)])
}

impl OpenRun {
    fn check(&self, line: &str) -> Result<Offer> {
        let offer: Offer = serde_json::from_str(line)?;
        for (name, size) in &offer.sizes {
            let most = self.assignment.task.outputs.get(name);
            ensure!(most.is_some_and(|most| size <= most), "{name} is no output, or is too large");
        }
        Ok(offer)
    }

    async fn take(self, Offer { exit, sizes }: Offer, stream: &mut impl Stream) -> Result<()> {
        let mut files = Files::new();
        for (name, size) in sizes {
            files.insert(name, self.job.add_file(&mut *stream, size).await?);
        }
        let exit = Exit {
            failure: exit.failure.map(|failure| printable(&failure, MAX_DETAIL_CHARS)),
            log: exit.log
                [exit.log.ceil_char_boundary(exit.log.len().saturating_sub(MAX_LOG_BYTES))..]
                .into(),
            cpu_seconds: exit.cpu_seconds.clamp(0.0, MAX_CPU_SECONDS),
        };
        let outcome = Outcome::Ended(Returned { node: self.assignment.node, exit, files });
        tokio::task::spawn_blocking(move || self.job.put_result(self.path.run, &outcome)).await?
    }
}
