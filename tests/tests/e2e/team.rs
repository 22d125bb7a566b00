//! The guides "Add users" and "Train on several nodes", with PyPI's PyTorch on two guests.

use std::fs;

use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::cluster::node_entries;
use rigboot_tests::{
    Checks, Site, TIMEOUT, assert_contains, eventually_slowly, project_file, torch_builds,
};
use serde_json::Value;

use crate::homes::start_nfs;

const CHECKPOINT: &str = "/home/ml1/checkpoints/distributed-0.pt";
const LOG: &str = "/home/ml1/distributed/distributed-results/subtasks/0.log";

/// Returns the commands with which the guide submits the job and follows its log.
fn commands_of_the_guide() -> String {
    let guide = fs::read_to_string(project_file("docs/guides/train-on-several-nodes.md")).unwrap();
    let section = guide.split("\n## ").find(|section| section.starts_with("Submit the job"));
    let commands = section.unwrap().lines().filter(|line| line.starts_with("    rigboot "));
    Vec::from_iter(commands).join("\n")
}

fn power_on(site: &Site, number: u8) -> Machine {
    // NumPy needs SSE 4.2.
    let extra_qemu_args = vec!["-cpu".into(), "Westmere".into()];
    let spec = MachineSpec::new(number, Boot::Bios);
    site.power_on(&MachineSpec { memory_mb: 4096, extra_qemu_args, ..spec })
}

fn wait_until_both_take_jobs(site: &Site, guests: &[Machine]) {
    for guest in guests {
        site.wait_for_stage(guest, "proved");
    }
    ["rig1 idle", "rig2 idle"].into_iter().for_each(|line| site.wait_for_sinfo(line));
}

fn boot_id(site: &Site, guest: &Machine) -> String {
    site.run_in(guest, "cat /proc/sys/kernel/random/boot_id")
}

fn reboot_both(site: &Site, guests: &[Machine; 2]) {
    let boots = guests.each_ref().map(|guest| boot_id(site, guest));
    let proofs = guests.each_ref().map(|guest| site.node(guest.mac)["proofs"].clone());
    site.data.rigboot(&["node", "reboot", "rig1,rig2"]);
    for ((guest, boot), proofs) in guests.iter().zip(boots).zip(proofs) {
        let is_back = |node: &Value| node["state"] == "up" && node["proofs"] != proofs;
        let back = eventually_slowly(TIMEOUT, || Some(site.node(guest.mac)).filter(is_back));
        assert!(back.is_some(), "{:#}\n{}", site.node(guest.mac), guest.console.tail());
        assert_ne!(boot_id(site, guest), boot);
    }
    wait_until_both_take_jobs(site, guests);
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_user_trains_on_two_guests_and_keeps_her_log_and_her_checkpoint_to_herself() {
    let nodes = node_entries(2).replace("02:00:00", "52:54:00") + "[health]\nstall_seconds = 600\n";
    let site = Site::start("team", &nodes);
    site.data.rigboot(&["plugin", "build", "slurm"]);
    site.data.rigboot(&["release", "create", "--promote"]);
    site.data.link_from(torch_builds(), "artifacts/volumes");
    let _services =
        [site.start_slurm("slurm.log"), site.start_login(), start_nfs(&site, "nfs.log")];
    let guests = [1, 2].map(|number| power_on(&site, number));
    wait_until_both_take_jobs(&site, &guests);

    // The nodes are running by now, and get the users with no reboot.
    let users = ["ml1", "ml2"].map(|name| site.data.user_entry(name)).concat();
    site.configure(&format!("{nodes}{users}"));
    ["ml1", "ml2"].into_iter().for_each(|user| site.wait_for_login(user));
    let uid = site.logged_in("ml1", "id -u");
    assert_eq!(site.logged_in("ml1", "srun -N2 id -u"), uid.repeat(2));

    let submit =
        format!("cp -r /examples/distributed .; cd distributed\n{}", commands_of_the_guide());
    let followed = site.logged_in("ml1", &submit);
    println!("{followed}");
    for line in ["rank 0 of 2 runs on rig", "rank 1 of 2 runs on rig", "step 20 of 20"] {
        assert_contains(&followed, line);
    }
    assert!(["runs on rig1", "runs on rig2"].iter().all(|node| followed.contains(node)));
    assert_contains(&site.logged_in("ml1", "rigboot job status 1 --follow"), "done");
    let hash = format!("sha256sum {CHECKPOINT}");
    let saved = site.logged_in("ml1", &hash);

    reboot_both(&site, &guests);
    let mut checks = Checks::default();
    checks.run("her log and her checkpoint are in her home, on the head and on both nodes", || {
        assert_contains(&site.logged_in("ml1", &format!("cat {LOG}")), "step 20 of 20");
        assert_eq!(site.logged_in("ml1", &format!("srun -N2 {hash}")), saved.repeat(2));
    });
    checks.run("PyTorch loads the checkpoint", || {
        let load = format!("import torch; print(torch.load(\"{CHECKPOINT}\")[\"step\"])");
        let load = format!("srun --mem=1500 rigboot-run torch -- python -c '{load}'");
        assert_eq!(site.logged_in("ml1", &load), "20\n");
    });
    checks.run("a second user can read neither", || {
        for command in ["cat", "srun -w rig1 cat", "srun -w rig2 cat"] {
            let said = site.failure_logged_in("ml2", &format!("{command} {CHECKPOINT} {LOG}"));
            assert_eq!(said.matches("Permission denied").count(), 2, "{command}: {said}");
        }
        assert!(!site.failure_logged_in("ml2", "rigboot job logs 1").contains("step 20"));
    });
    checks.run("the job is listed, charged and audited under her name", || {
        assert_contains(&site.logged_in("ml2", "rigboot job list | grep distributed"), "ml1");
        assert_contains(&site.logged_in("ml2", "rigboot usage --csv"), "ml1");
        let audit = site.data.rigboot(&["audit"]);
        assert!(audit.lines().any(|line| line.contains("user ml1") && line.contains("job submit")));
    });
}
