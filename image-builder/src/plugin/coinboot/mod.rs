//! Coinboot's recipes: YAML with a `run` key, and the older scripts around `create_plugin`.

mod root;

use std::path::Path;

use anyhow::{Context, Result};
use rigboot_formats::Name;
use rigboot_formats::text::{MAX_TEXT_BYTES, TextFile};
use serde::Deserialize;

pub use self::root::prelude;
use super::recipe::Recipe;
use crate::exclusions::PathRule;
use crate::pending_build::Programs;

/// The paths that Coinboot leaves out, beyond those that no plugin carries. Caches lie at any
/// depth.
const LEFT_OUT: &str = "/boot /mnt /vagrant /usr/src /usr/include /usr/share/dbus-1/system-services \
    /var/log/* /*/__pycache__ /*/.cache /*/.wget-hsts";

/// A Coinboot recipe. Its other keys do not affect the archive.
#[derive(Deserialize)]
struct CoinbootRecipe {
    archive_name: String,
    version: String,
    #[serde(default)]
    description: Option<String>,
    run: String,
}

pub fn left_out() -> Result<Vec<PathRule>> {
    LEFT_OUT.split_whitespace().map(str::parse).collect()
}

/// Coinboot's names may hold `_` and `.`.
pub fn plugin_name(text: &str) -> Result<Name> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric());
    Vec::from_iter(words.filter(|word| !word.is_empty())).join("-").parse()
}

fn has_extension(file: &TextFile, wanted: &str) -> bool {
    file.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The name that an older recipe gives to `create_plugin finish`.
fn scripted_name(file: &TextFile) -> Option<&str> {
    file.content_lines().find_map(|(_, line)| {
        let mut words =
            line.split_whitespace().skip_while(|word| !word.contains("create_plugin")).skip(1);
        words.next().filter(|word| *word == "finish").and(words.next())
    })
}

pub fn is_recipe(file: &TextFile) -> bool {
    has_extension(file, "yaml")
        || has_extension(file, "yml")
        || (file.text.starts_with("#!") && scripted_name(file).is_some())
}

/// A recipe has seven texts. These limits leave room for any notes that people add.
fn yaml_limits() -> serde_saphyr::Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: 64,
            max_nodes: 10_000,
            max_aliases: 100,
            max_total_scalar_bytes: MAX_TEXT_BYTES as usize,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 10_000 },
    }
}

fn parse(file: &TextFile) -> Result<(Name, CoinbootRecipe)> {
    let document = match scripted_name(file).filter(|_| file.text.starts_with("#!")) {
        Some(name) => {
            // The name often comes from a shell variable, and the file's name then stands in for
            // it.
            let stem = file.path.file_stem().unwrap_or_default().to_string_lossy();
            let archive_name = if name.contains('$') { stem.into() } else { name.into() };
            CoinbootRecipe {
                archive_name,
                version: "0".into(),
                description: None,
                run: file.text.clone(),
            }
        }
        None => {
            serde_saphyr::from_str_with_options(&file.text, yaml_limits()).map_err(|error| {
                let line = error.location().map_or(1, |place| place.line() as usize);
                file.error_on_line(
                    line,
                    format!("not a Coinboot recipe: {}", error.without_snippet()),
                )
            })?
        }
    };
    let name = plugin_name(&document.archive_name)
        .with_context(|| format!("{}: archive_name", file.path.display()))?;
    Ok((name, document))
}

/// Recipes lie beside the sources that they build, and those have YAML files of their own. A linter's
/// settings even have the key `run`.
fn is_meant_as_recipe(file: &TextFile) -> bool {
    let has_key = |key: &str| {
        let mut keys = file.text.lines().filter_map(|line| Some(line.split_once(':')?.0));
        keys.any(|own| own.trim_end().trim_matches(['"', '\'']) == key)
    };
    file.text.starts_with("#!") && scripted_name(file).is_some()
        || has_key("archive_name")
        || (has_key("plugin") && has_key("run"))
}

/// The plugin that a file would build, or `None` if it is no Coinboot recipe.
pub fn describe_recipe(file: &TextFile) -> Option<Result<Name>> {
    let outcome = is_recipe(file).then(|| Ok(parse(file)?.0));
    outcome.filter(|outcome| outcome.is_ok() || is_meant_as_recipe(file))
}

