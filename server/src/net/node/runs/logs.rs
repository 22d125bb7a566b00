//! The route by which nodes send what a run's command prints.

use axum::body::Bytes;
use axum::extract::Query;
use axum::http::StatusCode;
use rigboot_spool::logs::LogChunk;

use super::KnownRun;
use crate::net::http::HttpError;

/// Also takes the last lines from the other nodes of a run that has failed on one.
pub(super) async fn receive(
    run: KnownRun,
    Query(LogChunk { rank, offset }): Query<LogChunk>,
    body: Bytes,
) -> Result<StatusCode, HttpError> {
    run.require_rank(rank).map_err(HttpError::bad_request)?;
    let store = move || {
        if !body.is_empty() {
            match run.require_room(body.len() as u64) {
                // The node drops what the head has confirmed.
                Ok(()) => run.log(rank).put(offset, &body)?.sync_data()?,
                Err(error) => run.fail_if_no_room(rank, error)?,
            }
        }
        anyhow::Ok(if run.is_open() { StatusCode::OK } else { StatusCode::ACCEPTED })
    };
    Ok(tokio::task::spawn_blocking(store).await.map_err(anyhow::Error::from)??)
}
