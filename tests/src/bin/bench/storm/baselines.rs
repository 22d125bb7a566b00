//! The same files over the same cables, from nginx and with libtorrent.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::command::output_of;
use rigboot_lab::Process;
use rigboot_tests::swarm::Swarm;
use rigboot_tests::{HEAD_ADDRESS, debian, target_path, wait_for_text};

use super::{StormRun, measure};

const NGINX: &str =
    "daemon off; master_process off; pid /dev/null; events { worker_connections 1024; }
    http { access_log off; sendfile on; send_timeout 1h;
           server { listen 8470; location /boot/v1/blobs/ { alias /srv/storm/; } } }";
const CURL: &str = "echo ready; read -r _; curl --silent --show-error --fail --noproxy '*' \
    --retry 9 --retry-all-errors --remote-name-all \"$@\" && echo done && read -r _";

/// Each libtorrent node calls this many others.
const NEIGHBOURS: usize = 4;
const CALLING_THE_HEAD: usize = 4;

fn copy_blobs(swarm: &Swarm, directory: &Path) {
    for blob in &swarm.blobs {
        let contents =
            fs::read(Artifacts::in_data_dir(swarm.site.data.layout()).blob_path(blob.hash));
        files::replace(directory.join(blob.hash.to_string()), 0o644, contents.unwrap()).unwrap();
    }
}

pub fn nginx(swarm: &mut Swarm) -> StormRun {
    copy_blobs(swarm, &debian::tools_root().join("srv/storm"));
    files::replace(debian::tools_root().join("srv/storm.conf"), 0o644, NGINX).unwrap();
    let mut server = debian::tool(&swarm.site.network, "nginx -c /srv/storm.conf");
    let _server = Process::start(&mut server, &swarm.site.data.path("nginx.log")).unwrap();
    swarm.prepare(|swarm, number| {
        let mut curl = swarm.nodes[number].host.command("sh");
        curl.current_dir(swarm.directory(number)).args(["-c", CURL, "sh"]);
        curl.args(swarm.blobs.iter().map(Swarm::blob_url));
        curl
    });
    measure(swarm)
}

pub fn libtorrent_program() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let source = include_str!("libtorrent.cpp");
        let name = format!("libtorrent-{}", rigboot_formats::Hash::of(source.as_bytes()).short());
        let path = target_path("bench").join(name);
        if !path.exists() {
            files::replace(path.with_extension("cpp"), 0o644, source).unwrap();
            let mut compile = Command::new("c++");
            compile.arg(path.with_extension("cpp")).arg("-o").arg(&path);
            output_of(compile.args([
                "-DTORRENT_USE_OPENSSL",
                "-ltorrent-rasterbar",
                "-lssl",
                "-lcrypto",
            ]))
            .unwrap();
        }
        path
    })
}

pub fn libtorrent(swarm: &mut Swarm) -> StormRun {
    swarm.site.kill_head();
    let contents = swarm.site.data.path("torrent/release");
    copy_blobs(swarm, &contents);
    let mut seed = swarm.site.network.command(libtorrent_program());
    seed.arg(&contents).arg(swarm.site.data.path("torrent"));
    let seed = Process::start(&mut seed, &swarm.site.data.path("seed.log")).unwrap();
    wait_for_text("ready", || seed.log());
    swarm.prepare(|swarm, number| {
        // The torrent's one directory is the node's own.
        std::os::unix::fs::symlink(".", swarm.directory(number).join("release")).unwrap();
        let mut peer = swarm.nodes[number].host.command(libtorrent_program());
        peer.arg(&contents).arg(swarm.directory(number));
        let mut others = Vec::from_iter((0..swarm.nodes.len()).filter(|&other| other != number));
        fastrand::Rng::with_seed(number as u64).shuffle(&mut others);
        peer.args(
            others.iter().take(NEIGHBOURS).map(|&other| swarm.nodes[other].address.to_string()),
        );
        peer.args((number < CALLING_THE_HEAD).then_some(HEAD_ADDRESS));
        peer
    });
    measure(swarm)
}
