//! `rigboot-weights`, as processes on the loopback of a private network.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt};
use nix::unistd::Pid;
use rigboot_formats::command::output_of;
use rigboot_lab::{Network, Process};
use rigboot_tests::weights::{
    Tensors, columns, load, noise, outcome, save, start, start_with_umask, wait_for,
};
use rigboot_tests::{Checks, Data, assert_contains, wait_until};
use serde_json::{Value, json};

const BY_ROWS: &str = "[[tensors]]\nname = '*.weight'\nshard = 0";
const FUSED_BY_COLUMNS: &str =
    "[[tensors]]\nname = 'qk.weight'\nfuse = ['q.weight', 'k.weight']\nshard = 1";
/// The three senders' rows begin and end here.
const CUTS: [usize; 4] = [0, 100, 130, 400];
const WIDTH: usize = 2000;

/// Three senders hold uneven numbers of rows, and two receivers take columns.
struct Transfer {
    data: Data,
    network: Network,
}

fn whole(version: u64) -> Tensors {
    let shapes = [("q.weight", &[400, WIDTH][..]), ("k.weight", &[400, WIDTH]), ("norm", &[9001])];
    (0..)
        .zip(shapes)
        .map(|(n, (name, shape))| (name.into(), noise(10 * version + n, shape)))
        .collect()
}

fn received(version: u64, rank: usize) -> Tensors {
    let model = whole(version);
    let fused = ["q.weight", "k.weight"].map(|name| columns(&model[name], rank, 2)).concat();
    [("qk.weight".into(), (vec![800, WIDTH / 2], fused)), ("norm".into(), model["norm"].clone())]
        .into()
}

/// Writes a directory with a file for each tensor, and an index.
fn save_sharded(data: &Data, directory: &str, tensors: Tensors) {
    let files = serde_json::Map::from_iter(tensors.keys().map(|name| (name.clone(), json!(name))));
    let index = json!({"metadata": {}, "weight_map": files}).to_string();
    data.write(&format!("{directory}/model.safetensors.index.json"), index);
    for tensor in tensors {
        save(&data.path(directory).join(&tensor.0), &[tensor].into());
    }
}

/// Reads a file, or a directory that `save_sharded` wrote.
fn load_any(data: &Data, name: &str) -> Tensors {
    let path = data.path(name);
    if !path.is_dir() {
        return load(&path);
    }
    let index = fs::read(path.join("model.safetensors.index.json")).unwrap();
    let index: Value = serde_json::from_slice(&index).unwrap();
    let files = index["weight_map"].as_object().unwrap().values();
    files.flat_map(|file| load(&path.join(file.as_str().unwrap()))).collect()
}

impl Transfer {
    fn new(name: &str) -> Self {
        Self::within(Data::empty(&format!("weights-{name}")))
    }

    /// Sender R has the checkpoints `v1-R` to `v3-R`.
    fn within(data: Data) -> Self {
        data.write("send.toml", BY_ROWS);
        data.write("receive.toml", FUSED_BY_COLUMNS);
        for (version, rank) in (1..=3).flat_map(|version| (0..3).map(move |rank| (version, rank))) {
            let mut tensors = whole(version);
            let rows = CUTS[rank]..CUTS[rank + 1];
            for (shape, bytes) in tensors.values_mut().filter(|(shape, _)| shape.len() == 2) {
                shape[0] = rows.len();
                *bytes = bytes[2 * WIDTH * rows.start..2 * WIDTH * rows.end].into();
            }
            save_sharded(&data, &format!("v{version}-{rank}"), tensors);
        }
        Self { data, network: Network::new(None).unwrap() }
    }

    fn run(&self, name: &str, line: &str) -> Process {
        start(&self.network, &self.data.0, name, line)
    }

    fn sender(&self, rank: usize, rest: &str) -> Process {
        let line = format!("send --at 127.0.0.1 --layout send.toml --rank {rank} --ranks 3 {rest}");
        self.run(&format!("sender-{rank}"), &line)
    }

    fn receiver(&self, rank: usize, rest: &str) -> Process {
        let line = format!("receive --at 127.0.0.1 --layout receive.toml --rank {rank} --ranks 2");
        self.run(&format!("receiver-{rank}"), &format!("{line} out-{{rank}} {rest}"))
    }

    /// The senders read their standard input. Receiver 0 alone has two buffers.
    fn start_all(&self, options: &str) -> Vec<Process> {
        self.start_all_with(options, "")
    }

