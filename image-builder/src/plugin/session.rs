//! Runs a recipe in its container.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{Plugin, PluginManifest};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, dpkg};
use rigboot_plugins::records;

use super::coinboot;
use super::difference::{self, Snapshot};
use super::recipe::{Pack, Recipe};
use crate::build_context::{BuildContext, ScratchDir};
use crate::container::Container;
use crate::engine::Engine;
use crate::files::{Files, UNPACK_ARGUMENTS};
use crate::tool::{self, OutputTail, Tool};

/// This directory comes first in the container's `PATH`.
pub const TOOLS: &str = "tmp/rigboot/bin";
const SCRIPT: &str = "tmp/rigboot/recipe";
const FACTS: &str = "/tmp/rigboot/facts";

/// This `uname` reports the image's kernel. Without it, installers build modules for the kernel of
/// the building machine.
const UNAME: &str = r#"#!/bin/bash
said=$(/usr/bin/uname "$@") && echo "${said/"$(/usr/bin/uname -r)"/$KERNEL_RELEASE}"
"#;

const DOWNLOADS: &str = r#"for package in /tmp/*.deb; do
    [ ! -e "$package" ] || { dpkg-deb --field "$package" Package Version Architecture; echo; }
done"#;

pub struct RecipeSession<'a> {
    pub recipe: &'a Recipe,
    pub image: &'a Image,
    pub dependencies: &'a [Plugin],
    pub context: &'a BuildContext,
    pub scratch: &'a ScratchDir,
}

