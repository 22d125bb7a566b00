//! Chooses the nodes of a rollout's next wave. It does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rigboot_api::RolloutOptions;
use rigboot_formats::Mac;

pub struct Candidate {
    pub mac: Mac,
    pub healthy: bool,
    /// These are the models of the node's GPUs that pass their proof.
    pub models: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub struct Wave {
    pub nodes: Vec<Mac>,
    pub of_canaries: bool,
}

/// `covered` has the models that have passed the new release, and is `None` before the first wave.
/// A model that turns up later, on a node that was down, gets a canary of its own.
pub fn next(
    candidates: &[Candidate],
    covered: Option<&BTreeSet<String>>,
    options: &RolloutOptions,
) -> Wave {
    let mut seen = covered.cloned().unwrap_or_default();
    let mut nodes = Vec::new();
    loop {
        let new_models = |candidate: &Candidate| candidate.models.difference(&seen).count();
        let useful = candidates.iter().filter(|candidate| new_models(candidate) > 0);
        let Some(best) =
            useful.min_by_key(|candidate| (!candidate.healthy, Reverse(new_models(candidate))))
        else {
            break;
        };
        seen.extend(best.models.iter().cloned());
        nodes.push(best.mac);
    }
    if covered.is_none() {
        let healthy_first = [true, false]
            .into_iter()
            .flat_map(|healthy| candidates.iter().filter(move |own| own.healthy == healthy));
        let others =
            healthy_first.map(|candidate| candidate.mac).filter(|mac| !nodes.contains(mac));
        let more =
            Vec::from_iter(others.take((options.canaries as usize).saturating_sub(nodes.len())));
        nodes.extend(more);
    }
    match nodes.is_empty() {
        false => Wave { nodes, of_canaries: true },
        true => Wave {
            nodes: candidates.iter().take(options.wave as usize).map(|own| own.mac).collect(),
            of_canaries: false,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canaries_cover_every_model_with_few_healthy_nodes_and_waves_follow() {
        let fleet =
            [(false, "ab"), (true, "a"), (true, ""), (true, "ab"), (false, "c"), (true, "a")];
        let models = |letters: &str| BTreeSet::from_iter(letters.chars().map(String::from));
        let candidates = Vec::from_iter((0..).zip(fleet).map(|(n, (healthy, own))| Candidate {
            mac: Mac([n; 6]),
            healthy,
            models: models(own),
        }));
        let wave = |covered: Option<&str>, canaries| {
            let options = RolloutOptions { canaries, wave: 4, ..RolloutOptions::default() };
            let wave = next(&candidates, covered.map(models).as_ref(), &options);
            (Vec::from_iter(wave.nodes.iter().map(|mac| mac.0[0])), wave.of_canaries)
        };
        assert_eq!(wave(None, 1), (vec![3, 4], true));
        assert_eq!(wave(None, 4), (vec![3, 4, 1, 2], true));
        assert_eq!(wave(Some("ab"), 4), (vec![4], true));
        assert_eq!(wave(Some("abc"), 4), (vec![0, 1, 2, 3], false));
    }
}
