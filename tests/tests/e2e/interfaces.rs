//! What programs may be written against. A change here must break none of them.

use std::process::Command;

use rigboot_lab::output_of;
use rigboot_tests::{Data, Site, program, test_data};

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

fn all_help(words: &[&str]) -> String {
    let own = help(words);
    let below = subcommands(&own).into_iter().map(|name| all_help(&[words, &[name]].concat()));
    format!("==== {}\n{own}\n{}", words.join(" "), below.collect::<String>())
}

#[track_caller]
fn assert_committed(name: &str, now: &str) {
    let committed = test_data(&format!("interfaces/{name}"));
    let now = Data::empty(&format!("interfaces-{name}")).write(name, now);
    if let Err(difference) = output_of(Command::new("diff").args(["-uN", &committed, &now])) {
        panic!("{difference}\nIf this breaks no user's program: cp {now} {committed}");
    }
}

#[test]
fn the_commands_and_their_flags_are_as_committed() {
    assert_committed("help.txt", &PROGRAMS.map(|name| all_help(&[name])).concat());
}

#[test]
fn the_openapi_document_is_as_committed() {
    let mut site = Site::new(Data::empty("interfaces"), "allow_other_dhcp = true");
    site.start_head();
    let fetch =
        "cd state; curl -sSf --noproxy '*' --unix-socket api.sock http://head/api/v1/openapi.json";
    let mut document: serde_json::Value = serde_json::from_str(&site.data.shell(fetch)).unwrap();
    document["info"]["version"].take();
    assert_committed("openapi.json", &format!("{document:#}\n"));
}
