//! What a job can reach, and what becomes of its output. The Slurm tests call these checks, with
//! simulated nodes and with guests. `rig1` must be idle.

use rigboot_tests::{Site, assert_contains};

/// This runs as the subtask, as the verifier, as the comparison and as the merge. It prints each
/// thing that it should not have been able to do.
const PROBE: &str = r#"
    can() { what=$1; shift; if "$@" >/dev/null 2>&1; then echo "$role can $what"; fi; }
    role=$1
    can "act as root" test "$(id -u)" = 0
    can "read the token" cat /run/rigboot/credentials.json
    can "read a secret" cat /run/rigboot/secrets/munge-key
    can "use munge" munge --no-input
    can "see a key" sh -c 'grep -rsq "RIGBOOT_JOB_KE[Y]=" /proc/[0-9]*/environ /var/lib/slurm'
    can "see other jobs" test "$(find /tmp /var/tmp /var/lib/slurm /dev/shm -name probe.sh -o -name left | wc -l)" != 1
    can "share its files" test "$(stat -c %a . probe.sh | xargs)" != "700 600"
    can "use the submitter's PATH" sh -c 'echo $PATH | grep submitter'
    touch /tmp/left /dev/shm/left "$HOME/left" || echo "$role has no place for its files"
    if [ $role != subtask ]; then
        can "see the head's files" ls /data
        can "use the network" test "$(grep -c : /proc/net/dev)" != 1
    fi
"#;

const PROBING_JOB: &str = r#"
    name = 'probe'
    command = ['sh', '-c', 'sh probe.sh subtask >found; sleep 2']
    subtasks = 4
    inputs = ['probe.sh']
    output = [{ name = 'found', min_bytes = 0 }]
    verify.command.run = ['sh', '-c', '! sh probe.sh verifier | grep .']
    verify.spot.when = 'first'
    compare = { by = 'command', run = ['sh', '-c', '! sh probe.sh comparison | grep . - second/found'] }
    merge.command = ['sh', '-c', '{ cat subtasks/*/found; sh probe.sh merge; echo end; } >all']
    merge.outputs = ['all']
"#;

pub fn assert_jobs_are_confined(site: &Site) {
    site.data.write("probe/probe.sh", PROBE);
    site.data.write("probe/job.toml", PROBING_JOB);
    site.as_user("PATH=$PATH:/submitter rigboot job submit probe/job.toml");
    assert_eq!(site.data.shell("cat probe-results/all"), "end\n");
    // Outside a sandbox the probe must find something, or it would show nothing.
    let unconfined = site.as_user("cd probe; sh probe.sh merge");
    for finding in ["act as root", "see the head's files", "use the network"] {
        assert_contains(&unconfined, finding);
    }
}

pub fn assert_plain_jobs_are_confined(site: &Site) {
    for command in ["srun true", "sbatch --wrap true"] {
        assert_contains(&site.failure_as_user(command), "Rigboot runs no job as root");
    }
    let on_rig1 = "cd /tmp; as_ml srun -w rig1";
    let secrets = "cat /run/rigboot/credentials.json /run/rigboot/secrets/munge-key";
    let said = site.failure_as_user(&format!("{on_rig1} {secrets}"));
    assert_eq!(said.matches("Permission denied").count(), 2, "{said}");
    site.as_user(&format!("{on_rig1} touch /tmp/left /var/tmp/left /dev/shm/left"));
    assert_eq!(site.as_user(&format!("{on_rig1} find /tmp /var/tmp /dev/shm -mindepth 1")), "");

    // A job that names no memory gets its CPUs' share, and not a constant that nodes would enforce.
    let share = site.as_user("sinfo -hN -t idle,mix,alloc,comp,drain -o '%m %c' | awk '{ print int($1 / $2) }' | sort -n | sed -n 1p");
    let given = format!("{on_rig1} -J share true; squeue -h -t all -n share --noconvert -o %m");
    assert_eq!(site.as_user(&given).replace('M', ""), share);
}

