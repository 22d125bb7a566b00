//! Spreads the ranks of one machine over its RDMA cards.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::cards::{Card, Link, LinkLayer};
use crate::fabric::{Offer, Provider};

/// These domains are further views of a card, and carry no reliable writes for us.
const OTHER_DOMAINS: [&str; 3] = ["-dgram", "-dgrm", "-xrc"];
/// A container may hide the kernel's list of cards. All cards then count as alike.
const UNKNOWN_LINK: Link = Link { layer: LinkLayer::Other, gbits: 0 };

/// Returns one offer for each card that is worth using. The first is this rank's own card, and the
/// others stand in for it in turn. `route` is our address on the route to the coordinator.
pub fn order<'a>(
    provider: Provider,
    offers: &'a [Offer],
    cards: &[Card],
    route: IpAddr,
    local_rank: u32,
) -> Vec<&'a Offer> {
    let is_on_route = |offer: &Offer| offer.address.map(IpAddr::V4) == Some(route);
    let usable = offers.iter().filter(|offer| is_usable(provider, offer, cards));
    let mut linked = Vec::from_iter(usable.filter_map(|offer| Some((offer, link(offer, cards)?))));
    linked.sort_by_key(|&(offer, _)| (by_number(&offer.name), !is_on_route(offer), offer.address));
    linked.dedup_by(|(a, _), (b, _)| a.name == b.name);

    let mut chosen = fastest(linked);
    // A machine's only rank thereby takes the card that is known to reach another machine.
    let first = chosen.iter().position(|offer| is_on_route(offer)).unwrap_or(0);
    let own = (first + local_rank as usize).checked_rem(chosen.len()).unwrap_or(0);
    chosen.rotate_left(own);
    chosen
}

fn is_usable(provider: Provider, offer: &Offer, cards: &[Card]) -> bool {
    if OTHER_DOMAINS.iter().any(|suffix| offer.name.ends_with(suffix)) {
        return false;
    }
    // EFA has addresses of its own. With verbs, all ranks must be in one address family.
    let Some(address) = offer.address else { return provider == Provider::Efa };
    // Some versions of libfabric compare names by prefix, and give mlx5_10 the address of mlx5_1.
    let owners = Vec::from_iter(cards.iter().filter(|card| card.addresses.contains(&address)));
    let is_own = owners.is_empty() || owners.iter().any(|card| card.name == offer.name);
    is_own && !address.is_loopback() && !address.is_unspecified()
}

fn link(offer: &Offer, cards: &[Card]) -> Option<Link> {
    let name = offer.name.strip_suffix("-rdm").unwrap_or(&offer.name);
    cards.iter().find(|card| card.name == name).map_or(Some(UNKNOWN_LINK), |card| card.link)
}

/// Sorts `mlx5_2` before `mlx5_10`.
fn by_number(name: &str) -> (&str, usize, &str) {
    (name.trim_end_matches(|c: char| c.is_ascii_digit()), name.len(), name)
}

