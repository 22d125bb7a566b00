//! The key `mac` of a `[[node]]` entry, which is one address or a list.

use std::fmt;

use rigboot_formats::Mac;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub(super) const MAX_MACS: usize = 16;

/// The list is never empty.
#[derive(Clone, Debug)]
pub struct MacList(Vec<Mac>);

impl MacList {
    pub fn first(&self) -> Mac {
        self.0[0]
    }

    pub fn all(&self) -> &[Mac] {
        &self.0
    }
}

/// An untagged enum would hide why a MAC is refused.
struct OneOrMany;

impl<'de> Visitor<'de> for OneOrMany {
    type Value = MacList;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a MAC address in quotes, or a list of them")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<MacList, E> {
        text.parse().map(|mac| MacList(vec![mac])).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<MacList, A::Error> {
        match Vec::deserialize(SeqAccessDeserializer::new(items))? {
            macs if (1..=MAX_MACS).contains(&macs.len()) => Ok(MacList(macs)),
            _ => Err(Error::custom(format!("list 1 to {MAX_MACS} MAC addresses"))),
        }
    }
}

impl<'de> Deserialize<'de> for MacList {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(OneOrMany)
    }
}