    /// `mode` is a further option for receiver 1.
    fn start_all_with(&self, options: &str, mode: &str) -> Vec<Process> {
        let mut ranks =
            Vec::from_iter((0..3).map(|rank| self.sender(rank, &format!("- {options}"))));
        ranks.push(self.receiver(0, &format!("--double-buffer {options}")));
        ranks.push(self.receiver(1, &format!("{mode} {options}")));
        ranks
    }

    #[track_caller]
    fn assert_holds(&self, rank: usize, version: u64) {
        assert!(load_any(&self.data, &format!("out-{rank}")) == received(version, rank));
    }
}

fn push(senders: &mut [Process], version: u64) {
    senders
        .iter_mut()
        .for_each(|sender| sender.type_line(&format!("v{version}-{{rank}}\r\n")).unwrap());
}

fn step(ranks: &mut [Process], version: u64) {
    push(&mut ranks[..3], version);
    ranks.iter_mut().for_each(|rank| wait_for(rank, &format!("\"version\":{version}")));
}

#[track_caller]
fn assert_all_fail(ranks: &mut [Process], wanted: &str) {
    for (status, log) in ranks.iter_mut().map(outcome) {
        assert_contains(log.lines().last().unwrap(), wanted);
        assert_eq!(status, Some(1));
    }
}

#[track_caller]
fn assert_all_succeed(ranks: &mut [Process]) {
    for (status, log) in ranks.iter_mut().map(outcome) {
        assert_eq!(status, Some(0), "{log}");
    }
}

#[test]
fn versions_arrive_whole_over_tcp() {
    for mode in ["", "--in-place"] {
        assert_versions_arrive_whole(&Transfer::new("tcp"), "tcp", mode);
    }
}

#[test]
fn versions_arrive_whole_over_shm() {
    assert_versions_arrive_whole(&Transfer::new("shm"), "shm", "");
    // Only a file in RAM is written by the senders themselves.
    let ram = tempfile::tempdir_in("/dev/shm").unwrap();
    assert_versions_arrive_whole(&Transfer::within(Data(ram.path().into())), "shm", "--in-place");
}

fn assert_versions_arrive_whole(transfer: &Transfer, provider: &str, mode: &str) {
    // One receiver makes its file, and the other has a sharded checkpoint already.
    save_sharded(&transfer.data, "out-1", received(0, 1));
    let shard = transfer.data.path("out-1/qk.weight");
    let old_shard = File::open(&shard).unwrap();
    let listing = || transfer.data.shell("ls out-1; cat out-1/*.json");
    let before = listing();
    let options = format!("--provider {provider}");
    let versions = format!("v1-{{rank}} v2-{{rank}} v3-{{rank}} --staging-mb 1 {options}");
    let mut ranks =
        Vec::from_iter((0..2).map(|rank| transfer.receiver(rank, &format!("{mode} {options}"))));
    ranks.extend((0..3).map(|rank| transfer.sender(rank, &versions)));
    assert_all_succeed(&mut ranks);
    for log in ranks.iter().map(Process::log) {
        assert_contains(&log, &format!(" over {provider}"));
        assert_eq!(log.matches("\"version\"").count(), 3, "{log}");
    }
    (0..2).for_each(|rank| transfer.assert_holds(rank, 3));
    assert_eq!(listing(), before);
    assert_eq!(transfer.data.shell("echo out-*").trim(), "out-0 out-1");
    let is_same_file = old_shard.metadata().unwrap().ino() == shard.metadata().unwrap().ino();
    assert_eq!(is_same_file, mode == "--in-place");
}

#[test]
fn a_rank_that_dies_or_stalls_in_mid_write_is_named_to_all_and_the_last_version_stays() {
    let transfer = Transfer::new("faults");
    let mut checks = Checks::default();
    for (victim, signal, name, mode) in [
        (2, Signal::SIGKILL, "sender 2", ""),
        (1, Signal::SIGKILL, "sender 1", "--in-place"),
        (0, Signal::SIGSTOP, "sender 0 has been silent for 5s", ""),
        (4, Signal::SIGSTOP, "receiver 1 has been silent for 5s", ""),
        (4, Signal::SIGKILL, "receiver 1", ""),
    ] {
        checks.run(&format!("{signal}: {name}"), || {
            // Each transfer begins with the files that the last one left.
            let mut ranks = transfer.start_all_with("--timeout 5", mode);
            step(&mut ranks, 1);
            transfer.assert_holds(1, 1);
            transfer.network.run("ip link set lo mtu 1500").unwrap();
            transfer.network.shape("lo", 8_000_000).unwrap();
            let sent = || transfer.network.traffic("lo").unwrap().1;
            let before = sent();
            push(&mut ranks[..3], 2);
            wait_until("the writes are under way", || sent() > before + 300_000);
            let stopped = ranks.remove(victim);
            kill(Pid::from_raw(stopped.id() as i32), signal).unwrap();
            transfer.network.run("tc qdisc delete dev lo root").unwrap();
            assert_all_fail(&mut ranks, name);
            transfer.assert_holds(0, 1);
            let left = transfer.data.shell("echo out-1*");
            if mode == "--in-place" {
                return assert_eq!(left.trim(), "out-1.partial");
            }
            transfer.assert_holds(1, 1);
            assert_eq!(left.trim(), if victim == 4 { "out-1 out-1.new" } else { "out-1" });
        });
    }
}

