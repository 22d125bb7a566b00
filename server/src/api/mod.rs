//! `/api/v1`: the operator's interface, on a Unix socket.

mod gpus;
mod logs;
mod nodes;
mod releases;
pub mod types;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::Head;

type Shared = State<Arc<Head>>;

pub fn socket_path(data: &Path) -> PathBuf {
    data.join("state/api.sock")
}

pub(crate) fn routes(head: Arc<Head>) -> Router {
    Router::new()
        .route("/api/v1/status", get(status))
        .route("/api/v1/nodes", get(nodes::list))
        .route("/api/v1/nodes/{node}", get(nodes::show))
        .route("/api/v1/nodes/{node}/approve", post(nodes::approve))
        .route("/api/v1/nodes/{node}/forget", post(nodes::forget))
        .route("/api/v1/nodes/{node}/prove", post(gpus::prove))
        .route("/api/v1/nodes/{node}/accept-hardware", post(gpus::accept))
        .route("/api/v1/nodes/{node}/gpus/{address}/disable", post(gpus::set_disabled::<true>))
        .route("/api/v1/nodes/{node}/gpus/{address}/enable", post(gpus::set_disabled::<false>))
        .route("/api/v1/nodes/{node}/logs", get(logs::read))
        .route("/api/v1/nodes/{node}/ssh", get(nodes::tunnel))
        .route("/api/v1/releases", get(releases::list).post(releases::create))
        .route("/api/v1/groups/{group}/promote", post(releases::promote))
        .route("/api/v1/groups/{group}/rollback", post(releases::roll_back))
        .with_state(head)
}

async fn status(State(head): Shared) -> Json<types::Status> {
    Json(types::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        config_fault: head.config_fault.borrow().clone(),
        warnings: head.config().warnings.clone(),
    })
}
