//! What a listed user who is no admin may ask of the API. All else is closed to them.

use axum::http::Method;
use rigboot_api::paths;

/// The nodes' logs are missing here, because they hold other users' commands.
const READABLE: &[&str] = &[
    paths::STATUS,
    paths::OPENAPI,
    paths::MAP,
    paths::NODES,
    paths::NODE,
    paths::POWER_ORDERS,
    paths::JOBS,
    paths::JOB,
    paths::JOB_NODES,
    paths::QUEUE,
    paths::USAGE,
    paths::VOLUMES,
    paths::VOLUME,
];
/// The handler of each of these must check that the user owns what it changes.
const CHANGEABLE: &[&str] = &[];

/// `route` is one of [`paths`], with its parameters not filled in.
pub fn allow(method: &Method, route: &str) -> bool {
    if method == Method::GET { READABLE } else { CHANGEABLE }.contains(&route)
}
