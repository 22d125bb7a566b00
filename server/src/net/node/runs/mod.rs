//! The routes by which nodes get their runs and upload results.
//!
//! A job's key lets a caller work on that job. The head identifies the node by its address.

mod batch_output;

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use rigboot_delivery::client::Stream;
use rigboot_formats::Hash;
use rigboot_formats::text::printable;
use rigboot_formats::wire::MAX_DETAIL_CHARS;
use rigboot_spool::batch_output::OUTPUT_PATH;
use rigboot_spool::runs::{
    Assignment, Files, MAX_LOG_BYTES, MAX_RESULT_HEADER_BYTES, RESULT_PROTOCOL, ResultHeader,
    RunExit, RunId, RunOutcome, RunResult, run_path,
};
use rigboot_spool::{JobDirectory, Spool};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_util::io::ReaderStream;

use crate::net::http::{Endpoints, HttpError, REQUEST_TIME, bearer_token};
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;

/// No real run uses this much. The limit keeps sums finite.
const MAX_CPU_SECONDS: f64 = 1e12;

pub struct RunRoutes {
    pub config: Arc<LiveConfig>,
    pub registry: Arc<Registry>,
    pub spool: Arc<Spool>,
}

impl RunRoutes {
    pub fn into_router(self) -> Router {
        let run = run_path("{job}", "{run}");
        Router::new()
            .route(&run, get(async |open: OpenRun| Json(open.assignment)))
            .route(&format!("{run}/files/{{hash}}"), get(file))
            .route(&format!("{run}/result"), get(result))
            .route(OUTPUT_PATH, post(batch_output::receive))
            .with_state(Arc::new(self))
    }
}

#[derive(Deserialize)]
struct RunPath {
    job: u32,
    run: RunId,
    hash: Option<Hash>,
}

/// A run that has no result yet.
struct OpenRun {
    job: JobDirectory,
    path: RunPath,
    assignment: Assignment,
}

impl FromRequestParts<Arc<RunRoutes>> for OpenRun {
    type Rejection = HttpError;

    async fn from_request_parts(
        request: &mut Parts,
        routes: &Arc<RunRoutes>,
    ) -> Result<Self, HttpError> {
        let path = Path::<RunPath>::from_request_parts(request, routes).await;
        let Path(path) = path.map_err(|_| HttpError::not_found("such run"))?;
        let key = bearer_token(&request.headers).map(|key| Hash::of(&key.0));
        let job = routes.spool.job(path.job);
        let job = job.map(|job| anyhow::Ok((job.manifest()?, job))).transpose()?;
        let (manifest, job) = (job.filter(|(manifest, _)| Some(Hash::of(&manifest.key.0)) == key))
            .ok_or_else(|| {
                HttpError(StatusCode::UNAUTHORIZED, "this is not the key of that job".into())
            })?;
        let ends = request.extensions.get::<Endpoints>();
        let boot = ends.and_then(|ends| routes.registry.boot_at(ends.remote));
        let boot = boot.ok_or_else(|| HttpError::forbidden("no node booted at this address"))?;
        let is_open = !job.has_result(path.run) && !job.is_cancelled();
        let requests =
            if is_open { job.batch(path.run.batch).map_err(gone_if_missing)? } else { Vec::new() };
        let order = (requests.into_iter().nth(path.run.index as usize))
            .ok_or_else(|| HttpError(StatusCode::GONE, "this run is no longer wanted".into()))?;
        let node = routes.config.name_of(boot.mac);
        Ok(Self { job, path, assignment: Assignment { task: manifest.task, order, node } })
    }
}

/// A node gives up at a refusal, and tries again after a fault of the head's.
fn gone_if_missing(error: anyhow::Error) -> HttpError {
    match error.downcast_ref().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::NotFound) => HttpError(StatusCode::GONE, format!("{error:#}")),
        _ => error.into(),
    }
}

/// Serves only inputs, so that no node can copy another's result.
async fn file(OpenRun { job, path, assignment }: OpenRun) -> Result<Body, HttpError> {
    let is_input = |hash: &Hash| assignment.inputs().any(|(_, input)| input.blob.hash == *hash);
    let hash = path.hash.filter(is_input).ok_or_else(|| HttpError::not_found("such input"))?;
    let file = job.open_file(hash).map_err(gone_if_missing)?;
    Ok(Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), 1 << 16)))
}

/// Upgrades to a raw stream, since an upload may take longer than a request is allowed to.
async fn result(open: OpenRun, request: Request) -> impl IntoResponse {
    tokio::spawn(async move {
        let mut stream = BufReader::new(TokioIo::new(hyper::upgrade::on(request).await?));
        let mut line = String::new();
        tokio::time::timeout(
            REQUEST_TIME,
            (&mut stream).take(MAX_RESULT_HEADER_BYTES).read_line(&mut line),
        )
        .await??;
        match open.check(&line) {
            Ok(header) => open.take(header, &mut stream).await?,
            Err(error) => stream.write_all(printable(&error.to_string(), 200).as_bytes()).await?,
        }
        // After any other fault, such as a full disk, the node hears nothing and tries again.
        stream.write_all(b"\n").await?;
        anyhow::Ok(stream.shutdown().await?)
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, RESULT_PROTOCOL)])
}

impl OpenRun {
    fn check(&self, line: &str) -> Result<ResultHeader> {
        let header: ResultHeader = serde_json::from_str(line)?;
        for (name, size) in &header.sizes {
            let most = self.assignment.task.outputs.get(name);
            ensure!(most.is_some_and(|most| size <= most), "{name} is no output, or is too large");
        }
        Ok(header)
    }

    async fn take(
        self,
        ResultHeader { exit, sizes }: ResultHeader,
        stream: &mut impl Stream,
    ) -> Result<()> {
        let mut files = Files::new();
        for (name, size) in sizes {
            files.insert(name, self.job.add_file(&mut *stream, size).await?);
        }
        let exit = RunExit {
            failure: exit.failure.map(|failure| printable(&failure, MAX_DETAIL_CHARS)),
            log: exit.log
                [exit.log.ceil_char_boundary(exit.log.len().saturating_sub(MAX_LOG_BYTES))..]
                .into(),
            cpu_seconds: exit.cpu_seconds.clamp(0.0, MAX_CPU_SECONDS),
        };
        let outcome = RunOutcome::Ended(RunResult { node: self.assignment.node, exit, files });
        tokio::task::spawn_blocking(move || self.job.put_result(self.path.run, &outcome)).await?
    }
}
