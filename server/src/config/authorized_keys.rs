//! The file `config/authorized_keys`, which says who may log in to the nodes.

use anyhow::{Result, ensure};
use rigboot_formats::text::TextFile;

use super::Findings;

const REMEDY: &str = "paste the one line of a *.pub file";

/// Returns the file's keys, each as its whole line.
pub fn parse(file: &TextFile, findings: &mut Findings) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for (number, line) in file.content_lines() {
        // Options may come before a key, and a comment after it.
        let words = Vec::from_iter(line.split_whitespace());
        let keys = Vec::from_iter(words.windows(2).filter(|pair| {
            ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| pair[0].contains(kind))
                && pair[1].starts_with("AAAA")
        }));
        let fault = match keys.as_slice() {
            [key] if ssh_key::PublicKey::from_openssh(&key.join(" ")).is_ok() => None,
            [_] => Some(format!("this key is cut short or damaged; {REMEDY}")),
            _ => Some(format!("this line holds {} keys; give each a line of its own", keys.len())),
        };
        ensure!(
            !keys.is_empty(),
            file.error_on_line(number, format!("not an SSH public key; {REMEDY}"))
        );
        // The line stays, since sshd may take its first key, or know a type that the library lacks.
        findings.faults.extend(fault.map(|why| file.error_on_line(number, why).to_string()));
        lines.push(line.to_owned());
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";

    fn faults(text: &str) -> Result<Vec<String>> {
        let mut findings = Findings::default();
        parse(&TextFile::decode("keys".as_ref(), text.as_bytes())?, &mut findings)?;
        Ok(findings.faults)
    }

    #[test]
    fn options_and_comments_pass_and_joined_keys_do_not() {
        let sound =
            format!("\u{feff}# me\r\n{KEY}\r\ncommand=\"echo a b\",restrict\t{KEY} my #1 é\n");
        assert_eq!(faults(&sound).unwrap(), [""; 0]);
        for joint in ["", " ", " me@host", " me "] {
            let fault = &faults(&format!("\n{KEY}{joint}{KEY}")).unwrap()[0];
            assert_eq!(fault, "keys:2: this line holds 2 keys; give each a line of its own");
        }
        let error = faults("\n-----BEGIN OPENSSH PRIVATE KEY-----").unwrap_err();
        assert!(error.to_string().starts_with("keys:2: not an SSH public key"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_that_is_cut_anywhere_is_found(length in 1..KEY.len()) {
            let found = faults(&format!("{} me", &KEY[..length]));
            prop_assert!(found.map_or(true, |faults| faults[0].contains("cut short")));
        }
    }
}
