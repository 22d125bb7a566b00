//! Saves the output of plain `sbatch` jobs where their submitters expect it.
//!
//! A node names the user and the path, and nodes are not trusted. So output goes only into files
//! that were made for it, and never into a hidden folder or a file of root or of a system account.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use rigboot_formats::command::output_of;
use rigboot_formats::text::printable;
use rigboot_spool::Spool;
use rigboot_spool::batch_output::{OutputFile, OutputSpool, StoredOutput};
use rigboot_team::accounts::HOMES;

use super::{run_client, tool};
use crate::sandbox::SYSTEM_PATH;

const PERIOD: Duration = Duration::from_millis(250);
const PRUNE_PERIOD: Duration = Duration::from_secs(3600);
/// Compose sets this for its services.
const CONTAINER_VARIABLE: &str = "RIGBOOT_CONTAINER";
/// The arguments are the path, the offset and the length.
const APPEND: &str = r#"
    mkdir -p -- "${1%/*}/"
    exec dd of="$1" oflag=append,nofollow,nonblock conv=notrunc,fsync status=none bs=1M \
        iflag=skip_bytes,count_bytes skip="$2" count="$3""#;

/// Slurm makes the folders that are missing, so what counts is the nearest that exists.
const CAN_WRITE: &str =
    r#"path=$1; until [ -e "$path" ]; do path=$(dirname "$path"); done; [ -w "$path" ]"#;

/// Returns whether a user can write the file at an absolute path. If Slurm cannot open a job's
/// output, the job ends without a word. A file server that does not answer counts as a refusal.
pub fn can_write(uid: u32, gid: u32, path: &Path) -> bool {
    let is_known = matches!(User::from_uid(uid.into()), Ok(Some(_)));
    let mut test = Command::new("timeout");
    test.env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
    test.args(["--signal=KILL", "20", "setpriv"]);
    test.args([format!("--reuid={uid}"), format!("--regid={gid}")]);
    test.arg(if is_known { "--init-groups" } else { "--clear-groups" });
    output_of(test.args(["sh", "-c", CAN_WRITE, "sh"]).arg(path)).is_ok()
}

/// Debian gives the other IDs to the system and its packages.
fn is_a_person(uid: u32) -> bool {
    uid >= 1000 && !(60_000..=65_535).contains(&uid)
}

/// Hidden files, such as `.ssh/authorized_keys` and `.profile`, would let a node act as the user.
fn is_plain(path: &Path) -> bool {
    path.components().all(|part| match part {
        Component::Normal(name) => !name.as_encoded_bytes().starts_with(b"."),
        part => part == Component::RootDir,
    })
}

/// Returns the path below the current directory at which `rigboot job output` saves a file. Under
/// Compose, a job's directory is `/tmp`. No program would take a file with such an ending for its
/// settings.
pub fn harmless_name(file: &OutputFile) -> String {
    let relative = file.path.strip_prefix("/tmp").ok().filter(|path| is_plain(path));
    let name = relative.map(Path::as_os_str).or(file.path.file_name()).unwrap_or_default();
    let name = printable(name.to_string_lossy().trim_start_matches('.'), 1000);
    match [".out", ".err", ".log", ".txt"].iter().any(|ending| name.ends_with(ending)) {
        true => name,
        false => name + ".out",
    }
}

/// Appends what is new to the file at `wanted`. If that is someone's own file, the output goes
/// beside it. `account` has the options of `setpriv` for the user who writes.
fn save(
    spool: &OutputSpool,
    stored: &StoredOutput,
    wanted: &Path,
    account: &[String],
) -> Result<PathBuf> {
    let beside = wanted.with_added_extension(stored.file.job.to_string());
    let is_free = |path: &&Path| path.symlink_metadata().is_err() || spool.is_written_by_us(path);
    let path = ([wanted, &beside].into_iter().find(is_free))
        .with_context(|| format!("{} exists already", beside.display()))?;
    stored.save_with(|data: &File, range: Range<u64>| {
        spool.note_written(path)?;
        // `timeout` stays root, so that the user cannot stop it.
        let mut append = Command::new("timeout");
        append.env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
        append.args(["--signal=KILL", "120", "setpriv"]).args(account);
        append.args(["sh", "-ec", APPEND, "sh"]).arg(path);
        append.args([range.start, range.end - range.start].map(|number| number.to_string()));
        output_of(append.stdin(data.try_clone()?)).map_err(|error| error.named("dd"))?;
        Ok(())
    })?;
    Ok(path.into())
}

