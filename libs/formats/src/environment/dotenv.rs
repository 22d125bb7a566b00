//! The operator's `*.env` files, whose values may use variables as they do for Compose.
//!
//! Compose replaces a variable that is not set with nothing, and so cuts a password at its `$`.
//! Here such a `$` stays, with a warning.

use std::collections::HashSet;

use anyhow::Result;

use super::{
    Assignment, Content, MAX_ENVIRONMENT_BYTES, assignments, is_variable_name, shell_quoted,
};
use crate::text::TextFile;

/// Every node sets these before it reads the first file.
const BUILT_IN: [&str; 3] = ["PATH", "RIGBOOT_GROUP", "RIGBOOT_NODE"];
/// These differ between a node's users or shells. After a `$` they are no part of a password.
const OF_A_LOGIN: [&str; 5] = ["HOME", "HOSTNAME", "PWD", "UID", "USER"];
const MAX_NESTING: usize = 8;
const KEEP_AS_WRITTEN: &str = "to keep the text as it is written, put the value in single quotes";

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    Variable(String),
    /// This is `${NAME:-word}` or `${NAME:+word}`, with or without the colon.
    Choice {
        name: String,
        operator: &'static str,
        word: Vec<Part>,
    },
}

#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    parts: Vec<Part>,
}

/// A line with a fault keeps its value as it is written.
#[derive(Default)]
pub struct Dotenv {
    pub variables: Vec<Variable>,
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

impl Dotenv {
    /// `is_set` says whether an earlier file sets a variable.
    pub fn parse(file: &TextFile, is_set: impl Fn(&str) -> bool) -> Result<Self> {
        let mut all = Self::default();
        let mut own_names = HashSet::new();
        for Assignment { line, name, value, quote } in assignments(file)? {
            // A message never shows the value, which may be a password.
            let message = |text| file.error_on_line(line, format!("{name}: {text}")).to_string();
            own_names.insert(name.clone());
            let is_set =
                |name: &str| BUILT_IN.contains(&name) || own_names.contains(name) || is_set(name);
            let mut reader =
                ValueReader { rest: &value, quote, is_set: &is_set, keeps_dollar: false };
            let parts = reader.parts(0).unwrap_or_else(|fault| {
                all.faults.push(message(fault));
                vec![Part::Text(value.clone())]
            });
            let doubt = reader.keeps_dollar.then_some(
                "a `$` here stays as it is written; if that is meant, use single quotes",
            );
            let doubt = doubt.or_else(|| doubt_about_quotes(&name, &value, quote));
            all.warnings.extend(doubt.map(|text| message(text.into())));
            all.variables.push(Variable { parts: without_empty_entry(&name, parts), name });
        }
        Ok(all)
    }

    /// Returns the file as a node takes it. The node's Bash evaluates the values that use variables,
    /// since only the node knows what its plugins and scripts have set.
    pub fn contents(&self) -> Vec<Content> {
        let mut contents = vec![Content::Literal(Vec::new())];
        for Variable { name, parts } in &self.variables {
            let line = || format!("{name}={}\n", for_shell(parts));
            match (literal(parts), contents.last_mut()) {
                (Some(value), Some(Content::Literal(pairs))) => pairs.push((name.clone(), value)),
                (Some(value), _) => contents.push(Content::Literal(vec![(name.clone(), value)])),
                (None, Some(Content::Shell(script))) => *script += &line(),
                (None, _) => contents.push(Content::Shell(line())),
            }
        }
        contents
    }
}

impl Variable {
    /// Returns the value, given the variables before it. One that is too large is cut.
    pub fn evaluate<'a>(&self, value_of: &dyn Fn(&str) -> Option<&'a str>) -> String {
        let mut value = String::new();
        expand(&self.parts, value_of, &mut value);
        value
    }
}

