//! The commands and the API, which users' programs rely on. No change may break such a program.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_tests::help::{PROGRAMS, help, subcommands};
use rigboot_tests::{Data, Site, test_data};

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
        panic!("{difference:?}\nIf this breaks no user's program: cp {now} {committed}");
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
