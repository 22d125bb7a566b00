//! The programs' `--help` texts.

use std::process::Command;

use rigboot_formats::command::output_of;

use crate::program;

pub const PROGRAMS: [&str; 4] = ["rigboot", "rigboot-pog", "rigboot-pos", "rigboot-weights"];

/// `words` are a program and its subcommands.
pub fn help(words: &[&str]) -> String {
    output_of(Command::new(program(words[0])).env_clear().args(&words[1..]).arg("--help")).unwrap()
}

pub fn subcommands(help: &str) -> Vec<&str> {
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").collect()
}