fn doubt_about_quotes(name: &str, value: &str, quote: Option<char>) -> Option<&'static str> {
    match quote {
        Some('\'') if value.replace("${", "$").contains(&format!("${name}")) => {
            Some("in single quotes its own name is text; to extend it, use double quotes")
        }
        Some(quote) if value.replace(&format!("\\{quote}"), "").contains(quote) => {
            Some("only the outer quotes are removed; put the other kind of quotes around the value")
        }
        None if value.matches('`').count() > 1 => {
            Some("backticks stay; to run a command, name the file *.sh")
        }
        _ => None,
    }
}

struct ValueReader<'a> {
    rest: &'a str,
    quote: Option<char>,
    is_set: &'a dyn Fn(&str) -> bool,
    keeps_dollar: bool,
}

impl ValueReader<'_> {
    /// Reads to the end of the value or, inside `depth` braces, to the closing one.
    fn parts(&mut self, depth: usize) -> Result<Vec<Part>, String> {
        if depth > MAX_NESTING {
            return Err(format!("braces may nest {MAX_NESTING} deep"));
        }
        let mut parts = Vec::new();
        while let Some(character) = self.next() {
            let part = match character {
                '}' if depth > 0 => return Ok(parts),
                '$' if self.quote != Some('\'') => self.after_dollar(depth)?,
                '\\' if self.quote.is_some() => Part::Text(self.after_backslash()?.into()),
                // Some readers take this for an escape, and others do not.
                '\\' if self.skip("$") => {
                    self.keeps_dollar = true;
                    Part::Text("\\$".into())
                }
                _ => Part::Text(character.into()),
            };
            match (parts.last_mut(), part) {
                (Some(Part::Text(text)), Part::Text(more)) => *text += &more,
                (_, part) => parts.push(part),
            }
        }
        if depth > 0 { Err(format!("a brace is not closed; {KEEP_AS_WRITTEN}")) } else { Ok(parts) }
    }

    fn next(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let next = characters.next();
        self.rest = characters.as_str();
        next
    }

    fn skip(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn after_backslash(&mut self) -> Result<char, String> {
        match (self.quote, self.rest.chars().next()) {
            (Some('"'), Some(escaped @ ('"' | '$'))) => {
                self.next();
                Ok(escaped)
            }
            (Some('"'), None | Some('\\' | 'a' | 'b' | 'f' | 'n' | 'r' | 't' | 'v' | '0')) => {
                Err(format!(
                    "a backslash here may be an escape or itself; {KEEP_AS_WRITTEN}, and for a newline or a tab use a *.sh file"
                ))
            }
            (Some('\''), Some('\'')) => {
                Err("a backslash before a quote may be an escape or itself; use double quotes"
                    .into())
            }
            _ => Ok('\\'),
        }
    }

    fn after_dollar(&mut self, depth: usize) -> Result<Part, String> {
        let has_braces = self.rest.starts_with('{') && self.rest.contains('}');
        let start = &self.rest[usize::from(has_braces)..];
        let length = start.find(|next: char| !next.is_ascii_alphanumeric() && next != '_');
        let (name, after) = start.split_at(length.unwrap_or(start.len()));
        let is_meant = has_braces || (self.is_set)(name) || OF_A_LOGIN.contains(&name);
        if !(is_variable_name(name) && is_meant) {
            self.keeps_dollar |= is_variable_name(name) || self.rest.starts_with(['$', '(', '{']);
            return Ok(Part::Text(if self.skip("$") { "$$" } else { "$" }.into()));
        }
        self.rest = after;
        if has_braces && !self.skip("}") {
            let operator = [":-", ":+", "-", "+"].into_iter().find(|own| self.skip(own));
            let operator = operator.ok_or_else(|| {
                format!("only `:-`, `-`, `:+` and `+` may follow a name in braces; use a *.sh file, or {KEEP_AS_WRITTEN}")
            })?;
            // Inside `${NAME:+...}` the variable is set.
            let (outer, is_tested) = (self.is_set, operator.ends_with('+'));
            let is_set = |other: &str| (is_tested && other == name) || outer(other);
            let mut inner = ValueReader { is_set: &is_set, ..*self };
            let word = inner.parts(depth + 1)?;
            self.keeps_dollar = inner.keeps_dollar;
            self.rest = &self.rest[self.rest.len() - inner.rest.len()..];
            return Ok(Part::Choice { name: name.into(), operator, word });
        }
        if !(self.is_set)(name) {
            return Err(format!(
                "no earlier line sets {name}; set it, or write ${{{name}:-}} if a script or a plugin sets it, or {KEEP_AS_WRITTEN}"
            ));
        }
        Ok(Part::Variable(name.into()))
    }
}

