//! What the tests of `rigboot volume create` share.

use std::path::PathBuf;
use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::Process;
use serde_json::Value;

use crate::volumes::use_private_mounts;
use crate::{Data, Site, program, wait_until};

/// Shell functions. `layout DIR ARCHITECTURE LAYER...` writes an OCI layout from tars, which may be
/// compressed with gzip or zstd.
pub const LAYOUT: &str = r#"
    layout() {
        local out=$1 architecture=$2 layer type layers=() ids=()
        shift 2
        rm -rf "$out" && mkdir -p "$out/blobs/sha256"
        blob() {
            local sum; sum=$(sha256sum <"$1" | cut -c -64); cp "$1" "$out/blobs/sha256/$sum"
            echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"sha256:$sum\", \"size\": $(stat -c %s "$1")}"
        }
        for layer; do
            case $layer in *.gz) type=+gzip ;; *.zst) type=+zstd ;; *) type= ;; esac
            layers+=("$(blob "$layer" "layer.v1.tar$type")")
            ids+=("\"sha256:$(zstd -dcf "$layer" | sha256sum | cut -c -64)\"")
        done
        local IFS=,
        echo "{\"os\": \"linux\", \"architecture\": \"$architecture\", \"rootfs\": {\"type\": \"layers\", \"diff_ids\": [${ids[*]}]},
            \"config\": {\"Env\": [\"A=b=c\", \"CUDA_VERSION=12.4.1\"], \"WorkingDir\": \"/work\", \"Entrypoint\": null, \"Cmd\": [\"sh\"]}}" >config.json
        echo "{\"schemaVersion\": 2, \"config\": $(blob config.json config.v1+json), \"layers\": [${layers[*]}]}" >manifest
        echo "{\"schemaVersion\": 2, \"manifests\": [$(blob manifest manifest.v1+json)]}" >"$out/index.json"
        echo '{"imageLayoutVersion": "1.0.0"}' >"$out/oci-layout"
    }
"#;

/// Returns `volume create` with the words of `line`, to be run in the data directory.
pub fn create_command(data: &Data, line: &str) -> Command {
    let mut command = data.command(&["--json", "volume", "create"]);
    command.current_dir(&data.0).args(line.split(' '));
    command
}

/// Returns the record of the version that a command creates.
#[track_caller]
pub fn created_by(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command).unwrap()).unwrap()
}

#[track_caller]
pub fn create(data: &Data, line: &str) -> Value {
    created_by(&mut create_command(data, line))
}

pub fn squashfs_of(data: &Data, version: &Value) -> PathBuf {
    let [name, hash] =
        [&version["name"], &version["squashfs"]["hash"]].map(|text| text.as_str().unwrap());
    data.layout().volumes().join(format!("{name}/{hash}.squashfs"))
}

/// Runs a script in a version, as the kernel mounts it. Every line must succeed.
#[track_caller]
pub fn run_in_mounted(data: &Data, version: &Value, script: &str) -> String {
    let mount = r#"mkdir -p mounted; mount -o loop,ro "$0" mounted; cd mounted"#;
    let mut bash = Command::new("unshare");
    bash.args(["--mount", "bash", "-euxo", "pipefail", "-c", &format!("{mount}\n{script}")]);
    output_of(bash.arg(squashfs_of(data, version)).current_dir(&data.0)).unwrap()
}

/// Whether a build has a draft in the store.
pub fn has_draft(data: &Data) -> bool {
    let mut entries = std::fs::read_dir(data.layout().volumes()).unwrap();
    entries.any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with(".draft"))
}

/// The data directory is at `/mnt`, since a user may be unable to reach the checkout.
const ENTER: &str = r#"mount --rbind "$0" /mnt; mount --bind "$1" /mnt/bin/rigboot; shift
    export RIGBOOT_DATA=/mnt PATH=/mnt/bin:/usr/sbin:/usr/bin; unset XDG_CACHE_HOME
"#;
/// The service's changes to the machine's accounts vanish with it. Nobody logs in, so a stand-in
/// does for sshd.
const LOGIN: &str = r#"mount -t tmpfs none /run; mount -t tmpfs none /home
    for folder in /etc /usr/sbin; do
        mkdir -p /run/upper$folder /run/work$folder
        mount -t overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder none $folder
    done
    rm -f /usr/sbin/sshd; printf '#!/bin/sh\nexec sleep infinity\n' >/usr/sbin/sshd; chmod +x /usr/sbin/sshd
    exec rigboot login"#;
/// Each has a UID, and says whether it is an admin.
const USERS: [(&str, u32, bool); 3] =
    [("ml1", 41001, false), ("ml2", 41002, false), ("boss", 41003, true)];

/// A head with listed users, the volume service, and a disk of 64 MiB for volumes.
pub struct UserVolumes {
    _service: Process,
    pub site: Site,
}

impl UserVolumes {
    pub fn start(name: &str) -> Self {
        use_private_mounts();
        let data = Data::with_filler(name);
        data.shell(
            "mkdir artifacts/volumes bin homes; touch bin/rigboot; chmod 755 . artifacts bin homes
            mount -t tmpfs -o size=64M,mode=755 none artifacts/volumes",
        );
        let entry = |(name, uid, admin)| {
            data.shell(&format!("install --directory --mode=700 --owner={uid} homes/{name}"));
            format!("[[user]]\nname = '{name}'\nuid = {uid}\nadmin = {admin}\n")
        };
        let entries = USERS.map(entry).concat();
        let mut site = Site::new(data, &entries);
        site.start_head();
        let mut login =
            Self::enter(&site, &["--pid", "--fork", "--kill-child", "--mount-proc"], LOGIN);
        let service = Process::start(&mut login, &site.data.path("login.log")).unwrap();
        let has = |name| site.data.layout().services().join(name).exists();
        wait_until("the service listens", || has("volumes.sock") && has("accounts.json"));
        Self { _service: service, site }
    }

    fn enter(site: &Site, options: &[&str], script: &str) -> Command {
        let mut command = site.network.command("unshare");
        command.args(options).args(["--mount", "bash", "-ec", &format!("{ENTER}{script}")]);
        command.arg(&site.data.0).arg(program("rigboot"));
        command
    }

    /// Returns a command that runs a script in the user's home. All users share one group.
    pub fn as_user(&self, name: &str, script: &str) -> Command {
        let (_, uid, _) = USERS.into_iter().find(|(own, ..)| *own == name).unwrap();
        let become_user = format!(
            r#"export HOME=/mnt/homes/{name}; cd; umask 077
            exec setpriv --reuid={uid} --regid=100 --clear-groups bash -eo pipefail -c "$1""#
        );
        let mut command = Self::enter(&self.site, &[], &become_user);
        command.arg(script);
        command
    }
}