/// InfiniBand cannot reach RoCE, so only the kind with more bandwidth stays. A version waits for
/// its slowest rank, so a much slower card, such as a boot NIC that can do RoCE, is left out too.
fn fastest(mut linked: Vec<(&Offer, Link)>) -> Vec<&Offer> {
    let mut totals = BTreeMap::new();
    for (_, link) in &linked {
        *totals.entry(link.layer).or_insert(0) += u64::from(link.gbits);
    }
    let layer = totals.into_iter().max_by_key(|&(layer, total)| (total, layer));
    linked.retain(|(_, link)| layer.is_some_and(|(layer, _)| layer == link.layer));
    let best = linked.iter().map(|(_, link)| link.gbits).max().unwrap_or(0);
    linked.into_iter().filter(|(_, link)| link.gbits >= best / 2).map(|(offer, _)| offer).collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const BOOT_NIC: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 168, 0, 9));

    fn offer(name: &str, host: u8) -> Offer {
        Offer { name: name.into(), address: Some(Ipv4Addr::new(10, 0, 0, host)) }
    }

    fn without_address(name: &str) -> Offer {
        Offer { name: name.into(), address: None }
    }

    fn card(name: &str, layer: LinkLayer, gbits: u32) -> Card {
        Card { link: Some(Link { layer, gbits }), ..Card::example(name, &[]) }
    }

    /// Names the card that each of the first few ranks of a machine takes.
    fn taken(offers: &[Offer], cards: &[Card], route: IpAddr, ranks: u32) -> String {
        let own = |rank| order(Provider::Verbs, offers, cards, route, rank)[0].name.as_str();
        Vec::from_iter((0..ranks).map(own)).join(" ")
    }

    #[test]
    fn ranks_take_the_cards_in_turn_in_whatever_order_they_are_listed() {
        let mut offers = [offer("mlx5_10", 1), offer("mlx5_2", 2), offer("mlx5_0", 3)];
        for seed in 0..10 {
            fastrand::Rng::with_seed(seed).shuffle(&mut offers);
            let wanted = "mlx5_0 mlx5_2 mlx5_10 mlx5_0 mlx5_2 mlx5_10 mlx5_0 mlx5_2";
            assert_eq!(taken(&offers, &[], BOOT_NIC, 8), wanted);
        }
    }

    #[test]
    fn a_card_counts_once_however_often_it_is_listed() {
        let offers = [
            without_address("a"),
            offer("a", 7),
            offer("a", 1),
            offer("a", 1),
            offer("a-xrc", 1),
            offer("a-dgram", 1),
            offer("b", 2),
            without_address("c"),
            Offer { name: "d".into(), address: Some(Ipv4Addr::LOCALHOST) },
        ];
        let order = |rank| order(Provider::Verbs, &offers, &[], BOOT_NIC, rank);
        assert_eq!(order(0), [&offer("a", 1), &offer("b", 2)]);
        assert_eq!(order(u32::MAX), [&offer("b", 2), &offer("a", 1)]);
    }

    #[test]
    fn the_turn_begins_at_the_card_and_the_address_that_lead_to_the_coordinator() {
        let offers = [offer("a", 1), offer("b", 2), offer("b", 5), offer("c", 3)];
        let route = IpAddr::from([10, 0, 0, 5]);
        assert_eq!(taken(&offers, &[], route, 4), "b c a b");
        assert_eq!(order(Provider::Verbs, &offers, &[], route, 0)[0], &offer("b", 5));
    }

    #[test]
    fn a_card_without_a_link_or_with_the_address_of_another_is_left_out() {
        let offers = [offer("mlx5_0", 9), offer("mlx5_1", 1), offer("mlx5_10", 1)];
        let cards = [
            Card { link: None, ..Card::example("mlx5_0", &[9]) },
            Card::example("mlx5_1", &[1]),
            Card::example("mlx5_10", &[]),
        ];
        assert_eq!(taken(&offers, &cards, BOOT_NIC, 3), "mlx5_1 mlx5_1 mlx5_1");
        assert!(order(Provider::Verbs, &offers[..1], &cards, BOOT_NIC, 3).is_empty());
    }

    #[test]
    fn a_slow_card_is_left_out_even_if_it_leads_to_the_coordinator() {
        let offers = [offer("boot", 1), offer("full", 2), offer("half", 3)];
        let cards = [("boot", 1), ("full", 400), ("half", 200)]
            .map(|(name, gbits)| card(name, LinkLayer::Ethernet, gbits));
        let route = IpAddr::from([10, 0, 0, 1]);
        assert_eq!(taken(&offers, &cards, route, 3), "full half full");
        assert_eq!(taken(&offers[..1], &cards, route, 1), "boot");
    }

    #[test]
    fn infiniband_and_roce_are_never_mixed() {
        let offers = [offer("a", 1), offer("b", 2), offer("c", 3)];
        for (roce_gbits, wanted) in [(100, "c c"), (200, "c c"), (400, "a b")] {
            let roce = |name| card(name, LinkLayer::Ethernet, roce_gbits);
            let cards = [roce("a"), roce("b"), card("c", LinkLayer::InfiniBand, 400)];
            assert_eq!(taken(&offers, &cards, BOOT_NIC, 2), wanted);
        }
    }

    #[test]
    fn efa_needs_no_ip_address() {
        let offers = ["efa_0-rdm", "efa_0-dgrm", "efa_1-rdm", "efa_2-rdm"].map(without_address);
        let cards = [Card { link: None, ..Card::example("efa_2", &[]) }];
        assert_eq!(order(Provider::Efa, &offers, &cards, BOOT_NIC, 1), [&offers[2], &offers[0]]);
    }
}
