//! The file `config/authorized_keys`, which says who may log in to the nodes.

use anyhow::{Result, ensure};
use rigboot_formats::text::TextFile;

/// Returns the file's keys, each as its whole line.
pub fn parse(file: &TextFile) -> Result<Vec<String>> {
    let check = |(number, line): (usize, &str)| {
        // Only the line's shape is checked, since options may come before the key, and sshd knows
        // more key types than any library does.
        let words = Vec::from_iter(line.split_whitespace());
        let has_key = words.windows(2).any(|pair| {
            ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| pair[0].starts_with(kind))
                && pair[1].starts_with("AAAA")
        });
        ensure!(
            has_key,
            file.error_on_line(number, "not an SSH public key; paste the one line of a *.pub file")
        );
        Ok(line.to_owned())
    };
    file.content_lines().map(check).collect()
}
