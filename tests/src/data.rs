//! A test's data directory, and the `rigboot` commands that run on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::command::output_of;
use serde_json::Value;

use crate::{filler, input, outputs_of, program, shared_builds, target_path};

/// The directory stays after the run, so that its logs can be read.
pub struct Data(pub PathBuf);

impl Data {
    /// Makes a directory with the real image and plugins, and builds those if need be.
    pub fn new(name: &str) -> Self {
        let data = Self::empty(name);
        data.link_shared("artifacts");
        data.link_shared("cache/ipxe");
        data
    }

    /// Makes a directory with a filler image and plugins, which a head serves but no guest boots.
    pub fn with_filler(name: &str) -> Self {
        let data = Self::empty(name);
        filler::add_artifacts(&data);
        data
    }

    pub fn empty(name: &str) -> Self {
        let directory = target_path("test-runs").join(name);
        if directory.exists() {
            fs::remove_dir_all(&directory).unwrap();
        }
        fs::create_dir_all(&directory).unwrap();
        Self(directory)
    }

    /// Makes an empty directory in which an image build need not compile iPXE again.
    pub fn for_image_builds(name: &str) -> Self {
        let data = Self::empty(name);
        data.link_shared("cache/ipxe");
        data
    }

    /// Takes a part of the shared builds.
    pub fn link_shared(&self, part: &str) {
        self.link_from(shared_builds(), part);
    }

    /// Hard links are safe, since Rigboot replaces files and never rewrites them.
    pub fn link_from(&self, source: &Self, part: &str) {
        let target = self.path(part);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        output_of(Command::new("cp").arg("-alfT").arg(source.path(part)).arg(target)).unwrap();
    }

    /// Runs a script in this directory. The first command that fails ends it, and the test.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        output_of(
            Command::new("bash").current_dir(&self.0).args(["-euo", "pipefail", "-c", script]),
        )
        .unwrap()
    }

    /// Returns the path of a recipe with this name, and these further lines.
    pub fn recipe(&self, name: &str, rest: &str) -> String {
        self.write(&format!("{name}.toml"), format!("name = '{name}'\nversion = '1'\n{rest}"))
    }

    #[track_caller]
    pub fn build_plugin(&self, name: &str, rest: &str) -> Value {
        self.json(&["plugin", "build", &self.recipe(name, rest)])
    }

    pub fn layout(&self) -> DataDir {
        DataDir::new(&self.0)
    }

    pub fn path(&self, part: impl AsRef<Path>) -> PathBuf {
        self.0.join(part)
    }

    /// Returns the file's path.
    pub fn write(&self, part: &str, contents: impl AsRef<[u8]>) -> String {
        files::replace(self.path(part), 0o644, contents).unwrap();
        self.path(part).display().to_string()
    }

    /// Lets a new SSH key log in to the nodes. Its private half is the file `key`.
    pub fn authorise_new_key(&self) {
        output_of(
            Command::new("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(self.path("key")),
        )
        .unwrap();
        self.write("config/authorized_keys", fs::read(self.path("key.pub")).unwrap());
    }

    pub fn blob_path(&self, blob: &Value) -> PathBuf {
        self.layout().blobs().join(blob["hash"].as_str().unwrap())
    }

    pub fn manifest(&self, kind_and_name: &str) -> Value {
        files::read_json(self.path(format!("artifacts/{kind_and_name}.json"))).unwrap()
    }

    /// Returns the contents of one of the default image's boot loaders.
    pub fn loader(&self, name: &str) -> Vec<u8> {
        fs::read(self.blob_path(&self.manifest("images/default")["loaders"][name])).unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("rigboot"));
        command.env("RIGBOOT_DATA", &self.0).args(arguments);
        command
    }

    /// Returns the output of a command that must succeed.
    #[track_caller]
    pub fn rigboot(&self, arguments: &[&str]) -> String {
        output_of(&mut self.command(arguments)).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.rigboot(&[&["--json"], arguments].concat())).unwrap()
    }

    /// Returns the error message of a command that must fail with status 1.
    #[track_caller]
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let outputs = outputs_of(&mut self.command(arguments));
        assert_eq!(outputs.code, Some(1), "{arguments:?}: {}", outputs.stderr);
        outputs.stderr
    }

    /// Returns the progress messages and warnings of a command that must succeed.
    #[track_caller]
    pub fn messages(&self, arguments: &[&str]) -> String {
        let outputs = outputs_of(&mut self.command(arguments));
        assert_eq!(outputs.code, Some(0), "{arguments:?}: {}", outputs.stderr);
        outputs.stderr
    }

    #[track_caller]
    pub fn set_secret(&self, arguments: &[&str], value: &str) {
        let mut set = self.command(&[&["secret", "set"], arguments].concat());
        output_of(set.stdin(input(value))).unwrap();
    }

    #[track_caller]
    pub fn new_token(&self, arguments: &[&str]) -> String {
        self.rigboot(&[&["token", "create"], arguments].concat()).trim().into()
    }
}
