//! Adds a remedy to the TOML parser's message for the mistakes that people often make.

/// `text` is the whole file.
pub(crate) fn explain(error: &toml::de::Error, text: &str) -> String {
    let message = error.message().trim();
    let span = error.span().unwrap_or_default();
    if let Some(suggestion) = suggest_key(message) {
        return suggestion;
    }
    let token = text.get(span.clone()).unwrap_or_default();
    let line_start =
        text.get(..span.start).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
    let line = text.get(line_start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
    match remedy(message, token, line) {
        Some(remedy) => format!("{message}; {remedy}"),
        None => message.into(),
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a suggestion.
fn suggest_key(message: &str) -> Option<String> {
    let mut quoted = message.strip_prefix("unknown field ")?.split('`').skip(1).step_by(2);
    let typed = quoted.next()?;
    let folded: String = typed.to_lowercase().replace('-', "_").chars().take(64).collect();
    let (distance, nearest) =
        quoted.map(|key| (strsim::damerau_levenshtein(&folded, key), key)).min()?;
    (distance <= 3).then(|| format!("unknown key `{typed}`; did you mean `{nearest}`?"))
}

fn remedy(message: &str, token: &str, line: &str) -> Option<String> {
    let is_pasted = |c: &char| (c.is_whitespace() && !c.is_ascii()) || "‘’“”„\u{200b}".contains(*c);
    if let Some(pasted) = line.chars().find(is_pasted) {
        let code = u32::from(pasted);
        return Some(format!(
            "the line holds U+{code:04X}, so retype it with plain quotes and spaces"
        ));
    }
    let quoted = token.strip_prefix(['"', '\'']).and_then(|rest| rest.strip_suffix(['"', '\'']));
    let advice = match quoted {
        _ if message.ends_with("expected a sequence") && line.trim_start().starts_with('[') => {
            "put the table's name in double brackets"
        }
        _ if message.ends_with("expected a sequence") => "put the value in brackets",
        Some(inner) if inner.trim() != inner => "drop the spaces inside the quotes",
        Some(inner)
            if message.starts_with("invalid type: string")
                && (inner.parse::<f64>().is_ok() || inner.parse::<bool>().is_ok()) =>
        {
            "drop the quotes"
        }
        None if ["yes", "no", "on", "off"].contains(&token.to_lowercase().as_str()) => {
            "a switch is true or false"
        }
        _ => return None,
    };
    Some(advice.into())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[derive(Debug, Default, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        lease_seconds: u32,
        proxy: bool,
        dns: Vec<Ipv4Addr>,
        node: Vec<Settings>,
    }

    #[test]
    fn common_mistakes_get_their_remedy() {
        for (mistake, ending) in [
            ("Lease-Second = 5", "did you mean `lease_seconds`?"),
            ("lease_seconds = '5'", "; drop the quotes"),
            ("lease_seconds = 'five'", "expected u32"),
            ("lease_seconds =\u{a0}5", "U+00A0, so retype it with plain quotes and spaces"),
            ("dns = [“10.0.0.1”]", "U+201C, so retype it with plain quotes and spaces"),
            ("dns = '10.0.0.1'", "; put the value in brackets"),
            ("dns = ['10.0.0.1 ']", "; drop the spaces inside the quotes"),
            ("proxy = yes", "; a switch is true or false"),
            ("[node]", "; put the table's name in double brackets"),
        ] {
            let text = format!("# “site”\n{mistake}\n");
            let explained = explain(&toml::from_str::<Settings>(&text).unwrap_err(), &text);
            assert!(explained.ends_with(ending), "{mistake}: {explained}");
        }
    }
}
