//! The route by which nodes send the output of plain `sbatch` jobs.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use rigboot_spool::batch_output::OutputChunk;

use super::RunRoutes;
use crate::net::http::{HttpError, bearer_token};

pub async fn receive(
    State(routes): State<Arc<RunRoutes>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(), HttpError> {
    let spool = routes.spool.batch_output();
    if !bearer_token(&headers).is_some_and(|token| spool.accepts(token)) {
        return Err(HttpError(StatusCode::UNAUTHORIZED, "only Slurm's members send output".into()));
    }
    let store = move || {
        let (chunk, bytes) = OutputChunk::parse(&body).map_err(HttpError::bad_request)?;
        Ok(spool.put(&chunk, bytes)?)
    };
    tokio::task::spawn_blocking(store).await.map_err(anyhow::Error::from)?
}
