//! Tests that a receiver takes a batch only as its sender sealed it.

use rigboot_formats::Hex;
use rigboot_weights::fabric::Provider;
use rigboot_weights::inbox::Route;
use rigboot_weights::layout::Layout;
use rigboot_weights::schedule::{Links, ReceivePlan};
use rigboot_weights::seal::{BatchId, Sealer, TAG_BYTES};

use crate::simulation::{PATHS, SimulatedReceiver, model};
use crate::tensor;

const ID: BatchId = BatchId { version: 2, sender: 0, receiver: 0, number: 1 };
const BATCH_BYTES: usize = 10_000;

fn sealed(sealer: &Sealer, id: BatchId) -> Vec<u8> {
    let mut batch = vec![5; BATCH_BYTES + TAG_BYTES];
    sealer.seal(id, &mut batch).unwrap();
    batch
}

#[test]
fn a_batch_that_is_altered_stale_or_misplaced_is_refused_on_every_route() {
    let held = Layout::default().inventory(&["a", "b"].map(|name| tensor(name, "U8", &[10_000])));
    let model = model(std::slice::from_ref(&held), std::slice::from_ref(&held)).unwrap();
    let plan = || ReceivePlan::new(&model, &Links::named([0]), 1, 0, &[BATCH_BYTES as u64]);
    let batches = &plan().batches[0];
    let mut random = fastrand::Rng::with_seed(1);
    for path @ (provider, route) in PATHS {
        let new_receiver = || SimulatedReceiver::new(plan(), &held, path);
        let receiver = new_receiver();
        let good = sealed(&receiver.sealer, ID);
        let places = (0..50).map(|_| random.usize(..good.len())).chain([0, good.len() - 1]);
        let mut wrong = Vec::from_iter(places.map(|at| {
            let mut batch = good.clone();
            batch[at] ^= 1 << (at % 8);
            batch
        }));
        let others = [
            BatchId { version: 1, ..ID },
            BatchId { sender: 1, ..ID },
            BatchId { receiver: 1, ..ID },
            BatchId { number: 0, ..ID },
        ];
        wrong.extend(others.map(|id| sealed(&receiver.sealer, id)));
        wrong.push(sealed(&Sealer::new(Hex([8; 32]), provider), ID));
        for batch in wrong {
            let receiver = new_receiver();
            receiver.land(ID, batches, &batch);
            assert_eq!(
                receiver.unpack(ID).err().map(|damaged| damaged.tensor),
                Some(1),
                "{path:?}"
            );
            assert!(route == Route::Direct || receiver.values() == [[0; BATCH_BYTES]; 2]);
        }

        let both = [BatchId { number: 0, ..ID }, ID];
        both.iter().for_each(|&id| receiver.land(id, batches, &sealed(&receiver.sealer, id)));
        assert!(both.into_iter().all(|id| receiver.unpack(id).is_ok()));
        assert!(receiver.values() == [[5; BATCH_BYTES]; 2]);
    }
}

#[test]
fn on_tcp_equal_values_never_look_alike() {
    let sealer = Sealer::new(Hex([7; 32]), Provider::Tcp);
    let bytes = [sealed(&sealer, ID), sealed(&sealer, BatchId { version: 3, ..ID })].concat();
    let blocks = std::collections::BTreeSet::from_iter(bytes.chunks(16));
    assert_eq!(blocks.len(), bytes.len() / 16);
}
