//! Volumes on their way from a real head to real daemons, and through real mounts to readers.

use std::net::SocketAddrV4;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use fantoccini::key::Key;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rigboot_delivery::client::Endpoint;
use rigboot_formats::command::output_of;
use rigboot_formats::volume::VersionId;
use rigboot_lab::Process;
use rigboot_team::storage::{DISK_CACHE_FILE, DiskCacheSettings};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::volumes::{VolumeDaemon, register, use_private_mounts};
use rigboot_tests::{Data, Site, assert_contains, failure_of, runtime, wait_for_text, wait_until};
use rigboot_volume_daemon::peer_tls::PeerTls;
use rigboot_volumes::pieces::{self, NoPiece, PieceClient, PieceRequest};
use rigboot_volumes::wire::{CHECK_IN_PATH, CheckIn, CheckInReply, Peer};
use serde_json::Value;

use crate::browser::Browser;

const FILE_BYTES: u64 = 4_000_000;
const FILES: u32 = 12;
/// The nodes with numbers up to this are listed, and so approved.
const LISTED: u8 = 5;

struct Node {
    daemon: VolumeDaemon,
    machine: SimulatedNode,
}

/// Starts a head with the volume `model`, whose files `0`, `1` and so on hold random bytes.
fn site_with_model(name: &str) -> Site {
    use_private_mounts();
    let entry = |n| format!("[[node]]\nmac = '02:00:00:00:00:0{n}'\nname = 'rig{n}'\n");
    let nodes: String = (1..=LISTED).map(entry).collect();
    let settings = format!("allow_other_dhcp = true\n{nodes}[volumes]\ncache_mb = 32");
    let site = Site::start_with_filler(name, &settings);
    let mut random = fastrand::Rng::with_seed(1);
    for file in 0..FILES {
        let mut bytes = vec![0; FILE_BYTES as usize];
        random.fill(&mut bytes);
        site.data.write(&format!("model/{file}"), bytes);
    }
    create(&site.data, "model", &[]);
    site
}

fn create(data: &Data, name: &str, flags: &[&str]) -> VersionId {
    let folder = data.path(name).display().to_string();
    data.rigboot(&[&["volume", "create", name, "--from", &folder], flags].concat());
    current(data, name)
}

fn current(data: &Data, name: &str) -> VersionId {
    let hash = data.json(&["volume", "show", name])["hash"].as_str().unwrap().to_owned();
    format!("{name}@{hash}").parse().unwrap()
}

impl Node {
    fn boot(site: &Site, number: u8) -> Self {
        let machine = SimulatedNode::join(site, number, &[]);
        let credentials = register(&machine.host, machine.mac);
        let daemon =
            VolumeDaemon::start(&site.data, &format!("rig{number}"), &machine.host, credentials);
        Self { daemon, machine }
    }

    /// Starts a program that says "same" once it has read the right bytes from one file.
    fn start_reading(&self, site: &Site, file: u32) -> Process {
        let mut compare = Command::new("sh");
        compare.args(["-c", r#"cmp "$0" "$1" && echo same || echo failed"#]);
        compare.arg(self.daemon.path(&format!("/volumes/model/{file}")));
        compare.arg(site.data.path(format!("model/{file}")));
        Process::start(&mut compare, &self.daemon.root.with_extension(format!("read-{file}")))
            .unwrap()
    }

    #[track_caller]
    fn read(&self, site: &Site, file: u32) {
        finish(&self.start_reading(site, file));
    }

    fn cat(&self, path: &str) -> Command {
        let mut cat = Command::new("cat");
        cat.arg(self.daemon.path(path));
        cat
    }

    /// Waits until the head knows that the node has fetched at least so much, and returns its figures.
    fn traffic(&self, site: &Site, at_least: u64) -> Value {
        let read = || site.node(self.machine.mac)["volumes"][0]["traffic"].clone();
        wait_until("the node has reported its traffic", || fetched(&read()) >= at_least);
        read()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.daemon.process().id() as i32), signal).unwrap();
    }
}

