//! What a Coinboot recipe takes for granted in Coinboot's root, which is a minimal Ubuntu.
//!
//! Whatever is added for a recipe ends up in its plugin, and so in the nodes' RAM. Therefore a recipe
//! gets only what it calls or names.

use std::collections::BTreeSet;

use super::super::session::TOOLS;
use crate::files::Files;
use crate::tool;

/// The packages of Coinboot's root that ours may lack, each with its programs.
const PACKAGES: [(&str, &str); 15] = [
    ("adduser", "addgroup adduser delgroup deluser"),
    ("bzip2", "bunzip2 bzcat bzip2"),
    ("cpio", "cpio"),
    ("curl", "curl"),
    ("gpg", "gpg"),
    ("gpgv", "gpgv"),
    ("inotify-tools", "inotifywait inotifywatch"),
    ("locales", "locale-gen update-locale"),
    ("lsb-release", "lsb_release"),
    ("netcat-openbsd", "nc netcat"),
    ("openssl", "openssl"),
    ("procps", "free pgrep pkill ps sysctl"),
    ("python3", "python3"),
    ("wget", "wget"),
    ("xz-utils", "unxz xz xzcat"),
];

const SURROUNDINGS: &str = r#"
mkdir -p /mnt/build /mnt/cache /tmp/rigboot/locale && cd /mnt/build
ln -sfn /usr/lib/locale/C.utf8 /tmp/rigboot/locale/en_US.UTF-8
echo 'APT::Get::Assume-Yes "true";' >/tmp/rigboot/apt.conf
export LOCPATH=/tmp/rigboot/locale APT_CONFIG=/tmp/rigboot/apt.conf TERM=${TERM:-xterm}
export LC_ALL=en_US.UTF-8
"#;

const ADD_USER: &str =
    "id ubuntu &>/dev/null || useradd --create-home --shell /bin/bash ubuntu || exit\n";

/// Adds the scripts that come first in the recipe's `PATH`.
pub fn add_tools(files: &mut Files) {
    let mut add = |name: &str, text: &str| files.add_script(&format!("{TOOLS}/{name}"), text);
    add("sudo", include_str!("sudo.sh"));
    add("apt-key", include_str!("apt-key.sh"));
    for name in ["apt", "apt-cache", "apt-get"] {
        add(name, include_str!("apt.sh"));
    }
    for name in ["create_plugin", "create_plugin.py"] {
        add(name, "#!/bin/sh\n");
    }
    for (package, programs) in PACKAGES {
        for program in programs.split(' ') {
            // Two commands of one pipeline may each need a package, and dpkg installs one at a time.
            let script = format!(
                "#!/bin/sh\nreal() (PATH={} command -v {program})\n\
                 real >/dev/null || flock /tmp/rigboot/apt.lock apt-get install {package} </dev/null >&2 || exit\n\
                 exec \"$(real)\" \"$@\"\n",
                tool::PATH
            );
            add(program, &script);
        }
    }
}

/// Returns the words of each line that is no comment. A path is one word.
fn words_by_line(script: &str) -> impl Iterator<Item = Vec<&str>> {
    let is_code = |line: &&str| !line.starts_with('#') || line.starts_with("#!");
    let ends_word = |c: char| !c.is_alphanumeric() && !"/_-.".contains(c);
    let lines = script.lines().map(str::trim).filter(is_code);
    lines.map(move |line| line.split(ends_word).filter(|word| !word.is_empty()).collect())
}

/// No script in `PATH` sees a call by a whole path, or one from a unit or a script on the node.
fn packages_named_by_path(script: &str) -> BTreeSet<&'static str> {
    let package_of = |program: &str| {
        let mut all = PACKAGES.iter().chain(&[("sudo", "sudo visudo")]);
        all.find(|(_, own)| own.split(' ').any(|name| name == program)).map(|(name, _)| *name)
    };
    let mut packages = BTreeSet::new();
    for words in words_by_line(script) {
        for (index, word) in words.iter().enumerate() {
            let below_usr = word.strip_prefix("/usr").unwrap_or(word);
            packages.extend(
                match below_usr.strip_prefix("/bin/").or(below_usr.strip_prefix("/sbin/")) {
                    Some("env") => words.get(index + 1).and_then(|program| package_of(program)),
                    Some(program) => package_of(program),
                    None => word.starts_with("/etc/sudoers").then_some("sudo"),
                },
            );
        }
    }
    packages
}

/// Whether the script names Coinboot's login, and does not make that user itself.
fn uses_the_login(script: &str) -> bool {
    let is_login = |word: &&str| {
        ["ubuntu", "ubuntu.ubuntu", "/home/ubuntu"].contains(word)
            || word.starts_with("/home/ubuntu/")
    };
    let makes_it = |words: Vec<&str>| {
        (words.contains(&"useradd") && words.contains(&"ubuntu"))
            || (words.contains(&"adduser") && words.last() == Some(&"ubuntu"))
    };
    words_by_line(script).flatten().any(|word| is_login(&word))
        && !words_by_line(script).any(makes_it)
}

/// Returns the shell commands that run before the recipe's script.
pub fn prelude(script: &str) -> String {
    let installs = packages_named_by_path(script).into_iter().map(|package| {
        format!(
            "[ -e /var/lib/dpkg/info/{package}.list ] || apt-get install {package} >&2 || exit\n"
        )
    });
    let user = if uses_the_login(script) { ADD_USER } else { "" };
    format!("{SURROUNDINGS}{}{user}", installs.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_is_named_by_its_path_is_installed_first() {
        for (script, expected) in [
            ("ExecStart=/usr/bin/curl x | /bin/nc y", &["curl", "netcat-openbsd"][..]),
            ("cat >x <<END\n#!/usr/bin/env python3\nEND", &["python3"]),
            ("echo rule | sudo tee /etc/sudoers.d/x", &["sudo"]),
            ("sudo wget x\n# /usr/bin/curl\n/opt/bin/curl /usr/bin/curly /usr/bin/env", &[]),
        ] {
            assert_eq!(Vec::from_iter(packages_named_by_path(script)), expected, "{script}");
        }
    }

    #[test]
    fn only_a_recipe_that_needs_the_user_ubuntu_gets_it() {
        for script in
            ["chown ubuntu: x", "User=ubuntu", "cp x /home/ubuntu/.x", "adduser ubuntu video"]
        {
            assert!(prelude(script).contains(ADD_USER), "{script}");
        }
        for script in
            ["wget http://x/ubuntu/a-ubuntu.deb", "# for ubuntu", "useradd -m ubuntu\nid ubuntu"]
        {
            assert!(!prelude(script).contains(ADD_USER), "{script}");
        }
    }
}
