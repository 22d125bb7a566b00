//! Listed users' sessions and plain Slurm jobs on a real node.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec, Process};
use rigboot_tests::{Checks, Site, assert_contains, failure_of, wait_for_text};

use crate::homes::start_nfs;
use crate::{guest_network, guest_storage};

/// The guest must be idle in Slurm. This adds two users to the site's `settings`.
pub fn check(checks: &mut Checks, site: &Site, guest: &Machine, settings: &str) {
    let _services = [site.start_login(), start_nfs(site, "nfs.log")];
    let users = ["ml1", "ml2"].map(|name| site.data.user_entry(name)).concat();
    site.configure(&format!("{settings}\n{users}"));
    site.wait_for_login("ml2");
    guest_storage::once(site, guest, "id ml2 && [ -d /home/ml1 ]", "");
    checks.run("a batch script can start steps", || check_steps_of_a_batch_job(site));
    checks.run("a user's session is part of a job", || check_logins_to_a_node(site, guest));
    site.configure(settings);
    guest_storage::once(site, guest, "! grep ' /home' /proc/mounts", "");
}

/// The head's `slurm.conf` does not exist on a real node.
fn check_steps_of_a_batch_job(site: &Site) {
    let script = "sbatch --quiet --wait -o steps.out --wrap 'srun printenv SLURM_CONF'
        until [ -s steps.out ]; do sleep 0.2; done; cat steps.out";
    assert_eq!(site.logged_in("ml1", script), "/etc/slurm/slurm.conf\n");
}

fn check_logins_to_a_node(site: &Site, guest: &Machine) {
    let node = site.node(guest.mac);
    let [name, address] = ["name", "address"].map(|key| node[key].as_str().unwrap());
    let ssh = |user: &str, holder: &str, script: &str| -> Command {
        let options = "-F none -o BatchMode=yes -o IdentitiesOnly=yes -o LogLevel=INFO \
            -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -i";
        let mut ssh = site.network.command("ssh");
        ssh.args(options.split_whitespace()).arg(site.data.path(format!("{holder}.key")));
        ssh.args([&format!("{user}@{address}"), script]);
        ssh
    };
    let assert_refused = |user| {
        assert_contains(&failure_of(&mut ssh(user, user, "true")), "you have no active jobs");
    };
    assert_refused("ml1");
    let start = format!(
        "job=$(sbatch --parsable -w {name} -o /dev/null --wrap 'echo mine >/tmp/note; exec sleep 9999')
        until srun --jobid=$job --overlap true; do sleep 1; done
        echo $job"
    );
    let job = site.logged_in("ml1", &start);
    let job = job.trim();
    let look = "until [ -s /tmp/note ]; do sleep 1; done; cat /tmp/note /proc/self/cgroup";
    let inside = output_of(&mut ssh("ml1", "ml1", look)).unwrap();
    assert!(inside.starts_with("mine\n") && inside.contains(&format!("/job_{job}/")), "{inside}");
    assert_refused("ml2");
    assert_contains(&failure_of(&mut ssh("ml1", "ml2", "true")), "Permission denied");

    let stay = &mut ssh("ml1", "ml1", "setsid sleep 8888 & echo inside; sleep 8888");
    let _session = Process::start(stay, &site.data.path("session.log")).unwrap();
    wait_for_text("inside", || site.data.shell("cat session.log"));
    site.logged_in("ml1", &format!("scancel {job}"));
    site.run_in(guest, "timeout 120 sh -c 'while pgrep -u ml1; do sleep 1; done'");
    site.wait_for_sinfo(&format!("{name} idle"));
    assert_refused("ml1");

    let key = site.data.shell("cat ml2.key.pub");
    site.run_in(
        guest,
        &format!(
            "useradd --create-home --home-dir /var/lib/miner miner
            install -D -m 644 <(echo '{key}') ~miner/.ssh/authorized_keys"
        ),
    );
    assert_eq!(output_of(&mut ssh("miner", "ml2", "id -un")).unwrap(), "miner\n");
}

fn check_output_into_homes(site: &Site) {
    let once = site
        .logged_in("ml1", "sbatch --quiet --wait -o once.out --wrap 'echo once'; cat once.out*");
    assert_eq!(once, "once\n");
    assert_eq!(site.data.shell("! grep -rl once.out jobs/output/files"), "");
    assert_contains(&site.failure_logged_in("ml2", "cat ~ml1/once.out"), "Permission denied");
    // The node does not know the head's user `ml`, who cannot write to that folder either.
    let kept = site.as_user(
        "cd /tmp; job=$(as_ml sbatch --parsable --wait -o /home/ml/kept.out --wrap 'echo kept')
        rigboot job output --follow $job >/dev/null; cat kept.out",
    );
    assert_eq!(kept, "kept\n");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_users_job_has_a_home_scratch_space_and_a_gateway_and_a_renamed_node_joins_anew() {
    let site = Site::start("guest-users", "gateway = true");
    let users = ["ml1", "ml2"].map(|name| site.data.user_entry(name)).concat();
    let configure = |name| {
        let node = guest_storage::group_and_node(
            "scratch_disk = '/dev/disk/by-id/nvme-*'",
            &format!("name = '{name}'"),
        );
        site.configure(&format!("gateway = true\n{node}\n{users}[health]\nstall_seconds = 600"));
    };
    configure("rig1");
    site.data.rigboot(&["plugin", "build", "slurm"]);
    site.data.rigboot(&["release", "create", "--promote"]);
    let _services =
        [site.start_slurm("slurm.log"), site.start_login(), start_nfs(&site, "nfs.log")];
    let mut spec = MachineSpec { memory_mb: 2048, ..MachineSpec::new(1, Boot::Bios) };
    guest_storage::add_disks(&site, &mut spec);
    let guest = site.power_on(&spec);
    site.wait_for_stage(&guest, "proved");
    site.wait_for_sinfo("rig1 idle");
    let mut checks = Checks::default();
    checks.run("output reaches a home once, or else the head", || check_output_into_homes(&site));
    checks.run("a job has folders of its own on the scratch disk", || {
        guest_storage::check_scratch_of_a_job(&site, &guest)
    });
    checks.run("a job gets out through the head", || guest_network::check_a_job_gets_out(&site));
    checks.run("a renamed node joins under its new name", || {
        configure("trainer");
        site.wait_for_sinfo("rig1 drain rigboot: it is renamed");
        site.data.rigboot(&["node", "apply", "trainer"]);
        site.wait_for_sinfo("trainer idle");
        assert_eq!(site.logged_in("ml1", "sinfo -hN -o %N; srun hostname"), "trainer\ntrainer\n");
    });
}