#[test]
fn writes_that_stop_landing_are_noticed_while_all_ranks_still_answer() {
    let transfer = Transfer::new("blocked");
    let mut ranks = transfer.start_all("--timeout 5");
    step(&mut ranks, 1);
    for rule in [
        "add pref 1 dport 8476 lookup local",
        "add pref 2 sport 8476 lookup local",
        "add pref 3 blackhole",
        "delete pref 0",
    ] {
        transfer.network.run(&format!("ip rule {rule}")).unwrap();
    }
    // Established connections keep their routes until the table changes.
    transfer.network.run("ip address add 10.77.0.1/32 dev lo").unwrap();
    push(&mut ranks[..3], 2);
    assert_all_fail(&mut ranks, ": no write has reached receiver");
    transfer.assert_holds(0, 1);
}

#[test]
fn a_reader_holds_off_only_the_buffer_that_it_has_locked() {
    let transfer = Transfer::new("readers");
    let mut ranks = transfer.start_all("--timeout 5");
    step(&mut ranks, 1);
    let buffer = fs::canonicalize(transfer.data.path("out-0")).unwrap();
    let reader = File::open(&buffer).unwrap();
    reader.lock_shared().unwrap();
    step(&mut ranks, 2);
    push(&mut ranks[..3], 3);
    assert_all_fail(&mut ranks, "receiver 0 did not make room for version 3 within 5s");
    assert!(load(&buffer) == received(1, 0));
    transfer.assert_holds(0, 2);
}

#[test]
fn a_version_that_one_receiver_cannot_store_is_published_by_none() {
    let transfer = Transfer::new("unstored");
    save_sharded(&transfer.data, "out-1", received(0, 1));
    let mut ranks = transfer.start_all("--timeout 5");
    step(&mut ranks, 1);
    let reader = File::open(transfer.data.path("out-1/model.safetensors.index.json")).unwrap();
    reader.lock_shared().unwrap();
    push(&mut ranks[..3], 2);
    assert_all_fail(
        &mut ranks,
        "a reader has kept out-1/model.safetensors.index.json locked for 5s",
    );
    (0..2).for_each(|rank| transfer.assert_holds(rank, 1));
    assert_eq!(fs::read_dir(transfer.data.path("out-1")).unwrap().count(), 3);
}

#[test]
fn two_receivers_never_write_to_one_path() {
    let transfer = Transfer::new("one-path");
    let receive = |rank| format!("receive out --at 127.0.0.1 --rank {rank} --ranks 2");
    let mut ranks = [
        transfer.run("sender", "send v1-0 --at 127.0.0.1"),
        transfer.run("receiver-0", &receive(0)),
        transfer.run("receiver-1", &receive(1)),
    ];
    assert_all_fail(
        &mut ranks,
        "another receiver is writing out; give each rank a path of its own",
    );
    assert!(!transfer.data.path("out").exists());
}

#[test]
fn senders_whose_copies_differ_fail_by_the_tensors_name_before_any_write() {
    let transfer = Transfer::new("copies");
    let (shape, mut values) = whole(2).remove("norm").unwrap();
    values[18_001] ^= 1;
    save(&transfer.data.path("v2-2/norm"), &[("norm".into(), (shape, values))].into());
    let mut ranks = transfer.start_all_with("", "--in-place");
    step(&mut ranks, 1);
    push(&mut ranks[..3], 2);
    assert_all_fail(
        &mut ranks,
        "tensor \"norm\": sender 0 and sender 2 should hold the same values",
    );
    (0..2).for_each(|rank| transfer.assert_holds(rank, 1));
}

