//! The path of every route. A name in braces is a parameter, which [`fill`] replaces.

use std::fmt::Display;

pub const STATUS: &str = "/api/v1/status";
pub const OPENAPI: &str = "/api/v1/openapi.json";
pub const CERTIFICATE: &str = "/api/v1/certificate";
pub const METRICS: &str = "/api/v1/metrics";
pub const EVENTS: &str = "/api/v1/events";
pub const AUDIT: &str = "/api/v1/audit";

pub const MAP: &str = "/api/v1/map";
pub const NODES: &str = "/api/v1/nodes";
pub const NODE: &str = "/api/v1/nodes/{node}";
pub const NODE_HISTORY: &str = "/api/v1/nodes/{node}/history";
pub const NODE_LOGS: &str = "/api/v1/nodes/{node}/logs";
pub const NODE_SSH: &str = "/api/v1/nodes/{node}/ssh";
pub const NODE_APPROVE: &str = "/api/v1/nodes/{node}/approve";
pub const NODE_FORGET: &str = "/api/v1/nodes/{node}/forget";
pub const NODE_HAND_OVER: &str = "/api/v1/nodes/{node}/hand-over";
pub const NODE_APPLY: &str = "/api/v1/nodes/{node}/apply";
pub const NODE_REBOOT: &str = "/api/v1/nodes/{node}/reboot";
pub const NODE_POWEROFF: &str = "/api/v1/nodes/{node}/poweroff";
pub const NODE_WAKE: &str = "/api/v1/nodes/{node}/wake";
pub const NODE_CYCLE: &str = "/api/v1/nodes/{node}/cycle";
pub const NODE_CANCEL: &str = "/api/v1/nodes/{node}/cancel";
pub const POWER_ORDERS: &str = "/api/v1/power-orders";
pub const NODE_PROVE: &str = "/api/v1/nodes/{node}/prove";
pub const NODE_ACCEPT_HARDWARE: &str = "/api/v1/nodes/{node}/accept-hardware";
pub const NODE_PARDON: &str = "/api/v1/nodes/{node}/pardon";
pub const GPU_DISABLE: &str = "/api/v1/nodes/{node}/gpus/{address}/disable";
pub const GPU_ENABLE: &str = "/api/v1/nodes/{node}/gpus/{address}/enable";
pub const GPU_CLEAR: &str = "/api/v1/nodes/{node}/gpus/{address}/clear";

pub const RELEASES: &str = "/api/v1/releases";
pub const RELEASES_PRUNE: &str = "/api/v1/releases/prune";
pub const RELEASES_DIFF: &str = "/api/v1/releases/{from}/diff/{to}";
pub const GROUP_PROMOTE: &str = "/api/v1/groups/{group}/promote";
pub const GROUP_RENAME: &str = "/api/v1/groups/{group}/rename";
pub const GROUP_ROLLBACK: &str = "/api/v1/groups/{group}/rollback";

pub const ROLLOUTS: &str = "/api/v1/rollouts";
pub const ROLLOUT: &str = "/api/v1/rollouts/{number}";
pub const ROLLOUT_ABORT: &str = "/api/v1/rollouts/{number}/abort";
pub const ROLLBACKS: &str = "/api/v1/rollbacks";

pub const JOBS: &str = "/api/v1/jobs";
pub const JOB: &str = "/api/v1/jobs/{number}";
pub const JOB_CANCEL: &str = "/api/v1/jobs/{number}/cancel";
pub const JOB_NODES: &str = "/api/v1/job-nodes";
pub const QUEUE: &str = "/api/v1/queue";
pub const SLURM_JOB_CANCEL: &str = "/api/v1/slurm-jobs/{number}/cancel";
pub const USAGE: &str = "/api/v1/usage";

pub const VOLUMES: &str = "/api/v1/volumes";
pub const VOLUME: &str = "/api/v1/volumes/{name}";
pub const VOLUMES_IN_USE: &str = "/api/v1/volumes-in-use";

pub const SECRETS: &str = "/api/v1/secrets";
pub const SECRET: &str = "/api/v1/secrets/{audience}/{name}";
pub const SECRET_REMOVE: &str = "/api/v1/secrets/{audience}/{name}/remove";

pub const TOKENS: &str = "/api/v1/tokens";
pub const TOKEN_REVOKE: &str = "/api/v1/tokens/{name}/revoke";

/// Replaces the parameters of `path` with `values`, in order. The caller escapes the values.
pub fn fill(path: &str, values: &[&(dyn Display + Sync)]) -> String {
    let mut values = values.iter();
    let segment = |segment: &str| match segment.starts_with('{').then(|| values.next()) {
        Some(Some(value)) => value.to_string(),
        _ => segment.to_owned(),
    };
    Vec::from_iter(path.split('/').map(segment)).join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_filled_in_order_and_braces_in_a_value_are_kept() {
        assert_eq!(fill(RELEASES_DIFF, &[&1, &2]), "/api/v1/releases/1/diff/2");
        assert_eq!(fill(SECRET, &[&"{name}", &"key"]), "/api/v1/secrets/{name}/key");
    }
}
