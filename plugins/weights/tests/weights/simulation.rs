//! Plans a job and simulates one version of it in memory, with no network.

use anyhow::Result;
use rigboot_formats::Hex;
use rigboot_weights::copies::{checksums, compare, held_by};
use rigboot_weights::fabric::Provider;
use rigboot_weights::inbox::{Damaged, Inbox, Route};
use rigboot_weights::layout::Inventory;
use rigboot_weights::memory::Memory;
use rigboot_weights::schedule::{Batch, Links, Model, ReceivePlan, SendPlan, TensorTable};
use rigboot_weights::seal::{BatchId, Sealer};
use rigboot_weights::stage::{shared_peaks, stage};

/// One rank's tensors, with their values.
#[derive(Clone, Default)]
pub struct RankTensors {
    pub inventory: Inventory,
    pub values: Vec<Vec<u8>>,
}

pub fn model(senders: &[Inventory], receivers: &[Inventory]) -> Result<Model> {
    let mut sending = TensorTable::default();
    let mut receiving = TensorTable::default();
    senders.iter().try_for_each(|inventory| sending.add_sender(inventory.clone()))?;
    receivers
        .iter()
        .try_for_each(|inventory| receiving.add_receiver(inventory.clone(), &sending))?;
    Model::new(&sending, &receiving)
}

/// The providers, each with a route that it takes.
pub const PATHS: [(Provider, Route); 3] = [
    (Provider::Tcp, Route::Inbox),
    (Provider::Verbs, Route::Inbox),
    (Provider::Verbs, Route::Direct),
];

pub fn compare_copies(model: &Model, senders: &[RankTensors]) -> Result<()> {
    let copies = model.copies();
    let report = |(rank, sender): (u32, &RankTensors)| {
        let held = held_by(&copies, rank).into_iter().map(|index| &sender.values[index][..]);
        checksums(&Vec::from_iter(held), || Ok(()))
    };
    compare(&copies, &(0..).zip(senders).map(report).collect::<Result<Vec<_>>>()?)
}

/// A receiver's memory, which the test writes to as the network would.
pub struct SimulatedReceiver {
    pub inbox: Inbox,
    pub buffer: Vec<Memory>,
    pub sealer: Sealer,
    route: Route,
}

impl SimulatedReceiver {
    pub fn new(plan: ReceivePlan, held: &Inventory, (provider, route): (Provider, Route)) -> Self {
        let sealer = Sealer::new(Hex([7; 32]), provider);
        let inbox = Inbox::new(plan, route, sealer, provider.is_rdma()).unwrap();
        let buffer = held.tensors.iter().map(|(tensor, _)| Memory::zeroed(tensor.bytes() as usize));
        Self { inbox, buffer: buffer.collect::<Result<_>>().unwrap(), sealer, route }
    }

    /// `batches` are all that the batch's sender has for this receiver.
    pub fn land(&self, id: BatchId, batches: &[Batch], mut sealed: &[u8]) {
        for extent in batches[id.number].extents().filter(|_| self.route == Route::Direct) {
            let values = sealed.split_off(..extent.bytes as usize).unwrap();
            self.buffer[extent.tensor as usize].write(extent.offset as usize, values);
        }
        let earlier = batches[..id.number].iter().map(|batch| self.route.inbox_bytes(batch));
        let offset = self.inbox.starts()[id.sender] as usize + earlier.sum::<usize>();
        self.inbox.memory().write(offset, sealed);
    }

    pub fn unpack(&self, id: BatchId) -> Result<(), Damaged> {
        self.inbox.unpack(id, &self.buffer, &mut Vec::new())
    }

    pub fn values(&self) -> Vec<Vec<u8>> {
        let read = |memory: &Memory| {
            let mut bytes = vec![0; memory.length()];
            memory.read(0, &mut bytes);
            bytes
        };
        self.buffer.iter().map(read).collect()
    }
}

/// Returns what each receiver ends up with. Fails unless each byte is written exactly once.
pub fn simulate(
    senders: &[RankTensors],
    receivers: &[Inventory],
    batch_bytes: u64,
    path: (Provider, Route),
) -> Vec<Vec<Vec<u8>>> {
    let inventories = Vec::from_iter(senders.iter().map(|sender| sender.inventory.clone()));
    let model = model(&inventories, receivers).unwrap();
    compare_copies(&model, senders).unwrap();
    let links = Links::named((0..senders.len()).map(|rank| rank / 2));
    let plan = |rank: usize| {
        let send_plan = SendPlan::new(&model, &links, receivers.len(), rank as u32, batch_bytes);
        (send_plan, Vec::from_iter(senders[rank].values.iter().map(Vec::as_slice)))
    };
    let routes = Vec::from_iter((0..senders.len()).map(plan));

    let mut peaks = vec![0; model.shared_blocks as usize];
    for (send_plan, values) in &routes {
        let cap = 2 * batch_bytes.max(send_plan.slot_bytes) + 1;
        assert!(send_plan.slots(cap).unwrap() as u64 * send_plan.slot_bytes <= cap);
        for (&block, peak) in send_plan.shared_blocks.iter().zip(shared_peaks(send_plan, values)) {
            peaks[block as usize] = peak.max(peaks[block as usize]);
        }
    }
    let limits = vec![batch_bytes; senders.len()];
    let receive = |(rank, held): (usize, &Inventory)| {
        let plan = ReceivePlan::new(&model, &links, receivers.len(), rank as u32, &limits);
        let receiver = SimulatedReceiver::new(plan, held, path);
        let mut writes = Vec::from_iter(receiver.buffer.iter().map(|one| vec![0; one.length()]));
        let mut landed = Vec::new();
        for (sender, (send_plan, values)) in routes.iter().enumerate() {
            let peaks =
                Vec::from_iter(send_plan.shared_blocks.iter().map(|&block| peaks[block as usize]));
            let batches = &send_plan.batches[rank];
            assert_eq!(receiver.inbox.batch_counts()[sender], batches.len());
            for (number, batch) in batches.iter().enumerate() {
                let is_one_block = matches!(&batch.pieces[..], [piece] if piece.scaling.is_some());
                assert!(batch.bytes <= batch_bytes || is_one_block);
                let id = BatchId { version: 1, sender, receiver: rank, number };
                let mut slot = vec![0; batch.sealed_bytes()];
                stage(send_plan, batch, values, &peaks, &mut slot);
                receiver.sealer.seal(id, &mut slot).unwrap();
                receiver.land(id, batches, &slot);
                landed.push(id);
                for extent in batch.extents() {
                    let tensor = &mut writes[extent.tensor as usize][extent.offset as usize..];
                    tensor[..extent.bytes as usize].iter_mut().for_each(|count| *count += 1);
                }
                assert_eq!(batch.extents().map(|extent| extent.bytes).sum::<u64>(), batch.bytes);
                assert_eq!(batch.extents().count() as u64, batch.extent_count);
            }
        }
        assert!(writes.iter().flatten().all(|&count| count == 1));
        for id in landed {
            assert!(receiver.unpack(id).is_ok());
        }
        receiver.values()
    };
    receivers.iter().enumerate().map(receive).collect()
}
