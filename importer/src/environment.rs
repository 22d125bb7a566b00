//! Coinboot's environment files. Their text is carried over untouched.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use rigboot_formats::environment::dotenv::Dotenv;
use rigboot_formats::environment::{MAX_ENVIRONMENT_BYTES, check_script, parse_literal};
use rigboot_formats::text::TextFile;

use crate::{CoinbootSite, ImportReport};

/// On Coinboot's `develop` line all files are shell. On `main` they are meant to be plain.
fn is_shell(file: &TextFile, on_develop: bool) -> bool {
    let expands =
        |(_, line): (usize, &str)| ["$(", "${", "`"].iter().any(|sign| line.contains(sign));
    on_develop || parse_literal(file).is_err() || file.content_lines().any(expands)
}

/// Fails for a file that the head would find fault with under this name.
fn check(file: &TextFile, name: &str) -> Result<(), String> {
    if name.ends_with(".sh") {
        return check_script(&file.text);
    }
    let plain = Dotenv::parse(file, |_| false).map_err(|error| error.to_string())?;
    plain.faults.into_iter().next().map_or(Ok(()), Err)
}

fn value<'a>(file: &'a TextFile, name: &str) -> Option<&'a str> {
    let values = file.content_lines().filter_map(|(_, line)| {
        line.trim_start_matches("export ").strip_prefix(name)?.strip_prefix('=')
    });
    Some(values.last()?.split('#').next()?.trim().trim_matches(['"', '\'']))
}

/// Later files win, so where the new endings would change the order, the names get numbers.
fn new_names(files: &[TextFile], on_develop: bool) -> Vec<String> {
    let name = |file: &TextFile| {
        let stem = file.path.file_stem().unwrap_or_default().display();
        format!("{stem}.{}", if is_shell(file, on_develop) { "sh" } else { "env" })
    };
    let names = Vec::from_iter(files.iter().map(name));
    let in_order = names.is_sorted_by(|a, b| a < b);
    let number = |index: usize| if in_order { String::new() } else { format!("{index:03}-") };
    names
        .iter()
        .enumerate()
        .map(|(index, name)| format!("coinboot-{}{name}", number(index)))
        .collect()
}

/// Returns the Coinboot server's address, if a file names it.
pub fn import(site: &CoinbootSite, report: &mut ImportReport) -> Result<Option<Ipv4Addr>> {
    let on_develop = site.top.join("plugins/enabled").exists();
    let mut server_address = None;
    let mut size = 0;
    let files = site.texts_in("conf/environment", report)?;
    for (file, target) in files.iter().zip(new_names(&files, on_develop)) {
        let source = file.path.display();
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with('~') {
            report.note(source, "an editor's backup, which Rigboot ignores");
            continue;
        }
        if size + file.text.len() > MAX_ENVIRONMENT_BYTES {
            report.left(
                source,
                format!("an environment is limited to {MAX_ENVIRONMENT_BYTES} bytes"),
            );
            continue;
        }
        if let Err(fault) = check(file, &target) {
            report.left(source, fault);
            continue;
        }
        size += file.text.len();
        let treatment =
            if target.ends_with(".sh") { "evaluated on each node" } else { "plain values" };
        let target = Path::new("env").join(target);
        if site.place(&target, 0o644, file.text.as_bytes(), &file.path, report)? {
            report.carried(&source, format!("config/{}, {treatment}", target.display()));
        }
        server_address =
            value(file, "COINBOOT_SERVER_IP").and_then(|text| text.parse().ok()).or(server_address);
        if value(file, "RELEASE").or(value(file, "KERNEL")).is_some() {
            report.note(
                &source,
                "RELEASE and KERNEL choose nothing here; a profile names the kernel",
            );
        }
        if file.text.to_lowercase().contains("hostname") {
            report.note(&source, "a node's host name is no longer its address, but its [[node]] name, or rig- and its MAC");
        }
    }
    Ok(server_address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_keep_their_order() {
        let names = |old: [&str; 2]| {
            new_names(&old.map(|name| TextFile::decode(Path::new(name), b"").unwrap()), true)
        };
        assert_eq!(names(["default.env", "miner"]), ["coinboot-default.sh", "coinboot-miner.sh"]);
        assert_eq!(
            names(["miner", "miner-local"]),
            ["coinboot-000-miner.sh", "coinboot-001-miner-local.sh"]
        );
    }

    #[test]
    fn a_file_is_shell_if_it_cannot_be_plain() {
        for (text, shell) in [
            ("POOL=tcp://x?a=1&b=2\nPASS=pa$$ word\n# $(note)", false),
            ("NAME=$(hostname)", true),
            ("URL=\"${POOL}/x\"", true),
            ("ARGS=\"-a \\\n -b\"", true),
        ] {
            let file = TextFile::decode(Path::new("x.env"), text.as_bytes()).unwrap();
            assert_eq!((is_shell(&file, false), is_shell(&file, true)), (shell, true), "{text}");
        }
    }
}
