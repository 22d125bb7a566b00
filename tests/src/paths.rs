//! Where the programs under test, the project's files and the tests' own files are.

use std::path::{Path, PathBuf};

/// Returns `target/debug` or `target/release`, whichever holds the running program.
fn own_profile_directory() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    program.ancestors().skip(1).find(|directory| !directory.ends_with("deps")).unwrap().into()
}

/// Returns a path in Cargo's target directory.
pub fn target_path(name: impl AsRef<std::ffi::OsStr>) -> PathBuf {
    own_profile_directory().with_file_name(name)
}

/// `RIGBOOT_TEST_PROGRAMS` names a directory in `target`, by default the test's own. With
/// `release`, a test that was compiled quickly runs the optimised programs that guests need.
pub fn programs_directory() -> PathBuf {
    std::env::var_os("RIGBOOT_TEST_PROGRAMS").map_or_else(own_profile_directory, target_path)
}

pub fn program(name: &str) -> PathBuf {
    let path = programs_directory().join(name);
    assert!(path.exists(), "{} is not built; run this test with make", path.display());
    path
}

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

pub fn test_data(name: &str) -> String {
    format!("{}/data/{name}", env!("CARGO_MANIFEST_DIR"))
}
