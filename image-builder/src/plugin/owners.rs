//! The owners of a plain archive's files.
//!
//! tar records the IDs of the machine that it ran on. On a node, the ID of the person who made the
//! archive means nobody, or somebody else, and sudo and cron ignore files that root does not own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rigboot_formats::plugin::{ArchiveMember, MemberKind, RecordChanges};
use rigboot_plugins::records;

use crate::build_context::short_list;

const NOBODY: u32 = 65534;
/// Debian and Ubuntu agree on the accounts below this ID.
const FIRST_DYNAMIC_ID: u32 = 100;
/// These are root's on every system, so whoever else owns one has packed the archive.
const ONLY_ROOTS: [&str; 10] = [
    "etc/cron.d",
    "etc/crontab",
    "etc/group",
    "etc/logrotate.d",
    "etc/passwd",
    "etc/ssh",
    "etc/sudoers",
    "etc/sudoers.d",
    "etc/systemd",
    "root",
];
const TOP_FOLDERS: [&str; 6] = ["etc", "home", "opt", "srv", "usr", "var"];
/// cron, logrotate and sshd refuse files in here that others can write to.
const GUARDED: [&str; 3] = ["etc", "root", "usr"];

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;
const STICKY: u32 = 0o1000;
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// People's IDs start at 1,000, and at 501 on macOS.
fn is_a_persons(id: u32) -> bool {
    matches!(id, 500..600 | 1000..) && id != NOBODY
}

/// What the archive's entries show about its owners, including those that a plugin leaves out.
#[derive(Default)]
pub struct Owners {
    all: BTreeSet<u32>,
    packers: BTreeSet<u32>,
}

/// The accounts in the archive's own `/etc/passwd` and `/etc/group`.
#[derive(Default)]
pub struct Accounts {
    users: BTreeSet<u32>,
    groups: BTreeSet<u32>,
    homes: BTreeMap<PathBuf, (u32, u32)>,
}

impl Accounts {
    /// A folder that the image has, such as `/usr/games`, counts as nobody's home.
    pub fn of(
        shared: &BTreeMap<String, RecordChanges>,
        is_in_image: impl Fn(&Path) -> bool,
    ) -> Self {
        let lines = |path| shared.get(path).into_iter().flat_map(|changes| &changes.offered);
        let number = |line: &str, field| line.split(':').nth(field)?.parse::<u32>().ok();
        let home = |line: &String| {
            let home = Path::new(line.split(':').nth(5)?).strip_prefix("/").ok()?;
            let (uid, gid) = (number(line, 2)?, number(line, 3)?);
            let is_own = uid >= FIRST_DYNAMIC_ID && home.parent().is_some() && !is_in_image(home);
            is_own.then(|| (home.into(), (uid, gid)))
        };
        Self {
            users: lines(records::PASSWD).filter_map(|line| number(line, 2)).collect(),
            groups: lines(records::GROUP).filter_map(|line| number(line, 2)).collect(),
            homes: lines(records::PASSWD).filter_map(home).collect(),
        }
    }
}

impl Owners {
    pub fn see(&mut self, ArchiveMember { path, uid, .. }: &ArchiveMember) {
        self.all.insert(*uid);
        if TOP_FOLDERS.iter().any(|top| path == *top)
            || ONLY_ROOTS.iter().any(|top| path.starts_with(top))
        {
            self.packers.insert(*uid);
        }
    }

    fn is_foreign(&self, uid: u32, accounts: &Accounts) -> bool {
        // The account of a build service may have a system's ID, and then owns every file.
        let owns_all = self.all.len() == 1 && uid >= FIRST_DYNAMIC_ID;
        let is_unknown = !accounts.users.contains(&uid) && (is_a_persons(uid) || owns_all);
        uid != 0 && (self.packers.contains(&uid) || is_unknown)
    }

