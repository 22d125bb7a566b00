//! Tests what ranks agree on and what they say about it, with the real libfabric on the loopback.

use std::net::TcpListener;

use anyhow::Result;
use rigboot_weights::fabric::Provider::{self, Shm, Tcp};
use rigboot_weights::launch::{KEY_VARIABLE, Launch};
use rigboot_weights::layout::Layout;
use rigboot_weights::rank::Side;
use rigboot_weights::receiver::{ReceiveBuffers, Receiver};
use rigboot_weights::sender::Sender;
use rigboot_weights::transport::Transport;

use crate::{assert_refused, tensor};

const OVER_TCP: &str = "the weights go over TCP on lo, not over RDMA: ";

fn with(provider: Provider) -> Launch {
    Launch { provider: Some(provider), ..Launch::default() }
}

/// Joins one sender and one receiver, and returns what each has ended up with.
fn join(sender: Launch, receiver: Launch) -> [Result<Transport>; 2] {
    let at = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let key = |name: &str| (name == KEY_VARIABLE).then(|| "0123456789abcdef".into());
    let options = |launch, side| {
        Launch { at: Some(at.clone()), timeout: 30.0, ..launch }.resolve_with(side, &key).unwrap()
    };
    let (sender, receiver) = (options(sender, Side::Sender), options(receiver, Side::Receiver));
    let layout = Layout::default();
    std::thread::scope(|scope| {
        let sending =
            scope.spawn(|| Sender::join(&sender, &[tensor("w", "F32", &[4])], &layout, 1));
        let receiver = Receiver::join(&receiver, &layout, |tensors| {
            Ok(ReceiveBuffers { tensors: tensors.into(), buffers: Vec::new() })
        });
        let sender = sending.join().unwrap();
        [sender.map(|sender| sender.transport), receiver.map(|receiver| receiver.transport)]
    })
}

#[test]
#[ignore = "needs libfabric; make test runs it"]
fn real_libfabric_warns_of_tcp_unless_the_user_chose_it() {
    let [chosen, followed] = join(with(Tcp), Launch::default()).map(Result::unwrap);
    assert_eq!((chosen.provider, chosen.warning), (Tcp, None));
    assert!(followed.warning.unwrap().starts_with(OVER_TCP));

    let named = || Launch { device: Some("lo".into()), ..Launch::default() };
    for (sender, receiver, wanted) in
        [(named(), named(), "tcp on lo"), (with(Shm), with(Shm), "shm")]
    {
        for transport in join(sender, receiver).map(Result::unwrap) {
            assert_eq!((transport.to_string().as_str(), transport.warning), (wanted, None));
        }
    }

    let has_card = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|cards| cards.count() > 0);
    for Transport { provider, warning, .. } in
        join(Launch::default(), Launch::default()).map(Result::unwrap)
    {
        assert_eq!(warning.is_some(), provider == Tcp);
        let no_card =
            format!("{OVER_TCP}the machine has no RDMA card; if one is fitted, load its driver");
        assert_eq!(warning.is_some_and(|warning| warning.starts_with(&no_card)), !has_card);
    }
}

#[test]
#[ignore = "needs libfabric; make test runs it"]
fn real_libfabric_fails_all_ranks_that_have_no_provider_in_common() {
    for outcome in join(with(Shm), Launch::default()) {
        assert_refused(outcome, "receiver 0 does not use shm, as the ranks before it do");
    }
}
