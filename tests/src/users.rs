//! Listed users, who log in to the head by SSH as people do.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::Process;

use crate::{Data, HEAD_ADDRESS, Site, TIMEOUT, eventually, failure_of};

impl Data {
    /// Returns a `[[user]]` entry with a new key. Its private half is the file `NAME.key`.
    pub fn user_entry(&self, name: &str) -> String {
        let key = self
            .shell(&format!("ssh-keygen -q -t ed25519 -N '' -f {name}.key; cat {name}.key.pub"));
        format!("[[user]]\nname = '{name}'\nkeys = ['{}']\n", key.trim())
    }

    /// Returns the arguments with which `ssh` runs a script on the head, with the key of `holder`.
    pub fn login_arguments(&self, user: &str, holder: &str, script: &str) -> Vec<String> {
        let options = "-F none -p 2222 -o BatchMode=yes -o IdentitiesOnly=yes -o LogLevel=ERROR \
            -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -i";
        let key = self.path(format!("{holder}.key")).display().to_string();
        let rest = [key, format!("{user}@{HEAD_ADDRESS}"), format!("set -e; {script}")];
        options.split_whitespace().map(String::from).chain(rest).collect()
    }
}

impl Site {
    pub fn start_login(&self) -> Process {
        Process::start(&mut self.on_head("rigboot login"), &self.data.path("login.log")).unwrap()
    }

    /// Returns a command that runs a script on the head as `user`, and ends it if it hangs.
    pub fn login(&self, user: &str, holder: &str, script: &str) -> Command {
        let mut ssh = self.network.command("timeout");
        ssh.arg((2 * TIMEOUT).as_secs().to_string()).arg("ssh");
        ssh.args(self.data.login_arguments(user, holder, script));
        ssh
    }

    /// Waits until the user can log in, and has a home.
    #[track_caller]
    pub fn wait_for_login(&self, user: &str) {
        let attempt = || output_of(&mut self.login(user, user, "[ $PWD = $HOME ]"));
        let works = eventually(TIMEOUT / 2, || attempt().ok()).is_some();
        assert!(works, "{:?}\n{}", attempt(), self.data.shell("tail login.log"));
    }

    /// Returns the output of a script that must succeed in the user's session on the head.
    #[track_caller]
    pub fn logged_in(&self, user: &str, script: &str) -> String {
        output_of(&mut self.login(user, user, script)).unwrap()
    }

    /// Returns both outputs of a script that must fail in the user's session on the head.
    #[track_caller]
    pub fn failure_logged_in(&self, user: &str, script: &str) -> String {
        failure_of(&mut self.login(user, user, script))
    }
}
