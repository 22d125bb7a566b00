//! Plans a job and simulates one version of it in memory, with no network.

use anyhow::Result;
use rigboot_weights::layout::Inventory;
use rigboot_weights::schedule::{Links, Model, SendPlan, TensorTable};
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

/// Returns what each receiver ends up with. Fails unless each byte is written exactly once.
pub fn simulate(
    senders: &[RankTensors],
    receivers: &[Inventory],
    batch_bytes: u64,
) -> Vec<Vec<Vec<u8>>> {
    let inventories = Vec::from_iter(senders.iter().map(|sender| sender.inventory.clone()));
    let model = model(&inventories, receivers).unwrap();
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
    let blank = |inventory: &Inventory| {
        Vec::from_iter(inventory.tensors.iter().map(|(t, _)| vec![None; t.bytes() as usize]))
    };
    let mut memory = Vec::from_iter(receivers.iter().map(blank));
    for (send_plan, values) in &routes {
        let peaks =
            Vec::from_iter(send_plan.shared_blocks.iter().map(|&block| peaks[block as usize]));
        for (receiver, batches) in memory.iter_mut().zip(&send_plan.batches) {
            for batch in batches {
                let is_one_block = matches!(&batch.pieces[..], [piece] if piece.scaling.is_some());
                assert!(batch.bytes <= batch_bytes || is_one_block);
                let mut slot = vec![0; batch.bytes as usize];
                stage(send_plan, batch, values, &peaks, &mut slot);
                let mut staged = slot.into_iter();
                for extent in batch.extents() {
                    let tensor = &mut receiver[extent.tensor as usize];
                    for byte in &mut tensor[extent.offset as usize..][..extent.bytes as usize] {
                        assert_eq!(byte.replace(staged.next().unwrap()), None, "written twice");
                    }
                }
                assert_eq!((staged.len(), batch.extents().count() as u64), (0, batch.extent_count));
            }
        }
    }
    let whole =
        |tensor: Vec<Option<u8>>| Option::from_iter(tensor).expect("a byte was not written");
    memory.into_iter().map(|tensors| tensors.into_iter().map(whole).collect()).collect()
}
