//! Moving weights between booted nodes, and from Python.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, MachineSpec, Network};
use rigboot_tests::weights::{KEY, noise, save, with_pytorch};
use rigboot_tests::{Data, Site, assert_contains, project_file};

const SOFT_ROCE: &str = r#"
    modprobe rdma_rxe
    rdma link add rxe0 type rxe netdev "$(ip -o route get 10.77.0.1 | awk '{ print $3 }')"
    udevadm settle
    fi_info -p verbs
"#;

/// This prints the number of packets that the node's RDMA device has received.
const RDMA_PACKETS: &str = "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts";

#[test]
#[ignore = "slow: builds the plugin, and boots two guests"]
fn two_booted_nodes_transfer_over_tcp_and_over_soft_roce() {
    let mut site = Site::new(Data::new("weights-guests"), "");
    site.data.rigboot(&["plugin", "build", "weights"]);
    site.data.rigboot(&["plugin", "remove", "pog-miner"]);
    site.start_head();
    let guests = [1, 2].map(|number| site.power_on(&MachineSpec::new(number, Boot::Bios)));
    let nodes = guests.each_ref().map(|guest| site.wait_for_stage(guest, "ready"));
    let [sender, receiver] = &guests;
    let at = nodes[0]["address"].as_str().unwrap();
    // libfabric sizes its queues for 1,024 peers, which is more than Soft-RoCE allows.
    let run =
        format!("cd /dev/shm; FI_UNIVERSE_SIZE=16 RIGBOOT_WEIGHTS_KEY=\"{KEY}\" rigboot-weights");
    // A card cannot pin a file that is mapped from ext4, and that is where the root's overlay writes.
    let systems = site.run_in(receiver, "findmnt -no FSTYPE --target /var/lib; ls /sys/fs/ext4");
    assert!(systems.starts_with("overlay") && systems.contains("zram"), "{systems}");
    // Six versions in small batches ring the doorbell more often than its queue has entries.
    let outputs = [
        ("/var/lib/replaced", "", 2),
        ("/var/lib/reused", "--in-place", 2),
        ("/dev/shm/double", "--double-buffer", 6),
    ];

    for (seed, provider) in [(0, "tcp"), (2, "verbs")] {
        if provider == "verbs" {
            for guest in &guests {
                site.run_in(guest, SOFT_ROCE);
            }
        }
        for version in [1, 2] {
            let matrix = noise(seed + version, &[1000, 2000]);
            let norm = noise(seed + version, &[77]);
            let path = site.data.path("model");
            save(&path, &[("matrix".into(), matrix), ("norm".into(), norm)].into());
            let mut copy = site.ssh(sender, &format!("cat >/dev/shm/v{version}"));
            output_of(copy.stdin(std::fs::File::open(path).unwrap())).unwrap();
        }
        let values =
            |guest, file| site.run_in(guest, &format!("tail -c 4000154 {file} | sha256sum"));
        let wanted = values(sender, "/dev/shm/v2");
        for (file, mode, versions) in outputs {
            // Neither names a provider, so this also shows that they take RDMA once they have it.
            let [sent, received] = std::thread::scope(|scope| {
                let site = &site;
                let send = format!("send --staging-mb 1 {}", "v1 v2 ".repeat(versions / 2));
                [(sender, send), (receiver, format!("receive {file} {mode}"))]
                    .map(|(guest, line)| (guest, format!("{run} {line} --at {at} 2>&1")))
                    .map(|(guest, script)| scope.spawn(move || site.run_in(guest, &script)))
                    .map(|thread| thread.join().unwrap())
            });
            println!("{sent}{received}");
            assert_contains(&sent, &format!("sends over {provider}"));
            assert_contains(&received, &format!("\"version\":{versions}"));
            assert_eq!(values(receiver, file), wanted, "{file} over {provider}");
        }
    }
    let packets: u64 = site.run_in(receiver, RDMA_PACKETS).trim().parse().unwrap();
    assert!(packets >= 10 * 4_000_000 / 1024, "{packets} RDMA packets");
}

fn python_tests() -> std::path::PathBuf {
    project_file("plugins/weights/python/tests")
}

#[test]
#[ignore = "slow: needs PyTorch, and the Python package"]
fn the_python_package_passes_its_own_tests() {
    let network = Network::new(None).unwrap();
    let mut pytest = network.command(with_pytorch("pytest"));
    pytest.args(["-p", "no:cacheprovider", "--import-mode=importlib"]).arg(python_tests());
    // A test that hangs fails, with the stack of each thread.
    pytest.args(["-o", "faulthandler_timeout=300", "-o", "faulthandler_exit_on_timeout=true"]);
    output_of(pytest.env("PYTHONDONTWRITEBYTECODE", "1").env("RIGBOOT_WEIGHTS_KEY", KEY)).unwrap();
}

#[test]
#[ignore = "slow: needs PyTorch, and downloads a model"]
fn distilgpt2_goes_from_four_senders_to_two_receivers_bit_for_bit() {
    let download = "from huggingface_hub import hf_hub_download as get
print(get('distilbert/distilgpt2', 'model.safetensors'))";
    let model = output_of(Command::new(with_pytorch("python")).args(["-c", download])).unwrap();
    let network = Network::new(None).unwrap();
    let mut torchrun = network.command(with_pytorch("torchrun"));
    torchrun.args(["--nproc-per-node=6", "--master-addr=127.0.0.1", "--master-port=29500"]);
    torchrun.arg(python_tests().join("distilgpt2.py")).arg(model.trim());
    let said = output_of(torchrun.env("RIGBOOT_WEIGHTS_KEY", KEY)).unwrap();
    assert_eq!(said.matches("82 tensors are right in versions [1, 2, 3]").count(), 2, "{said}");
}
