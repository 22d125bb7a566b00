//! Debian's packages, their versions, and the relations between them.

use std::cmp::Ordering;

/// The fields of an installed package's stanza.
pub struct Package<'a>(&'a str);

impl<'a> Package<'a> {
    pub fn of(stanza: &'a str) -> Self {
        Self(stanza)
    }

    fn field(&self, name: &str) -> &'a str {
        let value = |line: &'a str| line.strip_prefix(name)?.strip_prefix(':');
        self.0.lines().find_map(value).unwrap_or_default().trim()
    }

    pub fn name(&self) -> &'a str {
        self.field("Package")
    }

    pub fn version(&self) -> &'a str {
        self.field("Version")
    }

    /// A package that was removed keeps its stanza until it is purged.
    pub fn is_installed(&self) -> bool {
        let status = self.field("Status");
        !self.name().is_empty()
            && !["config-files", "not-installed"].iter().any(|gone| status.ends_with(gone))
    }

    fn relations(&self, fields: &[&str]) -> Vec<String> {
        let all = fields.iter().flat_map(|name| self.field(name).split([',', '|']));
        all.map(str::trim).filter(|text| !text.is_empty()).map(String::from).collect()
    }

    /// Each alternative counts as a dependency of its own.
    pub fn depends(&self) -> Vec<String> {
        self.relations(&["Pre-Depends", "Depends"])
    }

    pub fn provides(&self) -> Vec<String> {
        self.relations(&["Provides"])
    }

    pub fn conflicts(&self) -> Vec<String> {
        self.relations(&["Conflicts", "Breaks"])
    }
}

/// Splits `NAME:ARCHITECTURE (OPERATOR VERSION)` into the name, the operator and the version.
fn parse(relation: &str) -> (&str, Option<(&str, &str)>) {
    let (name, bound) = relation.split_once('(').unzip();
    let name = name.unwrap_or(relation).split(':').next().unwrap_or_default().trim();
    let bound = bound.map(|bound| {
        let bound = bound.trim_end_matches(')').trim();
        let version = bound.trim_start_matches(['<', '=', '>']);
        (&bound[..bound.len() - version.len()], version.trim())
    });
    (name, bound)
}

/// Whether the relation names this package, or something that the package provides.
pub fn matches(relation: &str, name: &str, version: &str, provides: &[String]) -> bool {
    let (wanted, bound) = parse(relation);
    let provided = provides.iter().map(|text| parse(text));
    let provided = provided.map(|(name, bound)| (name, bound.map(|(_, version)| version)));
    provided.chain([(name, Some(version))]).filter(|(name, _)| *name == wanted).any(|(_, own)| {
        let Some((operator, limit)) = bound else { return true };
        own.is_some_and(|own| match compare(own, limit) {
            Ordering::Less => operator.contains('<'),
            Ordering::Equal => operator.contains('='),
            Ordering::Greater => operator.contains('>'),
        })
    })
}

/// Orders versions as Debian's policy does.
fn compare(left: &str, right: &str) -> Ordering {
    fn parts(version: &str) -> [&str; 3] {
        let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
        let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
        [epoch, upstream, revision]
    }
    let pairs = parts(left).into_iter().zip(parts(right));
    pairs.fold(Ordering::Equal, |order, (left, right)| order.then(compare_part(left, right)))
}

fn compare_part(mut left: &str, mut right: &str) -> Ordering {
    /// Takes a run of text and the number after it. A tilde sorts before even the text's end.
    fn take<'a>(rest: &mut &'a str) -> (Vec<i32>, usize, &'a str) {
        let (text, tail) =
            rest.split_at(rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len()));
        *rest = tail.trim_start_matches(|c: char| c.is_ascii_digit());
        let number = tail[..tail.len() - rest.len()].trim_start_matches('0');
        let weight = |byte: u8| match byte {
            b'~' => -1,
            _ if byte.is_ascii_alphabetic() => i32::from(byte),
            _ => i32::from(byte) + 256,
        };
        (text.bytes().map(weight).chain([0]).collect(), number.len(), number)
    }
    let mut order = Ordering::Equal;
    while order.is_eq() && !(left.is_empty() && right.is_empty()) {
        order = take(&mut left).cmp(&take(&mut right));
    }
    order
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn versions_sort_as_in_debian() {
        let rising = ["1~~", "1~a", "1", "1-1", "1-1+b1", "1a", "1+b", "1.2", "1.10", "10", "1:0"];
        for pair in rising.windows(2) {
            assert_eq!(compare(pair[0], pair[1]), Ordering::Less, "{pair:?}");
        }
        assert_eq!(compare("0:1.01-0", "1.1"), Ordering::Equal);
    }

    #[test]
    fn a_relation_matches_by_name_version_and_what_is_provided() {
        let provides = ["awk".to_owned(), "abi (= 3)".to_owned()];
        let verdicts =
            ["mawk:any", "mawk (<< 2)", "mawk (<=2)", "awk", "awk (>= 1)", "abi (>> 2)", "m"]
                .map(|relation| matches(relation, "mawk", "2", &provides));
        assert_eq!(verdicts, [true, false, true, true, false, true, false]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_two_texts_have_one_order(texts in prop::array::uniform2("[0-2aé~:.()<= -]{0,8}")) {
            let [left, right] = &texts;
            prop_assert_eq!(compare(left, right), compare(right, left).reverse());
            prop_assert!(!matches(left, "z", right, &[]));
        }
    }
}
