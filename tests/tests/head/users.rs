//! What listed users may ask of the API, on the socket that is open to them.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_tests::{Checks, Site, assert_contains, wait_for_text};

const NODE: &str = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'rig1'\n";
const USER: &str = "[[user]]\nname = 'ml1'\nuid = 41001\n";
const ADMIN: &str = "[[user]]\nname = 'ml2'\nuid = 41002\nadmin = true\n";

/// Returns the answer's body, and then its status. `request` is a method and a path.
fn call_as(site: &Site, uid: u32, request: &str) -> String {
    let (method, path) = request.split_once(' ').unwrap();
    let mut curl = Command::new("setpriv");
    curl.args([format!("--reuid={uid}"), format!("--regid={uid}"), "--clear-groups".into()]);
    curl.args([
        "curl",
        "-q",
        "-s",
        "--unix-socket",
        "api.sock",
        "-w",
        " %{http_code}",
        "-X",
        method,
    ]);
    curl.arg(format!("http://head/api/v1/{path}")).current_dir(site.data.layout().services());
    output_of(&mut curl).unwrap()
}

#[test]
fn a_user_reads_the_fleet_an_admin_changes_it_and_the_audit_log_names_both() {
    let site = Site::start_with_filler("users-api", &format!("{NODE}{USER}{ADMIN}"));
    let mut checks = Checks::default();
    for (name, uid, request, expected) in [
        ("a user lists the nodes", 41001, "GET nodes", "\"rig1\""),
        ("a user reads no logs", 41001, "GET nodes/rig1/logs", "only an admin may do this\"} 403"),
        ("a user opens no tunnel", 41001, "GET nodes/rig1/ssh", " 403"),
        ("a user reads no audit log", 41001, "GET audit", " 403"),
        ("a user approves no node", 41001, "POST nodes/rig1/approve", " 403"),
        ("an admin approves a node", 41002, "POST nodes/rig1/approve", " 200"),
        ("an admin makes no token", 41002, "POST tokens", "only root manages tokens\"} 403"),
        ("an unlisted account gets nothing", 41003, "GET nodes", "no [[user]] entry"),
        ("root lists no nodes on this socket", 0, "GET nodes", "no [[user]] entry"),
    ] {
        checks.run(name, || assert_contains(&call_as(&site, uid, request), expected));
    }
    checks.run("the audit log names the users", || {
        let log = site.data.json(&["audit"]);
        let approvals = log.as_array().unwrap().iter().filter(|entry| {
            entry["request"].as_str().unwrap().starts_with("POST /api/v1/nodes/rig1/approve")
        });
        let seen =
            Vec::from_iter(approvals.map(|own| format!("{} {}", own["actor"], own["status"])));
        assert_eq!(seen, ["\"user ml1\" 403", "\"user ml2\" 200"]);
    });
    checks.run("a removed user is refused", || {
        site.configure(&format!("{NODE}{ADMIN}"));
        wait_for_text("no [[user]] entry", || call_as(&site, 41001, "GET nodes"));
    });
}