#[test]
fn a_reader_of_a_linked_index_holds_the_next_version_off() {
    let data = Data::empty("weights-linked-index");
    let network = Network::new(None).unwrap();
    let model = |seed| Tensors::from([("w".into(), noise(seed, &[50, 50]))]);
    save(&data.path("v1"), &model(1));
    save_sharded(&data, "cache", model(0));
    let index = data.shell("mkdir snapshot; ln -sr cache/* snapshot; echo snapshot/*.json");
    let reader = File::open(data.path(index.trim())).unwrap();
    reader.lock_shared().unwrap();
    let mut ranks =
        [("sender", "send v1"), ("receiver", "receive snapshot")].map(|(name, line)| {
            start(&network, &data.0, name, &format!("{line} --at 127.0.0.1 --timeout 5"))
        });
    assert_all_fail(&mut ranks[1..], "a reader has kept");
    assert!(load_any(&data, "snapshot") == model(0));
}

#[test]
fn no_mode_writes_through_a_link_and_new_files_follow_the_umask() {
    let data = Data::empty("weights-links");
    let network = Network::new(None).unwrap();
    let model = |seed| Tensors::from([("w".into(), noise(seed, &[50, 50]))]);
    (0..3).for_each(|seed| save(&data.path(format!("v{seed}")), &model(seed)));
    save_sharded(&data, "cache", model(0));
    data.shell("mv v0 blob; chmod 644 blob cache/*; sha256sum blob cache/* >sums");
    let mut receivers = Vec::new();
    for (way, mode) in [("new", ""), ("same", "--in-place"), ("two", "--double-buffer")] {
        data.shell(&format!(
            "ln -s blob soft-{way}; ln blob hard-{way}; install -m 600 blob private-{way}"
        ));
        for (kind, bits) in [("soft", 0o640), ("hard", 0o640), ("private", 0o600), ("none", 0o660)]
        {
            receivers.push((format!("{kind}-{way}"), mode, bits));
        }
        if way != "two" {
            data.shell(&format!("mkdir sharded-{way}; ln -sr cache/* sharded-{way}"));
            receivers.push((format!("sharded-{way}"), mode, 0o640));
        }
    }
    // Either buffer of a pair may be a link too.
    data.shell("ln blob pair.0; ln -s blob pair.1; ln -s pair.0 pair");
    receivers.push(("pair".into(), "--double-buffer", 0o640));

    let mut ranks = vec![start(&network, &data.0, "sender", "send v1 v2 --at 127.0.0.1")];
    for (rank, (name, mode, _)) in receivers.iter().enumerate() {
        let count = receivers.len();
        let line = format!("receive {name} {mode} --at 127.0.0.1 --rank {rank} --ranks {count}");
        ranks.push(start_with_umask(&network, &data.0, name, &line, 0o007));
    }
    assert_all_succeed(&mut ranks);
    data.shell("sha256sum --check sums");
    for (name, _, bits) in receivers {
        assert!(load_any(&data, &name) == model(2), "{name}");
        let file = data.path(if name.starts_with("sharded") { format!("{name}/w") } else { name });
        assert_eq!(file.metadata().unwrap().mode() & 0o777, bits, "{}", file.display());
    }
}

#[test]
fn on_tcp_nothing_travels_in_clear_and_a_changed_version_is_not_published() {
    let data = Data::empty("weights-wire");
    let network = Network::new(None).unwrap();
    let model = |text: &[u8; 8]| {
        Tensors::from([("secret.weight".into(), (vec![400_000], text.repeat(100_000)))])
    };
    save(&data.path("v1"), &model(b"values 1"));
    save(&data.path("v2"), &model(b"values 2"));
    let capture = network.inside(|| {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        socket::socket(AddressFamily::Packet, SockType::Raw, flags, SockProtocol::EthAll)
    });
    let capture = capture.unwrap().unwrap();
    socket::setsockopt(&capture, sockopt::RcvBufForce, &(64 << 20)).unwrap();
    let mut ranks = [("sender", "send v1 -"), ("receiver", "receive out")]
        .map(|(name, line)| start(&network, &data.0, name, &format!("{line} --at 127.0.0.1")));
    ranks.iter_mut().for_each(|rank| wait_for(rank, "\"version\":1"));

    let mut wire = String::new();
    let mut wire_bytes = 0;
    let mut packet = vec![0; 1 << 17];
    while let Ok(length) = socket::recv(capture.as_raw_fd(), &mut packet, MsgFlags::empty()) {
        wire += &String::from_utf8_lossy(&packet[..length]);
        wire_bytes += length;
    }
    assert!(wire.contains("RGBW") && wire_bytes > 800_000, "the capture has {wire_bytes} bytes");
    assert!(!wire.contains("values 1") && !wire.contains("secret.weight"));

    // The loopback checks no TCP checksum, so these changed packets reach the receiver.
    let chain = "chain out { type filter hook output priority 0; \
                 meta l4proto tcp meta length > 20000 @th,8000,32 set 0x12345678; }";
    data.write("damage.nft", format!("table ip damage {{\n{chain}\n}}"));
    output_of(network.command("nft").arg("--file").arg(data.path("damage.nft"))).unwrap();
    ranks[0].type_line("v2").unwrap();
    assert_all_fail(&mut ranks, "version 2 fails its checksum at tensor \"secret.weight\"");
    assert!(load(&data.path("out")) == model(b"values 1"));
}