#[track_caller]
fn finish(reader: &Process) {
    wait_until("the reader has ended", || {
        reader.log().contains("same") || reader.log().contains("failed")
    });
    assert_eq!(reader.log(), "same\n");
}

fn bytes(traffic: &Value, field: &str) -> u64 {
    traffic[format!("{field}_bytes")].as_u64().unwrap_or_default()
}

fn fetched(traffic: &Value) -> u64 {
    bytes(traffic, "from_head") + bytes(traffic, "from_peers")
}

/// Checks in as a daemon with this key would, and returns the node's peers.
fn check_in(machine: &SimulatedNode, head: &Endpoint, tls: &PeerTls) -> Vec<Peer> {
    let message = CheckIn {
        pin: tls.pin,
        mounted: Vec::new(),
        known: Vec::new(),
        traffic: Default::default(),
        waiting: None,
        peers_hash: Some(tls.pin),
    };
    let reply: CheckInReply = machine.block_on(head.post(CHECK_IN_PATH, &message)).unwrap();
    reply.peers.unwrap().peers
}

#[test]
fn nodes_fetch_only_what_they_read_and_the_head_sends_it_once() {
    let site = site_with_model("volumes-sharing");
    let nodes = [1, 2, 3, 4].map(|number| Node::boot(&site, number));
    let listing = output_of(Command::new("ls").arg("-l").arg(nodes[0].daemon.path("/volumes")));
    assert_contains(&listing.unwrap(), &format!("model -> {}", current(&site.data, "model")));

    nodes.each_ref().map(|node| node.start_reading(&site, 3)).iter().for_each(finish);
    for node in &nodes {
        assert!(fetched(&node.traffic(&site, FILE_BYTES)) < 3 * FILE_BYTES / 2);
    }
    let shown = site.data.json(&["volume", "show", "model"]);
    assert_eq!(shown["mounted_on"], serde_json::json!(["rig1", "rig2", "rig3", "rig4"]));
    assert!(bytes(&shown["traffic"], "from_head") < 3 * FILE_BYTES / 2, "{shown:#}");
    assert_eq!(bytes(&shown["traffic"], "read_twice"), 0);
    assert_contains(&site.data.rigboot(&["volume", "show", "model"]), "rig[1-4]");
    assert_contains(&site.data.rigboot(&["node", "show", "rig1"]), " MB from peers, ");
    let metrics =
        "cd state; curl -sSf --noproxy '*' --unix-socket api.sock http://head/api/v1/metrics";
    let metrics = site.data.shell(metrics);
    assert_contains(&metrics, r#"rigboot_volume_nodes{volume="model"} 4"#);
    assert_contains(
        &metrics,
        r#"rigboot_volume_fetched_bytes_total{volume="model",source="peers"} 1"#,
    );

    let browser = Browser::open(&site.network, &site.data.0);
    browser.go_to("http://127.0.0.1:8473/#/volumes");
    browser.wait_for_text("Log in");
    browser.type_text(&site.data.new_token(&["viewer"]));
    browser.press(Key::Enter);
    browser.wait_for_text("approved nodes");
    browser.screenshot(&site.data.path("volumes.png"));
    browser.go_to("http://127.0.0.1:8473/#/nodes/rig1");
    browser.wait_for_text(&current(&site.data, "model").hash.short());
    browser.wait_for_text("Next boot");
    browser.screenshot(&site.data.path("node.png"));
    browser.assert_no_errors();
}

#[test]
fn a_volume_larger_than_the_cache_streams_through_it_and_a_later_run_is_prefetched() {
    let site = site_with_model("volumes-streaming");
    site.configure("[[node]]\nmac = '02:00:00:00:00:01'\n[[node]]\nmac = '02:00:00:00:00:02'\n[peers]\nenabled = false\n[volumes]\ncache_mb = 32");
    site.wait_for_log("configuration");
    let first = Node::boot(&site, 1);
    let runtime = runtime();
    let lease = runtime.block_on(first.daemon.lease("model", "train")).unwrap();
    first.read(&site, 7);
    drop(lease);
    let traces = site.data.layout().traces().join(current(&site.data, "model").to_string());
    wait_until("the head has the trace", || {
        traces.read_dir().is_ok_and(|mut files| files.next().is_some())
    });

    (0..FILES).for_each(|file| first.read(&site, file));
    assert_eq!(first.daemon.unfilled_cache_bytes(), 0);
    let squashfs =
        first.daemon.path(&format!("/volumes/{}.squashfs", current(&site.data, "model")));
    output_of(Command::new("cp").arg(squashfs).arg("/dev/null")).unwrap();
    let traffic = first.traffic(&site, u64::from(FILES + 4) * FILE_BYTES);
    assert!(bytes(&traffic, "read_twice") >= 3 * FILE_BYTES, "{traffic}");

    // Nothing reads on this node, so all that it fetches is by the trace.
    let second = Node::boot(&site, 2);
    let _lease = runtime.block_on(second.daemon.lease("model", "train")).unwrap();
    let traffic = second.traffic(&site, FILE_BYTES);
    assert!(
        fetched(&traffic) < 3 * FILE_BYTES / 2 && bytes(&traffic, "from_peers") == 0,
        "{traffic}"
    );
}

#[test]
fn readers_wait_through_faults_and_get_the_right_bytes() {
    let mut site = site_with_model("volumes-faults");
    let [mut node, other] = [1, 2].map(|number| Node::boot(&site, number));
    let liar = SimulatedNode::join(&site, 3, &[]);
    let tls = PeerTls::with_new_key().unwrap();
    check_in(&liar, &register(&liar.host, liar.mac).into(), &tls);
    let address = SocketAddrV4::new(liar.address, 8474);
    let listener = liar.host.inside(|| std::net::TcpListener::bind(address)).unwrap().unwrap();
    std::thread::spawn(move || runtime().block_on(serve_wrong_bytes(listener, tls)));

    node.read(&site, 0);
    assert_contains(&node.daemon.process().log(), "for a while: it sent wrong bytes");

    other.signal(Signal::SIGSTOP);
    node.read(&site, 1);
    assert_contains(
        &node.daemon.process().log(),
        &format!("peer {} for a while", other.machine.address),
    );
    other.signal(Signal::SIGCONT);

    // This read reaches the daemon, which dies without answering it.
    site.kill_head();
    let reader = node.start_reading(&site, 4);
    wait_for_text("a reader is waiting for volume model: cannot reach the head", || {
        node.daemon.process().log()
    });
    // A lookup that must wait for the head holds up no other.
    let lookup =
        Process::start(&mut node.cat("/volumes/unknown/0"), &site.data.path("lookup.log")).unwrap();
    wait_for_text("wait_answer", || {
        std::fs::read_to_string(format!("/proc/{}/wchan", lookup.id())).unwrap()
    });
    let mut resolve = Command::new("timeout");
    resolve.args(["60", "realpath"]).arg(node.daemon.path("/volumes/model"));
    let mount = output_of(&mut resolve).unwrap();
    node.daemon.kill();
    let while_dead = node.start_reading(&site, 5);
    node.daemon.restart(&node.machine.host);
    assert_eq!(output_of(&mut resolve).unwrap(), mount);
    assert_eq!([reader.log(), while_dead.log()], ["", ""]);
    site.start_head();
    finish(&reader);
    finish(&while_dead);
    wait_for_text("No such file", || lookup.log());
}

async fn serve_wrong_bytes(listener: std::net::TcpListener, tls: PeerTls) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        if let Ok((_, stream)) = tls.accept(stream).await {
            tokio::spawn(pieces::serve(stream, 1, async |_| Ok(vec![0; 32 << 10].into())));
        }
    }
}