/// A search path that extends an empty one gets no colon at its edge. An empty entry would stand
/// for the working directory.
fn without_empty_entry(own_name: &str, mut parts: Vec<Part>) -> Vec<Part> {
    let own = Part::Variable(own_name.into());
    let Some(at) = parts.iter().position(|part| *part == own) else { return parts };
    let colon = Part::Text(":".into());
    let (before, after) = parts.split_at_mut(at);
    let word = match (before.last_mut(), after.get_mut(1)) {
        (Some(Part::Text(text)), _) if text.ends_with(':') => {
            text.pop();
            vec![colon, own]
        }
        (None, Some(Part::Text(text))) if text.starts_with(':') => {
            text.remove(0);
            vec![own, colon]
        }
        _ => return parts,
    };
    parts[at] = Part::Choice { name: own_name.into(), operator: ":+", word };
    parts
}

fn literal(parts: &[Part]) -> Option<String> {
    match parts {
        [] => Some(String::new()),
        [Part::Text(text)] => Some(text.clone()),
        _ => None,
    }
}

fn for_shell(parts: &[Part]) -> String {
    let word = |part: &Part| match part {
        Part::Text(text) => shell_quoted(text),
        Part::Variable(name) => format!("${{{name}}}"),
        Part::Choice { name, operator, word } => {
            format!("${{{name}{operator}{}}}", for_shell(word))
        }
    };
    parts.iter().map(word).collect()
}

