//! Man pages and shell completions, made from the programs' own arguments.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::{Arguments, output};

/// Returns the arguments of every program that people run themselves.
pub fn user_programs() -> [Command; 4] {
    [
        Arguments::command(),
        rigboot_pog_miner::usage(),
        rigboot_pos_worker::usage(),
        rigboot_weights::usage(),
    ]
}

fn completions(shell: Shell, mut program: Command) -> Result<String> {
    let name = program.get_name().to_owned();
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, name, &mut script);
    Ok(String::from_utf8(script)?)
}

pub fn print_completions(shell: Shell) -> Result<()> {
    output::print(&completions(shell, Arguments::command())?)
}

/// Writes the man pages and completions of all programs, laid out as in Debian's `/usr/share`.
pub fn write_all(share: &Path) -> Result<()> {
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    for program in user_programs() {
        let name = program.get_name();
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
            (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let script = completions(shell, program.clone())?;
            rigboot_delivery::files::replace(share.join(path), 0o644, script)?;
        }
        clap_mangen::generate_to(program, &pages)?;
    }
    Ok(())
}
