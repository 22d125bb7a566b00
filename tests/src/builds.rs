//! Data directories, and the image and plugins that all of them share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_lab::output_of;
use serde_json::Value;

fn release_directory() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    program.ancestors().skip(1).find(|directory| !directory.ends_with("deps")).unwrap().into()
}

pub fn program(name: &str) -> PathBuf {
    let path = release_directory().join(name);
    assert!(path.exists(), "{} is not built; run the tests with `make test`", path.display());
    path
}

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

pub fn test_data(name: &str) -> String {
    format!("{}/data/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The default image and the built-in plugins. Rigboot's own cache keeps them between runs.
pub fn shared_builds() -> &'static Data {
    static BUILDS: OnceLock<Data> = OnceLock::new();
    BUILDS.get_or_init(|| {
        let data = Data(release_directory().with_file_name("test-builds"));
        data.rigboot(&["image", "build"]);
        data.rigboot(&["plugin", "build", "amdgpu"]);
        data.rigboot(&["plugin", "build", "pog-miner"]);
        data
    })
}

/// Those, and the real `nvidia`, which takes minutes the first time.
pub fn driver_builds() -> &'static Data {
    static BUILDS: OnceLock<Data> = OnceLock::new();
    BUILDS.get_or_init(|| {
        let data = Data(release_directory().with_file_name("test-builds-nvidia"));
        data.borrow("artifacts");
        data.rigboot(&["plugin", "build", "nvidia"]);
        data
    })
}

pub struct Data(pub PathBuf);

impl Data {
    /// A new directory with the shared artifacts. It stays after the run, logs and all.
    pub fn new(name: &str) -> Self {
        let data = Self::empty(name);
        data.borrow("artifacts");
        data
    }

    pub fn empty(name: &str) -> Self {
        let directory = release_directory().with_file_name("test-runs").join(name);
        if directory.exists() {
            fs::remove_dir_all(&directory).unwrap();
        }
        fs::create_dir_all(&directory).unwrap();
        Self(directory)
    }

    /// By hard links, which is safe since Rigboot replaces files and never rewrites them.
    pub fn borrow(&self, part: &str) {
        self.borrow_from(shared_builds(), part);
    }

    pub fn borrow_from(&self, lender: &Self, part: &str) {
        let target = self.path(part);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        output_of(Command::new("cp").arg("-alfT").arg(lender.path(part)).arg(target)).unwrap();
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

    pub fn path(&self, part: impl AsRef<Path>) -> PathBuf {
        self.0.join(part)
    }

    /// Returns the file's path.
    pub fn write(&self, part: &str, contents: impl AsRef<[u8]>) -> String {
        rigboot_delivery::files::replace(self.path(part), 0o644, contents).unwrap();
        self.path(part).display().to_string()
    }

    /// The private half is the file `key`.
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
        self.path("artifacts/blobs").join(blob["hash"].as_str().unwrap())
    }

    pub fn manifest(&self, kind_and_name: &str) -> Value {
        rigboot_delivery::files::read_json(self.path(format!("artifacts/{kind_and_name}.json")))
            .unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("rigboot"));
        command.env("RIGBOOT_DATA", &self.0).args(arguments);
        command
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn rigboot(&self, arguments: &[&str]) -> String {
        output_of(&mut self.command(arguments)).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.rigboot(&[&["--json"], arguments].concat())).unwrap()
    }

    /// The complaint of a command that must fail.
    #[track_caller]
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.code(), Some(1), "{arguments:?}: {complaint}");
        complaint
    }
}
