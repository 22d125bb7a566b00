//! Evaluates the operator's environment files, and gives the result to shells and units.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::environment::{
    Content, Environment, EnvironmentFile, MAX_ENVIRONMENT_BYTES, is_variable_name, parse_literal,
    shell_quoted,
};
use rigboot_formats::text::TextFile;

use crate::machine;
use crate::managed_files::ManagedFiles;

type Variables = BTreeMap<String, String>;

const PAM_FILE: &str = "/etc/environment";
const SCRIPT_SECONDS: &str = "30";
/// Bash sets these variables for itself.
const SHELL_OWN: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];

/// Returns the variables that `/etc/environment` holds already. Without this step they would not
/// reach systemd's units.
pub fn of_image_and_plugins(managed: &ManagedFiles) -> Option<EnvironmentFile> {
    let pairs =
        parse_literal(&TextFile::decode(PAM_FILE.as_ref(), &managed.read(PAM_FILE)).ok()?).ok()?;
    Some(EnvironmentFile { name: PAM_FILE.into(), content: Content::Literal(pairs) })
}

pub fn evaluate(environment: &Environment, built_in: &[(&str, &str)]) -> Result<Variables> {
    let mut variables: Variables =
        built_in.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    for file in &environment.files {
        match &file.content {
            Content::Literal(pairs) => variables.extend(pairs.iter().cloned()),
            Content::Shell(script) => {
                variables = run_script(&file.name, script, &variables)
                    .with_context(|| file.name.clone())?;
            }
        }
        let size: usize = variables.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(
            size <= MAX_ENVIRONMENT_BYTES,
            "{}: the environment grows past {MAX_ENVIRONMENT_BYTES} bytes",
            file.name
        );
    }
    Ok(variables)
}

fn run_script(name: &str, script: &str, before: &Variables) -> Result<Variables> {
    let mut source = tempfile::NamedTempFile::new()?;
    source.write_all(script.as_bytes())?;
    // The output goes to files, because a process that the script leaves running would hold a pipe
    // open.
    let result = tempfile::NamedTempFile::new()?;
    let mut messages = tempfile::tempfile()?;
    let driver = r#"/usr/bin/bash -n "$1" || exit; set -a; . "$1"; /usr/bin/env -0 >"$2""#;
    let status = Command::new("/usr/bin/timeout")
        .args(["--signal=KILL", SCRIPT_SECONDS, "/usr/bin/bash", "--norc", "-c", driver, name])
        .args([source.path(), result.path()])
        .env_clear()
        .env("PATH", machine::PATH)
        .envs(before)
        .stdin(std::process::Stdio::null())
        .stdout(messages.try_clone()?)
        .stderr(messages.try_clone()?)
        .status()?;
    let listing =
        String::from_utf8(std::fs::read(result.path())?).context("a value is not UTF-8")?;
    messages.rewind()?;
    let messages = std::io::read_to_string(std::io::Read::take(messages, 400)).unwrap_or_default();
    if !status.success() || listing.is_empty() {
        // `timeout` kills its whole group, and so itself.
        let cause = match status.code() {
            Some(code) => format!("it exited before its end, with status {code}"),
            None => format!("it was killed, as any script is after {SCRIPT_SECONDS} s"),
        };
        let messages = messages.replace(&format!("{}: ", source.path().display()), "");
        bail!("{}", format!("{cause}. {messages}").trim_end().trim_end_matches('.'));
    }
    let wanted = |&(name, value): &(&str, &str)| {
        is_variable_name(name)
            && !SHELL_OWN.contains(&name)
            && (name, value) != ("PATH", machine::PATH)
    };
    let pairs = listing.split('\0').filter_map(|entry| entry.split_once('=')).filter(wanted);
    Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}

fn for_shells(variables: &Variables) -> String {
    variables
        .iter()
        .map(|(name, value)| format!("export {name}={}\n", shell_quoted(value)))
        .collect()
}

/// pam_env has no escapes, so values that would need one are left to the other two files.
fn for_pam(variables: &Variables) -> String {
    let plain = variables.iter().filter(|(_, value)| !value.contains(['#', '\'', '\\', '\n']));
    plain.map(|(name, value)| format!("{name}='{value}'\n")).collect()
}

fn for_systemd(variables: &Variables) -> String {
    let escape = |character: char| match character {
        '%' => "%%".into(),
        '"' | '\\' | '\0'..='\x1f' => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    let line = |(name, value): (&String, &String)| {
        format!("DefaultEnvironment=\"{name}={}\"\n", value.chars().map(escape).collect::<String>())
    };
    format!("[Manager]\n{}", variables.iter().map(line).collect::<String>())
}

pub fn install(variables: &Variables, managed: &mut ManagedFiles) -> Result<()> {
    managed.append(PAM_FILE, 0o644, &for_pam(variables))?;
    managed.write("/etc/profile.d/rigboot.sh", 0o644, for_shells(variables))?;
    managed.write("/etc/systemd/system.conf.d/rigboot.conf", 0o644, for_systemd(variables))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluate_all(contents: Vec<Content>) -> Result<Variables> {
        let file = |content| EnvironmentFile { name: "env/site.sh".into(), content };
        evaluate(
            &Environment { files: contents.into_iter().map(file).collect(), ..Default::default() },
            &[("NODE", "rig1")],
        )
    }

    #[test]
    fn scripts_see_earlier_values_and_later_files_win() {
        let variables = evaluate_all(vec![
            Content::Literal(vec![
                ("POOL".into(), "$(reboot)".into()),
                ("GONE".into(), "1".into()),
            ]),
            Content::Shell(
                "read -r _; URL=\"$POOL/$NODE\"; unset GONE; echo noise; LAST=1; false".into(),
            ),
            Content::Literal(vec![("LAST".into(), "2".into())]),
        ]);
        let expected =
            [("LAST", "2"), ("NODE", "rig1"), ("POOL", "$(reboot)"), ("URL", "$(reboot)/rig1")];
        assert_eq!(
            variables.unwrap(),
            expected.map(|(name, value)| (name.into(), value.into())).into()
        );
    }

    #[test]
    fn a_broken_script_is_named_with_its_line() {
        let error =
            format!("{:#}", evaluate_all(vec![Content::Shell("A=1\nfi\n".into())]).unwrap_err());
        assert!(
            error.starts_with("env/site.sh: ") && error.contains("line 2: syntax error"),
            "{error}"
        );
        let error = evaluate_all(vec![Content::Shell("A=1; exit 0".into())]).unwrap_err();
        assert_eq!(format!("{error:#}"), "env/site.sh: it exited before its end, with status 0");
    }

    #[test]
    fn a_shell_reads_back_any_value() {
        let variables = Variables::from([("V".into(), "a'b\"c $(id) `id` \\ #\n%h".into())]);
        assert_eq!(
            run_script("test", &for_shells(&variables), &Variables::new()).unwrap(),
            variables
        );
    }
}
