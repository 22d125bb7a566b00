//! The secret with which root logs in at a node's console.

use anyhow::{Result, ensure};

pub const SECRET: &str = "console-password";
/// These prefixes stand for yescrypt, SHA-512, SHA-256 and bcrypt.
const METHODS: [&str; 5] = ["$y$", "$6$", "$5$", "$2b$", "$2y$"];
/// The hash itself has at least this many characters with each of those methods.
const MIN_HASH_CHARS: usize = 43;

/// Returns the hash as `/etc/shadow` holds it. The error never repeats the value.
pub fn hash_in(value: &[u8]) -> Result<&str> {
    let hash = str::from_utf8(value).unwrap_or_default().trim_start_matches('\u{feff}').trim();
    ensure!(
        METHODS.iter().any(|method| hash.starts_with(method))
            && hash.rsplit('$').next().is_some_and(|last| last.len() >= MIN_HASH_CHARS)
            && hash.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"$./=".contains(&byte)),
        "the secret {SECRET} must be a password's hash; make one with `openssl passwd -6`"
    );
    Ok(hash)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_whole_hash_passes() {
        let hash = format!("$6$salt${}", "a".repeat(86));
        assert_eq!(hash_in(format!("\u{feff}{hash}\r\n").as_bytes()).unwrap(), hash);
        for value in ["", "hunter2", "$6$", &hash[..30], &format!("{hash}\nuser:{hash}")] {
            assert!(hash_in(value.as_bytes()).is_err(), "{value}");
        }
    }
}
