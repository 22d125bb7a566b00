//! `rigboot backup` and `rigboot restore`.

use std::fs::File;
use std::io::{BufWriter, IsTerminal};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use rigboot_delivery::files;
use rigboot_server::backup;

use crate::context::Context;

pub fn write(context: &Context, file: &Path) -> Result<()> {
    if file == "-" {
        ensure!(
            !std::io::stdout().is_terminal(),
            "a backup is no text; send it to a file or a pipe"
        );
        return backup::write(&context.data, BufWriter::new(std::io::stdout().lock()));
    }
    let backed_up = [context.data.config(), context.data.artifacts(), context.data.state()];
    let destination = std::path::absolute(file)?;
    ensure!(
        !backed_up.iter().any(|part| destination.starts_with(part)),
        "a backup would hold itself there; choose another place"
    );
    files::replace_with(file, 0o600, |out| backup::write(&context.data, out))?;
    eprintln!("{} holds the head's keys and all secrets; keep it as safe as those", file.display());
    Ok(())
}

pub fn restore(context: &Context, file: &Path) -> Result<()> {
    match file == "-" {
        true => backup::restore(&context.data, std::io::stdin().lock())?,
        false => backup::restore(
            &context.data,
            File::open(file).with_context(|| format!("cannot read {}", file.display()))?,
        )?,
    }
    eprintln!("restored; start the head at its old address, and the running nodes return to it");
    Ok(())
}