#[test]
fn a_damaged_volume_is_the_nodes_problem_until_it_is_mended_and_a_lost_one_ends_its_lease() {
    let mut site = site_with_model("volumes-damage");
    let node = Node::boot(&site, 1);
    let runtime = runtime();
    let mut lease = runtime.block_on(node.daemon.lease("model", "train")).unwrap();
    site.data.shell("dd if=/dev/zero of=$(echo artifacts/volumes/model/*.squashfs) bs=1 seek=2000000 count=8 conv=notrunc");
    let reader = node.start_reading(&site, 0);
    let warnings = || site.node(node.machine.mac)["warnings"].to_string();
    wait_for_text("a reader is waiting for volume model: the head's copy is damaged", warnings);
    assert_eq!(reader.log(), "");
    let id = create(&site.data, "model", &["--refresh"]);
    finish(&reader);
    wait_until("the problem is over", || !warnings().contains("waiting"));

    // The head would serve from its open files for a moment longer.
    site.kill_head();
    site.data.shell("rm -r artifacts/volumes/model");
    site.start_head();
    let mut sum = Command::new("md5sum");
    let reader = Process::start(sum.arg(lease.path.join("7")), &site.data.path("sum.log")).unwrap();
    let cause = format!("volume {} is gone: the head no longer has that version", id.short());
    assert_eq!(runtime.block_on(lease.lost()), cause);
    wait_for_text("Input/output error", || reader.log());
}

