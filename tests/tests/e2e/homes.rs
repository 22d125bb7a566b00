//! The head's NFS service, with the real nfs-ganesha and a client that needs no kernel module.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::{Network, Process};
use rigboot_team::ServiceDirectory;
use rigboot_tests::agent::Rig;
use rigboot_tests::cluster::node_entries;
use rigboot_tests::{
    HEAD_ADDRESS, Site, assert_contains, debian, failure_of, program, wait_for_text, wait_until,
};

const PACKAGES: &str = "crun,libnfs-utils,libnss-systemd,nfs-ganesha,nfs-ganesha-vfs,procps";

/// The arguments are the tree, the data directory and the program. The homes and the accounts are
/// those of the machines in `rigboot_tests::cluster`.
const ENTER: &str = r#"
    mkdir -p "$2/scratch" "$2/homes" "$2/userdb"
    mount -t tmpfs scratch "$2/scratch" && cd "$2/scratch"
    mkdir upper work root
    mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" root root
    mkdir -p root/data root/etc/userdb && touch root/usr/bin/rigboot
    mount -t proc proc root/proc && mount --rbind /dev root/dev && mount --rbind /sys root/sys
    mount --bind "$2" root/data && mount --bind "$3" root/usr/bin/rigboot
    mount --bind "$2/userdb" root/etc/userdb && mount --bind "$2/homes" root/home
    cd root && pivot_root . mnt && umount --lazy /mnt
    exec env -i PATH=/usr/bin:/usr/sbin RIGBOOT_DATA=/data rigboot nfs
"#;

fn tree(suite: &str) -> PathBuf {
    debian::root_with(suite, PACKAGES)
}

/// Starts `rigboot nfs`, which makes the listed users' homes in `DATA/homes` and exports them.
/// Dropping the process kills the service as a power cut would.
pub fn start_nfs(site: &Site, log: &str) -> Process {
    start_nfs_on("trixie", site, log)
}

fn start_nfs_on(suite: &str, site: &Site, log: &str) -> Process {
    // The last service's processes end a moment after it was dropped.
    wait_until("the NFS port is free", || {
        site.network.run("ss -Hltn sport = :2049").unwrap().is_empty()
    });
    let mut command = site.network.command("unshare");
    command.args(["--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", ENTER, "sh"]);
    command.args([tree(suite), site.data.0.clone(), program("rigboot")]);
    Process::start(&mut command, &site.data.path(log)).unwrap()
}

struct Client<'a> {
    host: &'a Network,
    /// Root sends from a privileged port, and others cannot.
    local_uid: u32,
}

impl Client<'_> {
    /// Returns a command of libnfs, whose requests claim to be from `uid`.
    fn command(&self, words: &str, uid: u32, path: &str) -> Command {
        let mut command = self.host.command("chroot");
        command.arg(format!("--userspec={0}:{0}", self.local_uid)).arg(tree("trixie"));
        command.args(words.split(' '));
        command.arg(format!("nfs://{HEAD_ADDRESS}{path}?version=4&uid={uid}&gid={uid}"));
        command
    }

    fn read(&self, uid: u32, path: &str) -> Result<String, String> {
        output_of(&mut self.command("nfs-cat", uid, path)).map_err(|error| error.tail())
    }

    #[track_caller]
    fn wait_to_read(&self, uid: u32, path: &str, text: &str) {
        wait_for_text(text, || self.read(uid, path).unwrap_or_else(|error| error));
    }

    #[track_caller]
    fn assert_refused(&self, uid: u32, path: &str) {
        let refusal = self.read(uid, path).unwrap_err();
        assert!(
            refusal.contains("NFS4ERR_ACCESS") || refusal.contains("NFS4ERR_NOENT"),
            "{refusal}"
        );
    }
}

const ML1: u32 = 70_001;
const ML2: u32 = 1500;
const ML3: u32 = 70_002;
const UNLISTED: u32 = 1600;

