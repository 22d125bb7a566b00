//! Explains why a machine has no RDMA, and what to do about it.

use super::cards::{Card, LinkLayer};

/// Returns the cause and the remedy, given that libfabric offers none of `cards`.
///
/// libfabric's own list of providers is no help here. Version 1.17 leaves verbs out of it whenever
/// it finds no card, exactly as if it had been built without verbs.
pub fn why_none_is_offered(cards: &[Card]) -> String {
    let names = |keep: &dyn Fn(&Card) -> bool| {
        let kept = cards.iter().filter(|card| keep(card));
        Vec::from_iter(kept.map(|card| card.name.as_str())).join(", ")
    };
    let linked = names(&|card| card.link.is_some());
    // EFA is neither InfiniBand nor Ethernet, and needs no IP address.
    let ready = names(&|card| {
        card.link.is_some_and(|link| link.layer == LinkLayer::Other || !card.addresses.is_empty())
    });
    if cards.is_empty() {
        "the machine has no RDMA card; if one is fitted, load its driver, and otherwise name the \
         fastest NIC as the device"
            .into()
    } else if linked.is_empty() {
        format!(
            "no RDMA card has a link ({}); bring the port up, and check its cable and, on \
             InfiniBand, the subnet manager",
            names(&|_| true)
        )
    } else if ready.is_empty() {
        format!(
            "no RDMA card with a link has an IPv4 address ({linked}); give each card's network \
             interface one, which on InfiniBand needs the module ib_ipoib"
        )
    } else {
        format!(
            "libfabric offers none of the RDMA cards that are ready ({ready}); install a libfabric \
             with the verbs or efa provider and the cards' libraries, on Debian as libfabric1 and \
             ibverbs-providers, and check with `fi_info`"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::super::cards::Link;
    use super::*;

    #[test]
    fn the_cause_is_that_of_the_cards_that_are_closest_to_working() {
        let down = || Card { link: None, ..Card::example("down", &[1]) };
        let bare = || Card::example("bare", &[]);
        let link = Some(Link { layer: LinkLayer::Other, gbits: 100 });
        let efa = Card { link, ..Card::example("efa_0", &[]) };
        for (cards, cause, remedy) in [
            (vec![], "the machine has no RDMA card;", "load its driver"),
            (vec![down(), down()], "no RDMA card has a link (down, down);", "cable"),
            (vec![down(), bare()], "has an IPv4 address (bare);", "ib_ipoib"),
            (vec![down(), bare(), Card::example("good", &[2])], "are ready (good);", "verbs"),
            (vec![efa], "are ready (efa_0);", "efa provider"),
        ] {
            let said = why_none_is_offered(&cards);
            assert!(said.contains(cause) && said.contains(remedy), "{said}");
        }
    }
}