#[test]
fn a_file_that_was_replaced_is_not_called_whole() {
    let transfer = Transfer::new("replaced");
    let mut ranks = transfer.start_all_with("", "--in-place");
    step(&mut ranks, 1);
    transfer.data.shell("cp out-1 copy; mv copy out-1");
    push(&mut ranks[..3], 2);
    assert_all_fail(&mut ranks, "out-1 was replaced by another file");
    transfer.assert_holds(1, 1);
}

#[test]
fn strangers_are_turned_away_and_a_bad_file_fails_the_job_with_its_name() {
    let transfer = Transfer::new("strangers");
    let mut ranks = transfer.start_all("");
    step(&mut ranks, 1);
    transfer.data.write("key", "another key altogether\r\n");
    let stranger =
        |rest| transfer.run("stranger", &format!("receive x --at 127.0.0.1 --ranks 2 {rest}"));
    assert_all_fail(&mut [stranger("--key-file key")], "it has another key");
    assert_all_fail(&mut [stranger("")], "the job has a receiver 0 already");
    step(&mut ranks, 2);

    File::options()
        .write(true)
        .open(transfer.data.path("v3-1/norm"))
        .unwrap()
        .set_len(900)
        .unwrap();
    push(&mut ranks[..3], 3);
    assert_all_fail(&mut ranks, "v3-1/norm: it is cut off");
    (0..2).for_each(|rank| transfer.assert_holds(rank, 2));
}

#[test]
fn every_rank_hears_which_tensor_the_layouts_disagree_on() {
    let transfer = Transfer::new("disagreement");
    let mut narrow = received(0, 1);
    narrow.insert("qk.weight".into(), noise(0, &[800, 999]));
    save(&transfer.data.path("out-1"), &narrow);
    let mut ranks = transfer.start_all("");
    push(&mut ranks[..3], 1);
    let wanted = "tensor \"qk.weight\": the senders' shards make up [800, 2000], and the receivers' [800, 1999]";
    assert_all_fail(&mut ranks, wanted);
    assert!(load(&transfer.data.path("out-1")) == narrow && !transfer.data.path("out-0").exists());
}

#[test]
fn the_plan_shows_each_links_load_and_the_bound() {
    let transfer = Transfer::new("plan");
    let shape = json!({"dtype": "F32", "shape": [5000, 25_000]});
    transfer.data.write("shapes.json", json!({"q.weight": shape, "k.weight": shape}).to_string());
    let plan = |rest: &str| {
        let layouts = "--send-layout send.toml --receive-layout receive.toml";
        outcome(
            &mut transfer.run("plan", &format!("plan shapes.json {layouts} --receivers 2 {rest}")),
        )
    };
    let shown: Value = serde_json::from_str(&plan("--senders 3 --json").1).unwrap();
    assert_eq!(shown["sender_links"], json!([333_400_000, 333_400_000, 333_200_000]));
    assert_eq!(shown["receiver_links"], json!([500_000_000, 500_000_000]));
    assert_eq!(shown["lower_bound_seconds"], 4.0);
    let (_, text) = plan("--senders 5 --ranks-per-link 2 --gbits 100");
    assert_contains(&text, "senders 2-3    400.0 MB   120.0%");
    assert_contains(&text, "At 100 Gbit/s it takes at least 0.080 s");
    assert_eq!(plan("--senders 0").0, Some(2));
    transfer.data.write("send.toml", "");
    assert_contains(&plan("--senders 3").1, "send.toml: it has no rule");
}
