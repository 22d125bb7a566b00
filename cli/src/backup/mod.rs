//! `rigboot backup`, `rigboot restore` and `rigboot repair`.

mod destination;
mod encryption;

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use rigboot_server::backup::{self, IfDamaged, Volumes, repair};

use self::destination::Destination;
use crate::context::Context;

#[derive(clap::Args)]
pub struct BackupOptions {
    /// `-` is the standard output
    file: PathBuf,
    /// Encrypt the backup to this public key, as `age-keygen` prints it; may be repeated
    #[arg(short, long, value_name = "KEY")]
    recipient: Vec<String>,
    /// Encrypt the backup to the public keys in this file, one on each line; may be repeated
    #[arg(short = 'R', long, value_name = "FILE")]
    recipients_file: Vec<PathBuf>,
    /// Leave the volumes out; `restore` then lists those to create again
    #[arg(long)]
    no_volumes: bool,
    /// Write the backup even if files of releases, builds or volumes are missing or damaged
    #[arg(long)]
    allow_damaged: bool,
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    /// `-` is the standard input
    file: PathBuf,
    /// Decrypt the backup with the secret key in this file, as `age-keygen` writes it
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("way").required(true).multiple(true))]
pub struct RepairOptions {
    /// Take what is lost from this backup, and keep all else; `-` is the standard input
    #[arg(long, value_name = "BACKUP", group = "way", conflicts_with_all = ["new_keys", "new_database"])]
    from: Option<PathBuf>,
    /// Decrypt the backup with the secret key in this file, as `age-keygen` writes it
    #[arg(short, long, value_name = "FILE", requires = "from")]
    identity: Option<PathBuf>,
    /// Replace lost keys with new ones, and sign the releases again; running nodes then need a reboot
    #[arg(long, group = "way")]
    new_keys: bool,
    /// Replace a lost database with an empty one, which has no nodes, secrets, tokens or releases
    #[arg(long, group = "way")]
    new_database: bool,
}

pub fn write(context: &Context, options: &BackupOptions) -> Result<()> {
    let BackupOptions { file, recipient, recipients_file, no_volumes, allow_damaged } = options;
    let if_damaged = if *allow_damaged { IfDamaged::Warn } else { IfDamaged::Refuse };
    let volumes = if *no_volumes { Volumes::LeftOut } else { Volumes::Included };
    let encryptor = encryption::encryptor(recipient, recipients_file)?;
    let is_encrypted = encryptor.is_some();
    let write_to = |out: &mut dyn Write| match encryptor {
        Some(encryptor) => {
            let mut encrypted = encryptor.wrap_output(out)?;
            backup::write(&context.data, volumes, if_damaged, &mut encrypted)?;
            Ok(encrypted.finish()?.flush()?)
        }
        None => backup::write(&context.data, volumes, if_damaged, out),
    };
    Destination::open(file, &context.data, is_encrypted)?.write(write_to)?;
    if !is_encrypted && file != "-" {
        eprintln!(
            "{} holds the head's keys and all secrets; keep it as safe as those, or give --recipient",
            file.display()
        );
    }
    Ok(())
}

fn open_backup(file: &Path, identity: Option<&Path>) -> Result<Box<dyn Read>> {
    let input: Box<dyn Read> = if file == "-" {
        Box::new(std::io::stdin().lock())
    } else {
        Box::new(File::open(file).with_context(|| format!("cannot read {}", file.display()))?)
    };
    encryption::decrypted(BufReader::new(input), identity)
}

pub fn restore(
    context: &Context,
    RestoreOptions { file, identity }: &RestoreOptions,
) -> Result<()> {
    backup::restore(&context.data, open_backup(file, identity.as_deref())?)?;
    eprintln!("restored; start the head at its old address, and the running nodes return to it");
    Ok(())
}

pub fn repair(context: &Context, options: &RepairOptions) -> Result<()> {
    match &options.from {
        Some(file) => {
            repair::from_backup(&context.data, open_backup(file, options.identity.as_deref())?)
        }
        None => {
            let anew = repair::Anew { keys: options.new_keys, database: options.new_database };
            repair::without_backup(&context.data, anew)
        }
    }
}