    /// Gives the files of foreign owners to root, or to the account in whose home they lie. Returns
    /// what it did, for a message.
    pub fn correct<'a>(
        &self,
        members: impl IntoIterator<Item = &'a mut ArchiveMember>,
        accounts: &Accounts,
    ) -> Option<String> {
        let (mut former, mut disarmed) = (BTreeSet::new(), BTreeSet::new());
        let (mut count, mut in_homes, mut protected) = (0, 0, 0);
        for member in members {
            let ArchiveMember { uid, gid, mode, .. } = *member;
            let (new_uid, new_gid) = if self.is_foreign(uid, accounts) {
                let home = member.path.ancestors().find_map(|part| accounts.homes.get(part));
                home.copied().unwrap_or((0, 0))
            } else if is_a_persons(gid) && !accounts.groups.contains(&gid) {
                (uid, 0)
            } else {
                continue;
            };
            if (new_uid, new_gid) == (uid, gid) {
                continue;
            }
            (member.uid, member.gid) = (new_uid, new_gid);
            former.insert(format!("{uid}:{gid}"));
            count += 1;
            in_homes += usize::from(new_uid != 0 && new_uid != uid);
            if let MemberKind::File { .. } = member.kind {
                // A program that ran as its former owner must not now run as root.
                let bits = SETGID | if new_uid == uid { 0 } else { SETUID };
                disarmed.extend((mode & bits != 0).then(|| format!("/{}", member.path.display())));
                member.mode &= !bits;
            }
            if GUARDED.iter().any(|top| member.path.starts_with(top))
                && mode & WRITABLE_BY_OTHERS != 0
                && mode & STICKY == 0
                && !matches!(member.kind, MemberKind::Symlink { .. })
            {
                member.mode &= !WRITABLE_BY_OTHERS;
                protected += 1;
            }
        }
        let said = [
            (
                count,
                format!("root replaces the owner {} on {count} of its files", short_list(&former)),
            ),
            (in_homes, format!("the {in_homes} in an account's home go to that account instead")),
            (
                protected,
                format!(
                    "{protected} in /etc, /root or /usr can now be written by their owner only"
                ),
            ),
            (disarmed.len(), format!("setuid and setgid are taken from {}", short_list(&disarmed))),
        ];
        let said = Vec::from_iter(said.into_iter().filter(|(n, _)| *n > 0).map(|(_, text)| text));
        (count > 0).then(|| {
            format!("{}; `plugin import --keep-owners` leaves them as they are", said.join("; "))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh games:x:105:60::/usr/games:/bin/false \
        ubuntu:x:1000:1000::/home/ubuntu:/bin/sh miner:x:998:998::/var/lib/miner:/bin/sh";

    /// A file is `PATH,UID,GID,MODE`, and a folder's path ends in a slash.
    fn corrected(files: &str, passwd: &str) -> (String, Option<String>) {
        let parse = |word: &str| {
            let fields = Vec::from_iter(word.split(','));
            let is_folder = fields[0].ends_with('/');
            let kind = if is_folder { MemberKind::Directory } else { MemberKind::File { size: 0 } };
            ArchiveMember {
                uid: fields[1].parse().unwrap(),
                gid: fields[2].parse().unwrap(),
                ..ArchiveMember::new(fields[0], kind, u32::from_str_radix(fields[3], 8).unwrap())
            }
        };
        let mut members = Vec::from_iter(files.split(' ').map(parse));
        let mut owners = Owners::default();
        members.iter().for_each(|member| owners.see(member));
        let offered = Vec::from_iter(passwd.split_whitespace().map(String::from));
        // The third field is the ID in both files.
        let shared = [records::PASSWD, records::GROUP].map(|path| {
            (path.into(), RecordChanges { offered: offered.clone(), ..Default::default() })
        });
        let accounts = Accounts::of(&shared.into(), |path| path == "usr/games");
        let said = owners.correct(&mut members, &accounts);
        let show = |own: &ArchiveMember| format!("{},{},{:o}", own.uid, own.gid, own.mode);
        (Vec::from_iter(members.iter().map(show)).join(" "), said)
    }

    #[test]
    fn the_files_of_whoever_packed_the_archive_go_to_root() {
        for (files, passwd, expected) in [
            ("etc/cron.d/x,1000,1000,664 opt/x,1000,1000,775", "", "0,0,644 0,0,775"),
            ("etc/x,501,20,644 etc/y,0,0,664", "", "0,0,644 0,0,664"),
            ("usr/bin/x,998,998,755", "", "0,0,755"),
            ("etc/,33,33,755 etc/x,33,33,777 usr/t/,33,33,1777", "", "0,0,755 0,0,755 0,0,1777"),
            ("opt/x,1000,1000,6755 opt/y,0,1000,6755", "", "0,0,755 0,0,4755"),
            (
                "etc/passwd,1000,1000,644 home/ubuntu/x,1000,1000,600 var/lib/miner/,1000,1000,700 \
                 usr/games/x,1000,1000,755",
                PASSWD,
                "0,0,644 1000,1000,600 998,998,700 0,0,755",
            ),
        ] {
            let (owners, said) = corrected(files, passwd);
            assert_eq!((owners.as_str(), said.is_some()), (expected, true), "{files}");
        }
    }

    #[test]
    fn owners_that_mean_something_on_a_node_stay() {
        for (files, passwd, expected) in [
            (
                "etc/passwd,0,0,644 etc/m,998,998,660 opt/u,1000,1000,664",
                PASSWD,
                "0,0,644 998,998,660 1000,1000,664",
            ),
            ("var/www/x,33,33,664", "", "33,33,664"),
            (
                "etc/x,0,42,640 var/lib/x/,990,990,700 srv/x,65534,65534,666",
                "",
                "0,42,640 990,990,700 65534,65534,666",
            ),
        ] {
            assert_eq!(corrected(files, passwd), (expected.into(), None), "{files}");
        }
    }

    #[test]
    fn the_message_names_each_change() {
        let files = "etc/passwd,1001,1001,664 opt/x,1001,1001,4755 var/lib/miner/,1001,1001,700";
        assert_eq!(
            corrected(files, PASSWD).1.unwrap(),
            "root replaces the owner 1001:1001 on 3 of its files; the 1 in an account's home go to \
             that account instead; 1 in /etc, /root or /usr can now be written by their owner only; \
             setuid and setgid are taken from /opt/x; `plugin import --keep-owners` leaves them as they are"
        );
    }
}
