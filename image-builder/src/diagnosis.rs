//! Names the troubles of the building machine, which tools report in many ways and far down.

use crate::Workshop;

const FULL_DISK: [&str; 3] =
    ["no space left on device", "enough free space", "disk quota exceeded"];
const NO_MIRROR: [&str; 5] = [
    "failure resolving",
    "could not resolve",
    "could not connect to",
    "unable to connect to",
    "cannot initiate the connection",
];

impl Workshop {
    pub(crate) fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let text = format!("{error:#}").to_lowercase();
        let mentions = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
        if mentions(&FULL_DISK) {
            let data = self.cache.parent().unwrap_or(&self.cache).display();
            error.context(format!(
                "a disk is full; make room in {data}, or in the container engine's storage"
            ))
        } else if mentions(&NO_MIRROR) {
            error.context("the package mirror cannot be reached; check the network, the mirror's address and http_proxy")
        } else {
            error
        }
    }
}