fn expand<'a>(parts: &[Part], value_of: &dyn Fn(&str) -> Option<&'a str>, out: &mut String) {
    for part in parts {
        match part {
            _ if out.len() > MAX_ENVIRONMENT_BYTES => return,
            Part::Text(text) => *out += text,
            Part::Variable(name) => *out += value_of(name).unwrap_or_default(),
            Part::Choice { name, operator, word } => {
                let value = value_of(name).filter(|own| !own.is_empty() || operator.len() == 1);
                match (value, operator.ends_with('+')) {
                    (Some(_), true) | (None, false) => expand(word, value_of, out),
                    (value, _) => *out += value.unwrap_or_default(),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;
    use crate::command::output_of;

    const EARLIER: [(&str, &str); 3] = [("PATH", "/usr/bin"), ("POOL", "a b*"), ("EMPTY", "")];

    fn earlier(name: &str) -> Option<&'static str> {
        EARLIER.iter().find(|own| own.0 == name).map(|own| own.1)
    }

    fn parse(text: &str) -> Result<Dotenv> {
        let file = TextFile::decode("site.env".as_ref(), text.as_bytes())?;
        Dotenv::parse(&file, |name| earlier(name).is_some())
    }

    /// Returns the first variable's value, on which the head and Bash must agree.
    fn value_of(file: &Dotenv) -> String {
        let Variable { name, parts } = &file.variables[0];
        let script = format!("{name}={}; printf %s \"${name}\"", for_shell(parts));
        let mut bash = Command::new("/bin/bash");
        let value = output_of(bash.env_clear().envs(EARLIER).args(["-c", &script])).unwrap();
        assert_eq!(file.variables[0].evaluate(&earlier), value);
        value
    }

    #[test]
    fn a_value_extends_its_own_variable_and_uses_earlier_ones() {
        for (text, value) in [
            ("PATH=/usr/local/cuda/bin:$PATH", "/usr/local/cuda/bin:/usr/bin"),
            ("export PATH=\"${PATH}:/opt/bin\" # tools", "/usr/bin:/opt/bin"),
            ("PATH=/cuda${PATH:+:${PATH}}", "/cuda:/usr/bin"),
            ("LIBS=/cuda/lib:$LIBS", "/cuda/lib"),
            ("LIBS=$LIBS:/cuda/lib", "/cuda/lib"),
            ("A=~/$POOL/${POOL}x", "~/a b*/a b*x"),
            ("A=${NO:-it's ${EMPTY:-1}${EMPTY-2}}${NO:+$NO}", "it's 1"),
            (r#"A="{\"cost\": \"\$POOL\d\"}""#, r#"{"cost": "$POOL\d"}"#),
            (r"A='$POOL ${NO} \n'", r"$POOL ${NO} \n"),
            (r"A=a\nb$", r"a\nb$"),
        ] {
            let file = parse(text).unwrap();
            assert_eq!(value_of(&file), value, "{text}");
            assert_eq!((file.faults.len(), file.warnings.len()), (0, 0), "{text}");
        }
    }

    #[test]
    fn a_password_stays_whole_and_its_line_is_named() {
        for value in
            ["pa$$word", "pa$$POOL", "$2y$10$N9qo8u", "ab$cd", "a${b", "$(id)", "`id`", r"a\$POOL"]
        {
            let file = parse(&format!("\nPASS={value}")).unwrap();
            assert_eq!(file.contents(), [Content::Literal(vec![("PASS".into(), value.into())])]);
            assert!(file.faults.is_empty() && file.warnings[0].starts_with("site.env:2: PASS: "));
        }
    }

    #[test]
    fn quotes_that_may_not_mean_what_they_seem_to_get_a_warning() {
        for (text, value, warning) in [
            ("PATH='/x:${PATH}'", "/x:${PATH}", "use double quotes"),
            (r#"A="x" -y="z""#, r#"x" -y="z"#, "only the outer quotes"),
        ] {
            let file = parse(text).unwrap();
            assert_eq!(value_of(&file), value);
            assert!(file.warnings[0].contains(warning));
        }
    }

    #[test]
    fn what_compose_reads_otherwise_is_a_fault_of_its_line() {
        let deep = format!("{}{}", "${A:-".repeat(20), "}".repeat(20));
        for (value, cause) in [
            ("${NO}/x", "no earlier line sets NO"),
            ("$HOME/bin", "no earlier line sets HOME"),
            ("${POOL:?missing}", "may follow a name"),
            ("${NO:-${POOL}", "not closed"),
            (r#""a\nb""#, "may be an escape"),
            (r"'Let\'s'", "may be an escape"),
            (&deep, "may nest"),
        ] {
            let file = parse(&format!("\nA={value}")).unwrap();
            let fault = &file.faults[0];
            assert!(fault.starts_with("site.env:2: A: ") && fault.contains(cause), "{fault}");
            assert_eq!(value_of(&file), value.trim_matches(['"', '\'']));
        }
    }

    #[test]
    fn only_the_lines_that_use_variables_go_through_bash() {
        let pair = |name: &str| Content::Literal(vec![(name.into(), "1".into())]);
        let expected = [pair("A"), Content::Shell("B=${A}\nC=${B}'x'\n".into()), pair("UID")];
        assert_eq!(parse("A=1\nB=$A\nC=${B}x\nUID=1").unwrap().contents(), expected);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_head_and_bash_agree_on_any_value(
            value in r#"(\$|\$\{|\}|:|-|\+|POOL|EMPTY|A|é| |'|"|\\|`|~|\(|\$\{A:-|\$\{POOL\+){0,9}"#
        ) {
            if let Ok(file) = parse(&format!("A={value}")) {
                value_of(&file);
            }
        }
    }
}
