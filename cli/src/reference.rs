//! Generates `docs/reference/commands.md` from the programs' arguments, and holds the page to them.

use std::fs;

use clap::{Arg, Command};

use crate::manuals::user_programs;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/commands.md");
const UPDATE_VARIABLE: &str = "RIGBOOT_UPDATE_REFERENCE";
const UPDATE_COMMAND: &str = "make test-crates TEST_ARGS=reference_page";
const INTRODUCTION: &str = "\
This page lists the commands and flags of every program that people run. Each command prints the
same text with `--help`, and each program prints its version with `--version`.

`rigboot` exits with status 0 after a success, 1 after a failure, and 2 after a mistake in its
arguments. A command that acts on many nodes exits with 1 if it failed on any of them. Such a
command takes the nodes that meet all of the conditions that you give.
";

/// Keeps Markdown from acting on a help text. Text between backticks is already safe from it.
fn escaped(text: &str) -> String {
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('<', "\\<").replace('*', "\\*"),
        _ => part.to_owned(),
    };
    let parts = Vec::from_iter(text.split('`').enumerate().map(escape));
    parts.join("`").replace('\n', " ").replace('|', "\\|")
}

fn full_name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

fn about(command: &Command) -> String {
    let text = command.get_long_about().or(command.get_about());
    let text = text.unwrap_or_else(|| panic!("give `{}` a doc comment", full_name(command)));
    escaped(&text.to_string())
}

fn argument_row(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let help = argument.get_long_help().or(argument.get_help());
    let help = escaped(&help.map(ToString::to_string).unwrap_or_default());
    let takes_values = argument.get_action().takes_values();
    // A default that is not a plain value is put into words at the end of the help text.
    let (help, default) = match (help.split_once("[default: "), argument.get_default_values()) {
        (Some((help, words)), _) => (help.trim_end(), words.trim_end_matches(']').to_owned()),
        _ if argument.is_required_set() => (help.as_str(), "required".to_owned()),
        (None, [value]) if takes_values && !value.is_empty() => {
            (help.as_str(), format!("`{}`", value.display()))
        }
        _ => (help.as_str(), String::new()),
    };
    assert!(!help.is_empty(), "give `{argument}` a doc comment that says what it is");
    let choices = argument.get_possible_values();
    let choices = choices.iter().filter(|choice| takes_values && !choice.is_hide_set());
    let choices = Vec::from_iter(choices.map(|choice| format!("`{}`", choice.get_name())));
    let sentences = [
        argument.get_help_heading().map(String::from),
        Some(help.to_owned()),
        (!choices.is_empty()).then(|| format!("One of {}", choices.join(", "))),
        argument.get_env().map(|name| format!("`{}` also sets this", name.display())),
        argument.is_global_set().then(|| "Every command takes this flag".to_owned()),
    ];
    let meaning = Vec::from_iter(sentences.into_iter().flatten()).join(". ");
    format!("| {short}`{argument}` | {default} | {meaning} |\n")
}

/// Appends the section of `command` to `page`, and then those of its subcommands.
fn write_sections(command: &Command, is_program: bool, page: &mut String) {
    let level = if is_program { "##" } else { "###" };
    let usage = command.clone().render_usage().to_string();
    let usage = Vec::from_iter(usage.trim_start_matches("Usage:").lines().map(str::trim));
    *page += &format!("\n{level} {}\n\n{}.\n", full_name(command), about(command));
    *page += &format!("\n```text\n{}\n```\n", usage.join("\n"));

    let is_listed = |argument: &&Arg| {
        !argument.is_hide_set()
            && !["help", "version"].contains(&argument.get_id().as_str())
            && (is_program || !argument.is_global_set())
    };
    let mut arguments = Vec::from_iter(command.get_arguments().filter(is_listed));
    arguments.sort_by_key(|argument| !argument.is_positional());
    if !arguments.is_empty() {
        *page += "\n| argument | default | meaning |\n|---|---|---|\n";
        page.extend(arguments.into_iter().map(argument_row));
    }

    let is_listed =
        |subcommand: &&Command| !subcommand.is_hide_set() && subcommand.get_name() != "help";
    let subcommands = Vec::from_iter(command.get_subcommands().filter(is_listed));
    if !subcommands.is_empty() {
        *page += "\n| command | meaning |\n|---|---|\n";
    }
    for subcommand in &subcommands {
        let anchor = full_name(subcommand).replace(' ', "-");
        *page += &format!("| [`{}`](#{anchor}) | {} |\n", subcommand.get_name(), about(subcommand));
    }
    for subcommand in subcommands {
        write_sections(subcommand, false, page);
    }
}

#[test]
fn the_reference_page_is_up_to_date() {
    let command = format!("{UPDATE_VARIABLE}=1 {UPDATE_COMMAND}");
    let notice =
        format!("<!-- Generated from the programs' arguments. To update it: {command} -->");
    let mut generated = format!("# Command reference\n\n{notice}\n\n{INTRODUCTION}");
    for mut program in user_programs() {
        program.build();
        write_sections(&program, true, &mut generated);
    }
    if std::env::var_os(UPDATE_VARIABLE).is_some() {
        fs::write(PAGE, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == generated,
        "docs/reference/commands.md differs from the code; to update it, run: {command}"
    );
}