fn save_for_submitter(spool: &OutputSpool, stored: &StoredOutput) -> Result<()> {
    let OutputFile { uid, path, .. } = &stored.file;
    let Some(user) = User::from_uid(Uid::from_raw(*uid))?.filter(|_| is_a_person(*uid)) else {
        return Ok(());
    };
    ensure!(is_plain(path), "a part of its path is hidden");
    ensure!(
        std::env::var_os(CONTAINER_VARIABLE).is_none() || path.starts_with(HOMES),
        "under Compose, users see only their homes of this service's files"
    );
    let account =
        [format!("--reuid={uid}"), format!("--regid={}", user.gid), "--init-groups".into()];
    save(spool, stored, path, &account).map(drop)
}

/// Saves output as it arrives, for ever. This blocks, since a user's folder may be on a slow server.
pub(super) fn keep_saving(spool: &OutputSpool) {
    let mut next_pruning = Instant::now();
    // The last supervisor may have ended between taking a file and saving it.
    let mut grown = spool.all().unwrap_or_default();
    loop {
        for stored in grown {
            if let Err(error) = save_for_submitter(spool, &stored) {
                let OutputFile { submitted_as: job, path, .. } = &stored.file;
                let complaint = format!("cannot save {}: {error:#}", path.display());
                eprintln!("{}; `rigboot job output {job}` gets it", printable(&complaint, 1000));
            }
        }
        if Instant::now() >= next_pruning {
            let _ = spool.prune(SystemTime::now());
            next_pruning += PRUNE_PERIOD;
        }
        std::thread::sleep(PERIOD);
        grown = spool.take_grown();
    }
}

/// Saves what the head holds of a Slurm job's output in `folder`, and returns the files.
pub fn save_in(spool: &Spool, job: u32, folder: &Path) -> Result<Vec<PathBuf>> {
    let spool = spool.batch_output();
    let owner = folder.metadata()?;
    // In a container or under sudo, the files would otherwise belong to root.
    let account = [
        format!("--reuid={}", owner.uid()),
        format!("--regid={}", owner.gid()),
        "--clear-groups".into(),
    ];
    let account = if nix::unistd::geteuid().is_root() { &account[..] } else { &[] };
    let mut paths = Vec::new();
    for stored in spool.all()? {
        if [stored.file.job, stored.file.submitted_as].contains(&job) {
            paths.push(save(&spool, &stored, &folder.join(harmless_name(&stored.file)), account)?);
        }
    }
    paths.retain(|path| path.exists());
    paths.sort();
    paths.dedup();
    Ok(paths)
}

/// Returns whether a Slurm job may still write. A job is `COMPLETING` until the head has its output.
pub async fn may_still_write(spool: &Spool, job: u32) -> Result<bool> {
    let mut squeue = tool("squeue", &spool.slurm_settings());
    squeue.args(["--all", "--noheader", "--format=%A %F"]);
    Ok(run_client(&mut squeue, "").await?.split_whitespace().any(|id| id == job.to_string()))
}

#[cfg(test)]
mod tests {
    use rigboot_formats::Hex;
    use rigboot_spool::batch_output::{OutputChunk, token_from};

    use super::*;

    #[test]
    fn output_goes_into_no_hidden_folder_and_to_no_system_account() {
        assert!(is_plain("/home/ml/logs/run.1.out".as_ref()));
        for path in ["/home/ml/.ssh/authorized_keys", "/home/ml/.profile", "/home/ml/../x"] {
            assert!(!is_plain(path.as_ref()), "{path}");
        }
        assert_eq!(
            [0, 999, 1000, 64030, 65534, 70000].map(is_a_person),
            [false, false, true, false, false, true]
        );
    }

    #[test]
    fn saved_output_overwrites_nothing_and_grows_with_the_job() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::at(directory.path().into());
        spool.batch_output().open_to(token_from(b"")).unwrap();
        let put = |job, path: &str, offset, text: &str| {
            let file =
                OutputFile { start: Hex([0; 16]), job, submitted_as: 7, uid: 0, path: path.into() };
            spool.batch_output().put(&OutputChunk { file, offset }, text.as_bytes()).unwrap();
        };
        let read = |name| std::fs::read_to_string(directory.path().join(name)).unwrap();
        std::fs::write(directory.path().join("notes.log"), "mine").unwrap();
        put(7, "/tmp/logs/7.out", 0, "one");
        put(8, "/tmp/notes.log", 0, "theirs");
        put(8, "/etc/compose.yml", 0, "text");
        assert_eq!(save_in(&spool, 7, directory.path()).unwrap().len(), 3);
        put(7, "/tmp/logs/7.out", 3, " two");
        save_in(&spool, 7, directory.path()).unwrap();
        assert_eq!(
            ["logs/7.out", "notes.log", "notes.log.8", "compose.yml.out"].map(read),
            ["one two", "mine", "theirs", "text"]
        );
    }
}
