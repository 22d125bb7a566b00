//! A real container registry, which asks for a password.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::Process;
use rigboot_tests::{Data, debian, wait_for_text};

pub const REGISTRY: &str = "127.0.0.1:5000";
/// The password is `open sesame`.
const HTPASSWD: &str = "alice:$2y$04$sbdiAlSwpJI8.ZCa7ZRlCu1j0jf6CeOTZDI8ccI0kw0sWbpW4sFhy";
pub const STORED_LOGIN: &str =
    r#"{"auths": {"127.0.0.1:5000": {"auth": "YWxpY2U6b3BlbiBzZXNhbWU="}}}"#;

/// Starts Debian's registry. Installing its package on this machine would start one for good.
/// `on_host` makes a command that runs in the network namespace of the registry.
pub fn start(data: &Data, on_host: impl Fn(&'static str) -> Command) -> Process {
    data.write("registry/htpasswd", HTPASSWD);
    data.write(
        "registry/config.yml",
        format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: /mnt/images}}}}
http: {{addr: '{REGISTRY}'}}\nauth: {{htpasswd: {{realm: test, path: /mnt/htpasswd}}}}"
        ),
    );
    let serve =
        r#"mount --bind "$1" "$0/mnt"; exec chroot "$0" docker-registry serve /mnt/config.yml"#;
    let mut command = on_host("unshare");
    command.args(["--mount", "sh", "-ec", serve]);
    command.arg(debian::root_with("trixie", "docker-registry")).arg(data.path("registry"));
    let registry = Process::start(&mut command, &data.path("registry.log")).unwrap();
    wait_for_text("listening on", || registry.log());
    registry
}

/// Pushes an OCI layout that lies in the test's directory.
pub fn push(data: &Data, on_host: impl Fn(&'static str) -> Command, layout: &str, name: &str) {
    let mut skopeo = on_host("skopeo");
    skopeo.args(["copy", "--dest-tls-verify=false", "--dest-creds=alice:open sesame"]);
    skopeo.args([format!("oci:{layout}"), format!("docker://{REGISTRY}/{name}")]);
    output_of(skopeo.current_dir(&data.0)).unwrap();
}
