//! Holds the head's modules to their layers: no import points up a layer, and none closes a cycle.
//!
//! Modules that share a parent must not use each other in a cycle, at any depth. A submodule may use
//! what its parent defines. Code under `#[cfg(test)]` is exempt.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The layers, from the top. A module may use only the modules in later rows.
const LAYERS: &[&[&str]] = &[
    &["serve"],
    &["gc"],
    &["backup", "doctor", "fuzzing"],
    &["net"],
    &["control"],
    &["status"],
    &["booter"],
    &["state"],
    &["store"],
    &["config"],
    &["model"],
    &["clock", "throttle"],
];

/// A path from the crate's root, without the leading `crate`.
type ItemPath = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path that the module's code names, as it is written.
    written: Vec<ItemPath>,
    /// The paths that `use` brings into the module, by their last segment.
    imports: BTreeMap<String, ItemPath>,
    children: BTreeSet<String>,
}

fn is_punct(token: Option<&TokenTree>, wanted: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == wanted)
}

/// Reads a path that may branch as `a::{b, c::d}`, and returns the number of tokens read.
fn read_path(tokens: &[TokenTree], mut prefix: ItemPath, found: &mut Vec<ItemPath>) -> usize {
    match tokens.first() {
        Some(TokenTree::Ident(name)) => {
            prefix.push(name.to_string());
            if is_punct(tokens.get(1), ':') && is_punct(tokens.get(2), ':') {
                return 3 + read_path(&tokens[3..], prefix, found);
            }
            found.push(prefix);
            1
        }
        Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
            let inner = Vec::from_iter(group.stream());
            for branch in inner.split(|token| is_punct(Some(token), ',')) {
                if !branch.is_empty() {
                    read_path(branch, prefix.clone(), found);
                }
            }
            1
        }
        _ => {
            found.push(prefix);
            0
        }
    }
}

impl Module {
    /// Works on tokens, so that it also sees the paths inside macros and attributes.
    fn scan(&mut self, code: TokenStream) {
        let tokens = Vec::from_iter(code);
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            let read = match (first, after.first()) {
                (TokenTree::Group(group), _)
                    if group.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    let ends_item = |token: &TokenTree| match token {
                        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
                        other => is_punct(Some(other), ';'),
                    };
                    after.iter().position(ends_item).unwrap() + 2
                }
                (TokenTree::Group(group), _) => {
                    self.scan(group.stream());
                    1
                }
                (TokenTree::Ident(word), Some(name)) if word == "mod" => {
                    assert!(is_punct(after.get(1), ';'), "give the module {name} a file");
                    self.children.insert(name.to_string());
                    2
                }
                (TokenTree::Ident(word), _) if word == "use" => {
                    let mut paths = Vec::new();
                    let read = read_path(after, Vec::new(), &mut paths);
                    let named =
                        paths.iter().filter_map(|path| Some((path.last()?.clone(), path.clone())));
                    self.imports.extend(named);
                    self.written.extend(paths);
                    1 + read
                }
                (TokenTree::Ident(_), _) => read_path(rest, Vec::new(), &mut self.written),
                _ => 1,
            };
            rest = &rest[read..];
        }
    }
}

struct Crate(BTreeMap<ItemPath, Module>);

impl Crate {
    /// `source_of` returns the code of a module.
    fn read(source_of: impl Fn(&[String]) -> String) -> Self {
        let mut modules = BTreeMap::new();
        let mut unread = vec![ItemPath::new()];
        while let Some(path) = unread.pop() {
            let mut module = Module::default();
            module.scan(source_of(&path).parse().unwrap());
            let children = module.children.iter().map(std::slice::from_ref);
            unread.extend(children.map(|child| [&path, child].concat()));
            modules.insert(path, module);
        }
        Self(modules)
    }