#[test]
fn a_private_volume_reaches_no_unapproved_node_from_the_head_or_from_a_peer() {
    let site = site_with_model("volumes-privacy");
    site.data.write("notes/text", "for all");
    let public = create(&site.data, "notes", &["--public"]);
    let private = current(&site.data, "model");
    let approved = Node::boot(&site, 1);
    approved.read(&site, 0);
    let stranger = Node::boot(&site, LISTED + 1);
    assert_eq!(
        output_of(Command::new("ls").arg(stranger.daemon.path("/volumes"))).unwrap(),
        "notes\n"
    );
    assert_eq!(output_of(&mut stranger.cat("/volumes/notes/text")).unwrap(), "for all");
    assert_contains(&failure_of(&mut stranger.cat("/volumes/model/0")), "Permission denied");
    assert_contains(&failure_of(&mut stranger.cat("/volumes/absent/0")), "No such file");
    let refusal = runtime().block_on(stranger.daemon.lease("model", "")).err().unwrap();
    assert_contains(&refusal.to_string(), "run `rigboot node approve rig-020000000006`");

    let intruder = SimulatedNode::join(&site, LISTED + 2, &[]);
    let head = Endpoint::from(register(&intruder.host, intruder.mac));
    let [listed, unlisted] = [(); 2].map(|()| PeerTls::with_new_key().unwrap());
    let peers = check_in(&intruder, &head, &listed);
    let holder = peers.into_iter().find(|peer| peer.is_approved).unwrap();
    let request = |version: &VersionId| PieceRequest { version: version.clone(), piece: 0 };
    let from_peer = |tls: &PeerTls, version| {
        let (tls, holder) = (tls.clone(), holder.clone());
        let connect = async move { tls.connect(&holder).await };
        intruder.block_on(async {
            PieceClient::start(connect, Duration::MAX).get(request(version)).await
        })
    };
    wait_until("the peer serves the public volume", || from_peer(&listed, &public).is_ok());
    let refused = |why: &str| Err(NoPiece::Refused(why.into()));
    assert_eq!(from_peer(&listed, &private), refused("the volume is for approved nodes"));
    assert_eq!(from_peer(&unlisted, &public), refused("the head has not listed you"));
    let from_head = intruder.block_on(async {
        use rigboot_volumes::wire::{PIECES_PATH, PIECES_PROTOCOL};
        let connect = async move { head.upgrade(PIECES_PATH, PIECES_PROTOCOL).await };
        PieceClient::start(connect, Duration::MAX).get(request(&private)).await
    });
    assert_contains(&from_head.unwrap_err().to_string(), "is for approved nodes");

    create(&site.data, "notes", &[]);
    wait_until("the peer hears that the volume is private", || {
        from_peer(&listed, &public).is_err()
    });
    site.data.rigboot(&["node", "approve", &stranger.machine.mac.to_string()]);
    stranger.read(&site, 0);

    // A node that loses its approval ends its leases, and does not wait for ever.
    let runtime = runtime();
    let mut lease = runtime.block_on(approved.daemon.lease("model", "")).unwrap();
    site.configure("allow_other_dhcp = true\n[peers]\nenabled = false");
    site.wait_for_log("configuration applied");
    let mut read_all = Command::new("sh");
    read_all.args(["-c", r#"cat "$0"/* >/dev/null"#]).arg(&lease.path);
    wait_for_text("approved nodes", || {
        runtime
            .block_on(approved.daemon.lease("model", ""))
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default()
    });
    let _reader = Process::start(&mut read_all, &site.data.path("denied.log")).unwrap();
    assert_contains(&runtime.block_on(lease.lost()), "is for approved nodes");
}

#[test]
fn a_new_version_needs_no_reboot_and_collection_spares_what_is_mounted() {
    let mut site = site_with_model("volumes-versions");
    let node = Node::boot(&site, 1);
    let version = |data: &Data, text| {
        data.write("notes/text", text);
        create(data, "notes", &[])
    };
    let mounted = version(&site.data, "one");
    let runtime = runtime();
    let lease = runtime.block_on(node.daemon.lease("notes", "")).unwrap();
    let unused = version(&site.data, "two");
    version(&site.data, "three");
    wait_for_text("three", || output_of(&mut node.cat("/volumes/notes/text")).unwrap());
    assert_eq!(output_of(&mut node.cat(&format!("/volumes/{mounted}/text"))).unwrap(), "one");

    // A head that has just started has not heard from the node yet.
    let saved = site.data.layout().mounted_volumes();
    wait_for_text(&mounted.to_string(), || std::fs::read_to_string(&saved).unwrap_or_default());
    node.signal(Signal::SIGSTOP);
    site.kill_head();
    site.start_head();
    let collected = site.data.json(&["release", "gc"]);
    assert_eq!(collected["removed_volumes"], serde_json::json!([unused]));
    node.signal(Signal::SIGCONT);

    let removal = site.data.rigboot(&["volume", "remove", "notes"]);
    assert_contains(&removal, &format!("kept {} until `rigboot release gc`", mounted.short()));
    assert!(!site.data.rigboot(&["volume", "list"]).contains("notes"));
    assert_eq!(output_of(Command::new("cat").arg(lease.path.join("text"))).unwrap(), "one");
    assert_contains(&site.data.rigboot(&["volume", "remove", "model"]), "freed 48.");
    assert_contains(&site.data.refusal(&["volume", "show", "model"]), "see `rigboot volume list`");
}

#[test]
fn a_disk_keeps_pieces_over_a_reboot_and_a_damaged_one_is_fetched_again() {
    let mut site = site_with_model("volumes-disk");
    let folder = site.data.path("disk");
    std::fs::create_dir(&folder).unwrap();
    let file = folder.join(current(&site.data, "model").hash.to_string());
    let settings = DiskCacheSettings { folder, max_bytes: 100_000_000 };
    let boot_with_disk = |site: &Site, number| {
        let mut node = Node::boot(site, number);
        let json = serde_json::to_vec(&settings).unwrap();
        rigboot_delivery::files::replace(node.daemon.path(DISK_CACHE_FILE), 0o600, json).unwrap();
        node.daemon.restart(&node.machine.host);
        node
    };
    let first = boot_with_disk(&site, 1);
    (0..3).for_each(|number| first.read(&site, number));
    // The pieces are written in order, so those of the first two files are there by now.
    wait_until("the pieces are on the disk", || {
        std::fs::metadata(&file).is_ok_and(|file| file.blocks() * 512 >= 3 * FILE_BYTES)
    });
    drop(first);

    // This node has the first one's disk, and nothing in its RAM.
    let second = boot_with_disk(&site, 2);
    output_of(Command::new("ls").arg(second.daemon.path("/volumes/model/"))).unwrap();
    site.kill_head();
    second.read(&site, 0);

    site.start_head();
    let length = std::fs::metadata(&file).unwrap().len();
    std::fs::write(&file, vec![1; length as usize]).unwrap();
    second.read(&site, 2);
}