impl RecipeSession<'_> {
    pub async fn shell(&self) -> Result<()> {
        self.in_container(async |container, _| {
            self.place(&self.recipe.files, self.recipe.top(), container).await?;
            self.context.say(format!("the recipe is /{SCRIPT}; `exit` throws this container away"));
            container.interact(&["bash", "-c", &self.with_prelude("exec bash")]).await
        })
        .await
    }

    /// Adds what the recipe did to `manifest`, and returns a tar of its files.
    pub async fn run(&self, manifest: &mut PluginManifest) -> Result<PathBuf> {
        let recipe = self.recipe;
        let top = self.recipe.top();
        let rules = difference::rules(&recipe.exclude)?;
        self.in_container(async |container, image_records| {
            let before = Snapshot::take(container, top, &rules).await?;
            let status_before = status(container).await?;
            self.place(&recipe.files, top, container).await?;
            self.run_script(container).await?;

            let after = Snapshot::take(container, top, &rules).await?;
            let installed = status(container).await?.changes_since(&status_before);
            let downloaded = dpkg::Status::parse(&text(container, DOWNLOADS).await?);
            manifest.info.packages =
                downloaded.versions().into_iter().chain(installed.versions()).collect();
            manifest.deletions.extend(after.deletions_since(&before)?);
            if recipe.pack == Pack::Changes {
                manifest.dpkg = installed;
            }
            let texts = optional_files(container, top, records::PATHS).await?;
            let found = records::PATHS.into_iter().map(String::from).zip(texts).collect();
            // The changes include the records of the plugin's dependencies, since its files may
            // belong to their users.
            let unchanged =
                if recipe.pack == Pack::Changes { image_records } else { records::Files::new() };
            manifest.records = records::changes(&unchanged, &found);
            read_facts(container, manifest).await?;
            after.pack_changes(&before, container, top, self.scratch).await
        })
        .await
    }

    fn with_prelude(&self, command: &str) -> String {
        let prelude = self.recipe.is_coinboot.then(|| coinboot::prelude(&self.recipe.all_scripts));
        prelude.unwrap_or_default() + command
    }

    async fn run_script(&self, container: &Container) -> Result<()> {
        self.context.say("running the recipe");
        let watch = |chunk: &[u8], tail: &mut OutputTail| {
            for step in
                String::from_utf8_lossy(chunk).lines().filter_map(|line| line.strip_prefix("==> "))
            {
                self.context.say(format!("  {}", printable(step, 200)));
            }
            tail.push(chunk);
            Ok(())
        };
        // The script runs from a file, so that a command which reads its input cannot swallow the
        // script.
        let options = if self.recipe.is_coinboot { "-e" } else { "-euo pipefail" };
        let command = self.with_prelude(&format!("exec bash {options} /{SCRIPT} 2>&1"));
        container.exec(&["bash", "-c", &command], watch).await.context("the recipe failed")
    }

    async fn place(&self, files: &Files, top: &Path, container: &Container) -> Result<()> {
        let tar = self.scratch.join("rigboot-files.tar");
        files.write_tar(File::create(&tar)?)?;
        container.upload(&[&tar]).await?;
        let directory = format!("--directory={}", top.display());
        let command =
            [&["tar", "--file=/tmp/rigboot-files.tar", &directory], &UNPACK_ARGUMENTS[..]].concat();
        container.output(&command).await.map(drop)
    }

    /// `work` also gets the image's own records.
    async fn in_container<T>(
        &self,
        work: impl AsyncFnOnce(&Container, records::Files) -> Result<T>,
    ) -> Result<T> {
        let engine = Engine::connect().await?;
        let root_tar = self.scratch.join("root.tar");
        let image_records = self.write_root(&root_tar)?;
        let mut own = Files::default();
        own.add_script(SCRIPT, self.recipe.run.as_deref().unwrap_or_default());
        own.add_script(&format!("{TOOLS}/uname"), UNAME);
        own.add_script(&format!("{TOOLS}/add-modules"), include_str!("add-modules.sh"));
        // Each data directory uses one image name. Its builds run one at a time, so killed builds
        // leave at most one image behind.
        let name = format!(
            "localhost/rigboot-build:{}",
            Hash::of(self.context.data.cache().as_os_str().as_encoded_bytes()).short()
        );
        engine.remove(&name).await;
        engine.import(&name, &root_tar).await?;
        let prepared = async |container: &Container| {
            for files in [&own, &self.recipe.build_files] {
                self.place(files, Path::new("/"), container).await?;
            }
            text(
                container,
                &format!("mkdir -p {FACTS} {} && ldconfig", self.recipe.top().display()),
            )
            .await?;
            work(container, image_records).await
        };
        let result = engine.with_container(&name, self.environment(), prepared).await;
        engine.remove(&name).await;
        result
    }

    fn write_root(&self, out: &Path) -> Result<records::Files> {
        let Self { image, context, .. } = self;
        ensure!(
            nix::unistd::geteuid().is_root(),
            "a recipe with `run` needs root; run this with sudo"
        );
        tool::require(&[("unsquashfs", "squashfs-tools")])?;
        context.say(format!("making a container from image {}", image.name));
        let tree = self.scratch.join("root");
        Tool::new("unsquashfs")
            .args(["-quiet", "-no-progress", "-dest"])
            .args([&tree, &context.artifacts.blob_path(image.root.hash)])
            .run()?;
        let image_records = records::read(&tree)?;
        for Plugin { info, archive } in self.dependencies {
            (context.artifacts.verify(*archive))
                .and_then(|()| {
                    rigboot_plugins::apply(
                        BufReader::new(context.artifacts.open(*archive)?),
                        info,
                        &tree,
                    )
                })
                .with_context(|| format!("its dependency {}", info.name))?;
        }
        // Podman cannot mount its own resolver settings over a dangling link.
        let _ = fs::remove_file(tree.join("etc/resolv.conf"));
        Tool::new("tar")
            .args(["--create", "--xattrs", "--numeric-owner", "--file"])
            .args([out, Path::new("-C"), &tree, Path::new(".")])
            .run()?;
        Ok(image_records)
    }

    fn environment(&self) -> Vec<String> {
        let mut environment = vec![
            format!("PATH=/{TOOLS}:{}", tool::PATH),
            format!("KERNEL_RELEASE={}", self.image.kernel_release),
            format!("FACTS={FACTS}"),
        ];
        if self.recipe.pack == Pack::Destdir {
            environment.push(format!("DESTDIR={}", self.recipe.top().display()));
        }
        environment
            .extend(tool::script_environment().map(|(name, value)| format!("{name}={value}")));
        let parameters = self.recipe.parameters.iter();
        environment.extend(
            parameters.map(|(name, value)| format!("PARAMETER_{}={value}", name.to_uppercase())),
        );
        environment
    }
}

async fn text(container: &Container, script: &str) -> Result<String> {
    Ok(String::from_utf8_lossy(&container.output(&["sh", "-c", script]).await?).into_owned())
}

/// A file that does not exist reads as empty.
async fn optional_files<const N: usize>(
    container: &Container,
    directory: &Path,
    names: [&str; N],
) -> Result<[String; N]> {
    let each = r#"[ ! -e "$name" ] || cat "$name"; printf '\0'"#;
    let all = text(
        container,
        &format!("cd {} && for name in {}; do {each}; done", directory.display(), names.join(" ")),
    )
    .await?;
    let mut texts = all.split('\0');
    Ok(names.map(|_| texts.next().unwrap_or_default().into()))
}

async fn status(container: &Container) -> Result<dpkg::Status> {
    Ok(dpkg::Status::parse(&text(container, &format!("cat /{}", dpkg::STATUS_PATH)).await?))
}

/// Reads the facts that a recipe learns only as it runs.
async fn read_facts(container: &Container, manifest: &mut PluginManifest) -> Result<()> {
    let [version, supports] =
        optional_files(container, Path::new(FACTS), ["version", "supports"]).await?;
    if let Some(version) = version.split_whitespace().next() {
        manifest.info.version = version.into();
    }
    manifest.info.supports = supports
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_>>()
        .context("$FACTS/supports")?;
    Ok(())
}
