//! The routes by which nodes get their runs, and upload logs and results.
//!
//! A job's key lets a caller work on that job. The head identifies the node by its address.

mod batch_output;
mod logs;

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
use rigboot_spool::logs::{LogName, RunLog};
use rigboot_spool::reserve::{NoRoom, require_room};
use rigboot_spool::runs::{
    Assignment, Files, MAX_LOG_BYTES, MAX_RESULT_HEADER_BYTES, RESULT_PROTOCOL, ResultHeader,
    RunExit, RunId, RunResult, run_path,
};
use rigboot_spool::{JobDirectory, NewFiles, Spool};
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
            .route(&run, get(async |OpenRun(run)| Json(run.assignment)))
            .route(&format!("{run}/files/{{hash}}"), get(file))
            .route(&format!("{run}/result"), get(result))
            .route(&format!("{run}/log"), post(logs::receive))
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

/// A run of a job whose key the caller has.
struct KnownRun {
    job: JobDirectory,
    path: RunPath,
    assignment: Assignment,
}

/// A run that has no result yet.
struct OpenRun(KnownRun);

fn unwanted() -> HttpError {
    HttpError(StatusCode::GONE, "this run is no longer wanted".into())
}

impl FromRequestParts<Arc<RunRoutes>> for OpenRun {
    type Rejection = HttpError;

    async fn from_request_parts(
        request: &mut Parts,
        routes: &Arc<RunRoutes>,
    ) -> Result<Self, HttpError> {
        let run = KnownRun::from_request_parts(request, routes).await?;
        if run.is_open() { Ok(Self(run)) } else { Err(unwanted()) }
    }
}

impl FromRequestParts<Arc<RunRoutes>> for KnownRun {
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
        let requests = job.batch(path.run.batch).map_err(gone_if_missing)?;
        let order = requests.into_iter().nth(path.run.index as usize).ok_or_else(unwanted)?;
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
async fn file(OpenRun(KnownRun { job, path, assignment }): OpenRun) -> Result<Body, HttpError> {
    let mut inputs = assignment.task.input_blobs().chain(assignment.order.given.values().copied());
    let is_input = |hash: &Hash| inputs.any(|blob| blob.hash == *hash);
    let hash = path.hash.filter(is_input).ok_or_else(|| HttpError::not_found("such input"))?;
    let file = job.open_file(hash).map_err(gone_if_missing)?;
    Ok(Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), 1 << 16)))
}

/// Upgrades to a raw stream, since an upload may take longer than a request is allowed to.
async fn result(OpenRun(open): OpenRun, request: Request) -> impl IntoResponse {
    tokio::spawn(async move {
        let mut stream = BufReader::new(TokioIo::new(hyper::upgrade::on(request).await?));
        let mut line = String::new();
        tokio::time::timeout(
            REQUEST_TIME,
            (&mut stream).take(MAX_RESULT_HEADER_BYTES).read_line(&mut line),
        )
        .await??;
        // Matching many names against a user's patterns may take long.
        let (header, open) = tokio::task::spawn_blocking(move || (open.check(&line), open)).await?;
        match header {
            Ok(header) => open.take(header, &mut stream).await?,
            Err(error) => stream.write_all(printable(&error.to_string(), 200).as_bytes()).await?,
        }
        // After any other fault, such as a full disk, the node hears nothing and tries again.
        stream.write_all(b"\n").await?;
        anyhow::Ok(stream.shutdown().await?)
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, RESULT_PROTOCOL)])
}

impl KnownRun {
    fn is_open(&self) -> bool {
        !self.job.has_result(self.path.run) && !self.job.is_cancelled()
    }

    fn has_owner(&self) -> bool {
        self.assignment.task.user.is_some()
    }

    /// A listed user's job must not fill the disk that the head's own state may be on.
    fn require_room(&self, bytes: u64) -> Result<()> {
        if self.has_owner() { require_room(&self.job.path("."), bytes) } else { Ok(()) }
    }

    /// Ends the run with that cause, or else returns the error, so that the node tries again.
    fn fail_if_no_room(&self, rank: u32, error: anyhow::Error) -> Result<()> {
        if !error.is::<NoRoom>() {
            return Err(error);
        }
        let Assignment { task, node, .. } = &self.assignment;
        let exit = RunExit { failure: Some(NoRoom::CAUSE.into()), ..RunExit::default() };
        let part = RunResult { node: node.clone(), exit, files: Files::new(), peers: Vec::new() };
        self.job.put_part(self.path.run, rank, task.node_count(), part)
    }

    fn require_rank(&self, rank: u32) -> Result<()> {
        ensure!(rank < self.assignment.task.node_count(), "the run has no rank {rank}");
        Ok(())
    }

    fn check(&self, line: &str) -> Result<ResultHeader> {
        let header: ResultHeader = serde_json::from_str(line)?;
        self.require_rank(header.rank)?;
        self.assignment.task.require_outputs(&header.sizes)?;
        Ok(header)
    }

    async fn take(
        self,
        ResultHeader { exit, sizes, rank }: ResultHeader,
        stream: &mut impl Stream,
    ) -> Result<()> {
        let mut stored = NewFiles::of(&self.job).sparing_reserve(self.has_owner());
        let mut files = Files::new();
        let receive = async {
            self.require_room(sizes.values().sum())?;
            for (name, size) in sizes {
                files.insert(name, stored.receive(&mut *stream, size).await?);
            }
            anyhow::Ok(())
        };
        if let Err(error) = receive.await {
            drop(stored);
            return tokio::task::spawn_blocking(move || self.fail_if_no_room(rank, error)).await?;
        }
        let exit = RunExit {
            failure: exit.failure.map(|failure| printable(&failure, MAX_DETAIL_CHARS)),
            log: exit.log
                [exit.log.ceil_char_boundary(exit.log.len().saturating_sub(MAX_LOG_BYTES))..]
                .into(),
            cpu_seconds: exit.cpu_seconds.clamp(0.0, MAX_CPU_SECONDS),
        };
        let store = move || {
            stored.keep()?;
            // A short run sends no log of its own, and nor does a node with an older plugin.
            let log = self.log(rank);
            if !exit.log.is_empty() && !log.exists() {
                log.put(0, exit.log.as_bytes())?;
            }
            let Assignment { task, node, .. } = self.assignment;
            let part = RunResult { node, exit, files, peers: Vec::new() };
            self.job.put_part(self.path.run, rank, task.node_count(), part)
        };
        tokio::task::spawn_blocking(store).await?
    }

    fn log(&self, rank: u32) -> RunLog {
        let Assignment { order, node, .. } = &self.assignment;
        self.job.log(order.subtask, &LogName { run: self.path.run, rank, node: node.clone() })
    }
}