    /// Returns the module that defines what `written` names in `from`, following re-exports.
    fn resolve(&self, from: &[String], written: &[String]) -> ItemPath {
        let module = &self.0[from];
        let Some((first, rest)) = written.split_first() else { return from.into() };
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "super" => self.resolve(&from[..from.len() - 1], rest),
            "self" => self.resolve(from, rest),
            _ if module.children.contains(first) => {
                self.resolve(&[from, std::slice::from_ref(first)].concat(), rest)
            }
            _ => match module.imports.get(first).filter(|import| import[0] != *first) {
                Some(import) => self.resolve(from, &[import, rest].concat()),
                None => from.into(),
            },
        }
    }

    /// Maps each pair of sibling modules, where the first uses the second, to one such use.
    fn uses_between_siblings(&self) -> BTreeMap<(ItemPath, ItemPath), String> {
        let mut uses = BTreeMap::new();
        for (user, module) in &self.0 {
            // A single word is a variable, or else a name that a longer path has imported.
            for written in module.written.iter().filter(|written| written.len() > 1) {
                let used = self.resolve(user, written);
                let shared = user.iter().zip(&used).take_while(|(a, b)| a == b).count();
                if let (Some(from), Some(to)) = (user.get(..=shared), used.get(..=shared)) {
                    let example = format!("{} uses {}", user.join("::"), written.join("::"));
                    uses.entry((from.into(), to.into())).or_insert(example);
                }
            }
        }
        uses
    }

    fn violations(&self) -> Vec<String> {
        let layer = |name: &str| LAYERS.iter().position(|row| row.contains(&name));
        let unplaced =
            self.0[&ItemPath::new()].children.iter().filter(|name| layer(name).is_none());
        let mut violations = Vec::from_iter(unplaced.map(|name| format!("{name} is in no layer")));
        let uses = self.uses_between_siblings();
        for ((from, to), example) in &uses {
            if from.len() == 1 && layer(&from[0]) >= layer(&to[0]) {
                violations.push(format!("{example}, which is not in a lower layer"));
            } else if from.len() > 1 && reaches(&uses, to, from) {
                violations.push(format!("{example}, which is part of a cycle"));
            }
        }
        violations
    }
}

fn reaches(
    uses: &BTreeMap<(ItemPath, ItemPath), String>,
    start: &ItemPath,
    goal: &ItemPath,
) -> bool {
    let mut seen = BTreeSet::from([start]);
    let mut unvisited = vec![start];
    while let Some(module) = unvisited.pop() {
        let used = uses.keys().filter(|(from, _)| from == module).map(|(_, to)| to);
        unvisited.extend(used.filter(|to| seen.insert(to)));
    }
    seen.contains(goal)
}

#[test]
fn the_heads_modules_keep_to_their_layers() {
    let head = Crate::read(|module| {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let path = source.join(if module.is_empty() { "lib".into() } else { module.join("/") });
        let file = if path.is_dir() { path.join("mod.rs") } else { path.with_extension("rs") };
        std::fs::read_to_string(file).unwrap()
    });
    let serve_uses_net = (vec!["serve".to_owned()], vec!["net".to_owned()]);
    assert!(head.uses_between_siblings().contains_key(&serve_uses_net), "no import was found");
    let violations = head.violations();
    assert!(violations.is_empty(), "{violations:#?}\nCONTRIBUTING.md describes the layers.");
}

/// Returns the violations in a small crate, after `code` is added to its `module`.
fn violations_with(module: &str, code: &str) -> Vec<String> {
    let sample = Crate::read(|path| {
        let path = path.join("::");
        let base = match path.as_str() {
            "" => "mod net; mod state; mod clock; mod throttle;",
            "net" => "use crate::state::A;",
            "state" => "mod a; mod b; mod c; pub use a::A;",
            "state::a" => "use super::b::B;",
            "state::b" => "use super::c::C;",
            _ => "",
        };
        format!("{base} {}", if path == module { code } else { "" })
    });
    sample.violations()
}

#[test]
fn an_import_from_above_or_beside_is_found_however_it_is_written() {
    for (module, code) in [
        ("state::c", "use crate::net::Thing;"),
        ("state::c", "use crate::{clock, net::{self, Thing}};"),
        ("state::c", "use super::super::net::*;"),
        ("state", "fn f() { select! { _ = crate::net::call() => {} } }"),
        ("clock", "use crate::throttle::Throttle as Other;"),
    ] {
        let violations = violations_with(module, code);
        assert!(!violations.is_empty(), "{code}");
        assert!(
            violations.iter().all(|text| text.ends_with("not in a lower layer")),
            "{violations:?}"
        );
    }
    assert_eq!(violations_with("", "mod stray;"), ["stray is in no layer"]);
}

#[test]
fn a_cycle_within_a_layer_is_found_even_through_a_re_export() {
    for code in ["use super::a::A;", "use super::A;", "fn f(_: crate::state::A) {}"] {
        assert_eq!(violations_with("state::c", code).len(), 3, "{code}");
    }
}

#[test]
fn imports_from_below_and_imports_in_tests_are_allowed() {
    for code in ["use crate::clock::Now;", "#[cfg(test)] mod tests { use crate::net::Thing; }"] {
        assert_eq!(violations_with("state::c", code), [""; 0]);
    }
}