/// The first job writes a line, and waits until that has arrived.
const BATCH_JOBS: &str = r#"
    install -d -o ml -g ml home; cd home; echo mine >notes.txt
    arrives() { until [ "$(cat "$1" 2>/dev/null | tail -n 1)" = "$2" ]; do sleep 0.2; done; }
    job=$(as_ml sbatch --parsable -w rig1 -C 'forwards_output|forwards_output' \
        --wrap 'trap "echo this truncates the file on the node >/dev/stderr" USR1; echo begun; while :; do sleep 0.2; done')
    arrives slurm-$job.out begun
    scancel --batch --signal=USR1 $job
    arrives slurm-$job.out 'this truncates the file on the node'
    scancel $job
    until grep -q CANCELLED slurm-$job.out; do sleep 0.2; done

    job=$(as_ml sbatch --parsable --array=1-2 -o 'logs/../logs/%a.out' -e '100%%.err' --wrap 'seq 200000; echo oh >&2')
    arrives logs/1.out 200000; arrives logs/2.out 200000; seq 200000 | cmp - logs/2.out
    until [ "$(grep -sc '^oh$' 100%.err)" = 2 ]; do sleep 0.2; done

    hidden=$(as_ml sbatch --parsable -o .ssh/authorized_keys --wrap 'echo key')
    job=$(as_ml sbatch --parsable -o notes.txt --wrap 'echo theirs')
    arrives notes.txt.$job theirs
    rigboot job output --follow $hidden >/dev/null
    [ ! -e .ssh ]
    stat -c %U logs logs/1.out authorized_keys.out; cat notes.txt; tail -n 1 authorized_keys.out
"#;

pub fn assert_batch_output_arrives(site: &Site) {
    assert_eq!(site.as_user(BATCH_JOBS), "ml\nml\nml\nmine\nkey\n");
}

/// Each script has a `/tmp` of its own, as a container has.
pub fn assert_results_wait_for_their_submitter(site: &Site) {
    site.data.write("far.toml", "name = 'far'\nsubtasks = 2\ncommand = ['sh', '-c', 'echo x >out']\noutput = [{ name = 'out' }]");
    let said = site.as_user(
        "cd /tmp; rigboot job submit /data/far.toml --out followed >/dev/null; cat followed/subtasks/1/out
        job=$(rigboot job submit /data/far.toml --detach --json | sed -n 's/.*\"number\": \\([0-9]*\\).*/\\1/p')
        rigboot job status $job --follow; [ ! -e far-results/subtasks ]
        rigboot job submit /data/far.toml >/dev/null; cat far-results/subtasks/1/out",
    );
    assert!(said.starts_with("x\njob ") && said.ends_with("fetches them\nx\n"), "{said}");
}

/// Only a guest has the cgroups for this.
pub fn assert_memory_is_enforced(site: &Site) {
    let on_rig1 = "cd /tmp; as_ml srun -w rig1 --mem=100";
    site.as_user(&format!("{on_rig1} dd if=/dev/zero of=/dev/null bs=50M count=1"));
    for words in [
        "of=/dev/null bs=300M count=1",
        "of=/tmp/big bs=1M count=300",
        "of=/dev/shm/big bs=1M count=300",
    ] {
        let said = site.failure_as_user(&format!("{on_rig1} dd if=/dev/zero {words}"));
        assert_contains(&said, "oom_kill");
    }
    let offered = site.as_user("sinfo -hN -n rig1 -o %m");
    let free = site.as_user(&format!("{on_rig1} grep MemAvailable /proc/meminfo"));
    let free_mb = free.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10;
    assert!(
        (free_mb / 2..free_mb).contains(&offered.trim().parse().unwrap()),
        "{offered} of {free}"
    );

    site.data.write(
        "big.toml",
        "name = 'big'\nsubtasks = 1\nresources.memory_mb = 100\noutput = [{ name = 'out' }]
        command = ['dd', 'if=/dev/zero', 'of=out', 'bs=300M', 'count=1']",
    );
    assert_contains(
        &site.failure_as_user("rigboot job submit big.toml"),
        "see resources.memory_mb",
    );
}
