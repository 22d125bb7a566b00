//! `rigboot import`: takes over a Coinboot site, and reads lists of nodes.

mod dnsmasq;
mod environment;
pub mod inventory;
mod kernel_args;
mod plugins;
mod report;
mod settings;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use report::ImportReport;
pub use report::{ImportItem, ImportOutcome};
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::text::TextFile;
use rigboot_formats::{DataDir, Name};
use rigboot_image_builder::BuildContext;

/// A Coinboot checkout, which is only ever read.
pub struct CoinbootSite {
    top: PathBuf,
    /// The directory with `conf`, `boot` and the active `plugins`.
    server: PathBuf,
    data: DataDir,
}

impl CoinbootSite {
    /// Opens the checkout in `directory` for an import into the data directory `data`.
    pub fn open(directory: &Path, data: impl Into<DataDir>) -> Result<Self> {
        let data: DataDir = data.into();
        let mut top = directory
            .canonicalize()
            .with_context(|| format!("cannot read {}", directory.display()))?;
        let Some(server) = [top.join("server"), top.clone()]
            .into_iter()
            .find(|server| server.join("conf").is_dir())
        else {
            bail!(
                "{} has no server/conf; name the top of a Coinboot checkout",
                directory.display()
            );
        };
        if top == server && top.ends_with("server") {
            top.pop();
        }
        let existing = data.root().ancestors().find_map(|part| part.canonicalize().ok());
        ensure!(
            existing.is_none_or(|data| !data.starts_with(&top)),
            "the data directory lies in {}, which must stay as it is; choose another --data",
            top.display()
        );
        Ok(Self { top, server, data })
    }

    /// Plugins are checked against `image`. `interface` faces the nodes, if it is known.
    /// `check_settings` fails for a `rigboot.toml` that the head would refuse.
    pub fn import(
        &self,
        context: &BuildContext,
        image: &Name,
        interface: Option<&str>,
        check_settings: &dyn Fn(&str) -> Result<()>,
    ) -> Result<Vec<ImportItem>> {
        let mut report = ImportReport::default();
        let server_address = environment::import(self, &mut report)?;
        let fragments = self.texts_in("conf/dnsmasq", &mut report)?;
        let dhcp = dnsmasq::read(&fragments, server_address, interface, &mut report);
        let arguments = match self.server.join("boot/coinboot.ipxe") {
            script if script.exists() => self
                .text(&script, &mut report)
                .map(|script| kernel_args::read(&script, &mut report)),
            _ => None,
        };
        let lock = EditLock::take(&self.data.config())?;
        let path = self.data.settings_file();
        if let Some(text) =
            settings::extended(&path, &dhcp, &arguments.unwrap_or_default(), &mut report)?
        {
            check_settings(&text)?;
            lock.write(&path, 0o644, text.as_bytes())?;
        }
        drop(lock);
        let recipes = plugins::copy_recipes(self, &mut report)?;
        plugins::import(self, &recipes, context, image, &mut report)?;
        Ok(report.into_items())
    }

    fn name_of<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.top).unwrap_or(path)
    }

    /// Lists a directory's files by name, without the hidden files that Coinboot does not serve.
    fn files_in(&self, directory: &str) -> Result<Vec<PathBuf>> {
        let directory = self.server.join(directory);
        let entries = match fs::read_dir(&directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", directory.display()))?,
        };
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| {
            !path.is_dir()
                && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
        });
        paths.sort();
        Ok(paths)
    }

    /// Reads a text file. A file that cannot be read is reported, and does not stop the import.
    fn text(&self, path: &Path, report: &mut ImportReport) -> Option<TextFile> {
        let name = self.name_of(path);
        let file = TextFile::read(path)
            .inspect_err(|error| report.left(name.display(), format!("{error:#}")));
        Some(TextFile { path: name.into(), ..file.ok()? })
    }

    fn texts_in(&self, directory: &str, report: &mut ImportReport) -> Result<Vec<TextFile>> {
        Ok(self.files_in(directory)?.iter().filter_map(|path| self.text(path, report)).collect())
    }

    /// Writes a file under `config/`, unless the operator has a different one there. Returns
    /// whether the file now has these contents.
    fn place(
        &self,
        target: &Path,
        mode: u32,
        contents: &[u8],
        source: &Path,
        report: &mut ImportReport,
    ) -> Result<bool> {
        let lock = EditLock::take(&self.data.config())?;
        let path = self.data.config().join(target);
        match fs::read(&path) {
            Ok(present) if present != contents => {
                let why = format!(
                    "config/{} exists and differs; delete it to import this again",
                    target.display()
                );
                report.left(source.display(), why);
                return Ok(false);
            }
            Ok(_) => {}
            Err(_) => lock.write(&path, mode, contents)?,
        }
        Ok(true)
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