fn check_service_on(suite: &str) {
    let users = format!("[[user]]\nname = 'ml1'\n[[user]]\nname = 'ml2'\nuid = {ML2}\n");
    let settings = format!("allow_other_dhcp = true\n{}{users}", node_entries(1));
    let mut site = Site::start_with_filler(&format!("homes-{suite}"), &settings);
    let rigs = [1, 2].map(|number| Rig::switch_on(&site, number, Default::default()));
    let [listed, stranger] =
        rigs.each_ref().map(|rig| Client { host: &rig.node.host, local_uid: 0 });
    let mut nfs = start_nfs_on(suite, &site, "nfs-1.log");
    wait_for_text("serving 2 homes to 1 nodes", || {
        nfs.require_running().unwrap();
        nfs.log()
    });
    site.data.shell(&format!(
        "cd homes; put() {{ echo $1 | install -o $2 -g $2 -m $3 /dev/stdin $1; }}
        chmod 755 ml2; install -d -o {UNLISTED} -m 755 operator
        put ml1/notes {ML1} 644; put ml2/open {UNLISTED} 644; put ml2/closed {UNLISTED} 600
        put ml2/own {ML2} 600; put operator/open {UNLISTED} 644"
    ));

    listed.wait_to_read(ML1, "/home/ml1/notes", "ml1/notes");
    output_of(&mut listed.command("nfs-cp /etc/debian_version", ML1, "/home/ml1/copy")).unwrap();
    assert_eq!(site.data.shell("stat -c %u:%g homes/ml1/copy"), format!("{ML1}:{ML1}\n"));
    site.data.shell("echo 'changed on the head' >homes/ml1/notes");
    assert_eq!(listed.read(ML1, "/home/ml1/notes").unwrap(), "changed on the head\n");

    listed.assert_refused(ML2, "/home/ml1/notes");
    listed.assert_refused(0, "/home/ml1/notes");
    stranger.assert_refused(ML1, "/home/ml1/notes");
    assert_contains(&failure_of(&mut stranger.command("nfs-ls", 0, "/home")), "NFS4ERR_ACCESS");
    Client { local_uid: ML1, ..listed }.assert_refused(ML1, "/home/ml1/notes");
    listed.assert_refused(UNLISTED, "/home/operator/open");
    // The server would allow this by the file's mode, and the kernel does not.
    listed.assert_refused(UNLISTED, "/home/ml2/closed");
    assert_eq!(listed.read(UNLISTED, "/home/ml2/open").unwrap(), "ml2/open\n");
    assert_eq!(listed.read(ML2, "/home/ml2/own").unwrap(), "ml2/own\n");

    let server = || site.data.shell("cat nfs/bundle/pid");
    let first_server = server();
    site.configure(&format!("{settings}[[user]]\nname = 'ml3'\n"));
    listed.wait_to_read(ML3, "/home/ml3/.profile", "bash");
    assert_eq!(server(), first_server);

    // No two of these addresses can be merged.
    site.kill_head();
    let others = (0..4999).map(|number| Ipv4Addr::from_bits(0x0a50_0000 + 2 * number));
    let clients = BTreeSet::from_iter(others.chain([rigs[1].node.address]));
    ServiceDirectory::of(&site.data.layout()).put_nfs_clients(&clients).unwrap();
    stranger.wait_to_read(ML1, "/home/ml1/notes", "changed");
    listed.assert_refused(ML1, "/home/ml1/notes");
    ServiceDirectory::of(&site.data.layout()).put_nfs_clients(&BTreeSet::new()).unwrap();
    wait_until("the last client is refused", || stranger.read(ML1, "/home/ml1/notes").is_err());
    listed.assert_refused(ML1, "/home/ml1/notes");
    assert_eq!(site.data.shell("cat nfs/bundle/pid"), first_server);

    // The service starts while the head is away, and waits for no client that has left the list.
    drop(nfs);
    let only_first = [rigs[0].node.address].into();
    site.data.shell(&format!("rm -r nfs/state/v4*/*/*:{}-*", rigs[0].node.address));
    ServiceDirectory::of(&site.data.layout()).put_nfs_clients(&only_first).unwrap();
    let _nfs = start_nfs_on(suite, &site, "nfs-2.log");
    wait_until("the server answers", || {
        output_of(&mut listed.command("nfs-ls", ML1, "/home/ml1")).is_ok()
    });
    assert_eq!(listed.read(ML1, "/home/ml1/notes").unwrap(), "changed on the head\n");
}

#[test]
fn the_homes_go_to_their_owners_on_approved_nodes_alone() {
    check_service_on("trixie");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn debian_12_serves_the_homes_too() {
    check_service_on("bookworm");
}