pub fn load(file: &TextFile, programs: &Programs) -> Result<Recipe> {
    let (name, CoinbootRecipe { version, description, run, .. }) = parse(file)?;
    let mut recipe = Recipe {
        name,
        version,
        description: description.unwrap_or_default().trim().into(),
        run: Some(run),
        exclude: left_out()?,
        is_coinboot: true,
        ..Recipe::default()
    };
    root::add_tools(&mut recipe.build_files);
    // Coinboot mounts these folders. They are copied here, so that a build never changes the
    // operator's files.
    let sources = file.path.ancestors().find(|directory| directory.ends_with("plugins/src"));
    for folder in sources
        .into_iter()
        .flat_map(|sources| [sources.to_owned(), sources.with_file_name("cache")])
    {
        if let Some(name) = folder.file_name().filter(|_| folder.is_dir()) {
            recipe.build_files.add_tree(&Path::new("/mnt").join(name), &folder, programs)?;
        }
    }
    Ok(recipe)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_as(name: &str, text: &str) -> Result<(Name, CoinbootRecipe)> {
        parse(&TextFile::decode(Path::new(name), text.as_bytes())?)
    }

    #[test]
    fn a_version_that_looks_like_a_number_stays_text() {
        let text = "\u{feff}plugin: X\r\narchive_name: amdgpu_rocr\r\nversion: 21.50\r\nrun: |\r\n  a\r\n  b\r\n";
        let (name, document) = parse_as("x.yaml", text).unwrap();
        assert_eq!(
            [name.as_str(), &document.version, &document.run],
            ["amdgpu-rocr", "21.50", "a\nb\n"]
        );
    }

    #[test]
    fn an_older_script_is_named_by_its_last_step() {
        let (name, _) = parse_as(
            "x",
            "#!/bin/bash\ncreate_plugin start\nsudo create_plugin.py finish 'eth_miner'",
        )
        .unwrap();
        assert_eq!(name.as_str(), "eth-miner");
    }

    #[test]
    fn yaml_that_nests_or_repeats_without_end_is_refused() {
        let recipe = |notes: &str| format!("archive_name: a\nversion: 1\nrun: b\n{notes}");
        let nested = |depth| format!("notes: {}{}", "[".repeat(depth), "]".repeat(depth));
        let tenfold = |n: usize| format!("n{}: &n{0} [{}]\n", n + 1, format!("*n{n},").repeat(10));
        let aliases = format!("n0: &n0 x\n{}", String::from_iter((0..9).map(tenfold)));
        parse_as("x.yaml", &recipe(&nested(63))).unwrap();
        for notes in [nested(64), nested(100_000), aliases, format!("n: [{}]", "x,".repeat(10_000))]
        {
            let error = parse_as("x.yaml", &recipe(&notes)).err().unwrap().to_string();
            assert!(error.starts_with("x.yaml:") && error.len() < 500, "{error}");
        }
    }

    #[test]
    fn other_programs_yaml_is_no_recipe_and_a_broken_recipe_is_still_one() {
        let describe = |text: &str| {
            let file = TextFile::decode(Path::new("x.yml"), text.as_bytes()).unwrap();
            describe_recipe(&file).map(|outcome| outcome.is_ok())
        };
        for other in [
            "",
            "run:\n  timeout: 5m\nlinters:\n  enable: [govet]",
            "version: 2.1\njobs:\n  a:\n    run: make\n    archive_name: x",
            "{{ range .Values }}",
            "kind: Pod\n---\nkind: Service",
        ] {
            assert_eq!(describe(other), None, "{other}");
        }
        for broken in ["archive_name: a\nrun: [", "plugin: A\narchive-name: a\nversion: 1\nrun: b"]
        {
            assert_eq!(describe(broken), Some(false), "{broken}");
        }
        assert_eq!(describe("{archive_name: a, version: 1, run: b}"), Some(true));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_refusal_names_the_file(text in "((archive_name|version|run|\\[|&a|\\*a)(: | |\n  )[a_é|]{0,2}\n){0,5}") {
            if let Err(error) = parse_as("x.yaml", &text) {
                prop_assert!(error.to_string().starts_with("x.yaml:"));
            }
        }
    }
}
