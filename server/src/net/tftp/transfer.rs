//! One download (RFC 2348, 2349 and 7440). The caller owns the socket and the clock.

use std::time::Duration;

use bytes::Bytes;

use super::packet::{self, Packet, ReadRequest};

const DEFAULT_BLOCK_BYTES: usize = 512;
/// This size fills an Ethernet frame. Firmware reassembles fragments badly or not at all.
const MAX_BLOCK_BYTES: u64 = 1468;
const MAX_WINDOW: u64 = 16;
const MAX_TIMEOUT_SECONDS: u64 = 10;
const MAX_RESENDS: u32 = 8;

#[derive(Debug, PartialEq, Eq)]
pub enum TransferStep {
    /// The caller sends these packets, and restarts the timeout.
    Send(Vec<Vec<u8>>),
    Wait,
    End(TransferEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferEnd {
    Complete,
    /// Only the last ACK is missing. A client sends it once, and moves on.
    Unconfirmed,
    /// UEFI asks for the size, hangs up, then asks again. Nothing has failed.
    SizeProbe,
    Aborted,
    TimedOut,
}

pub struct Transfer {
    file: Bytes,
    block_bytes: usize,
    window: usize,
    pub timeout: Duration,
    /// This packet is sent first, and is kept until the client acknowledges it as block 0.
    option_ack: Option<Vec<u8>>,
    /// This count of blocks does not wrap at 65,536, as the numbers on the wire do.
    acknowledged: usize,
    resends: u32,
}

impl Transfer {
    pub fn new(request: &ReadRequest, file: Bytes) -> Self {
        let block_bytes =
            request.block_size.filter(|&size| size >= 8).map(|size| size.min(MAX_BLOCK_BYTES));
        let window = request.window_size.filter(|&size| size >= 1).map(|size| size.min(MAX_WINDOW));
        let timeout =
            request.timeout_seconds.filter(|seconds| (1..=MAX_TIMEOUT_SECONDS).contains(seconds));
        let size = request.wants_size.then_some(file.len() as u64);
        let offered = [
            ("blksize", block_bytes),
            ("tsize", size),
            ("timeout", timeout),
            ("windowsize", window),
        ];
        let options =
            Vec::from_iter(offered.into_iter().filter_map(|(name, value)| Some((name, value?))));
        Self {
            file,
            block_bytes: block_bytes.map_or(DEFAULT_BLOCK_BYTES, |size| size as usize),
            window: window.unwrap_or(1) as usize,
            timeout: Duration::from_secs(timeout.unwrap_or(1)),
            option_ack: (!options.is_empty()).then(|| packet::option_ack(&options)),
            acknowledged: 0,
            resends: 0,
        }
    }

    /// The last block is short, and so is empty when the others take the whole file.
    fn unacknowledged(&self) -> usize {
        self.file.len() / self.block_bytes + 1 - self.acknowledged
    }

    pub fn is_at_last_window(&self) -> bool {
        self.option_ack.is_none() && self.unacknowledged() <= self.window
    }

    /// Returns the packets that the client has yet to acknowledge.
    pub fn pending(&self) -> TransferStep {
        if let Some(option_ack) = &self.option_ack {
            return TransferStep::Send(vec![option_ack.clone()]);
        }
        let block = |index: usize| {
            let rest = &self.file[index * self.block_bytes..];
            packet::data((index + 1) as u16, &rest[..rest.len().min(self.block_bytes)])
        };
        TransferStep::Send(
            (self.acknowledged..).take(self.window.min(self.unacknowledged())).map(block).collect(),
        )
    }

    pub fn receive(&mut self, packet: &Packet) -> TransferStep {
        match (packet, &self.option_ack) {
            (Packet::Error(packet::OPTIONS_REFUSED | packet::NOT_DEFINED), Some(_)) => {
                TransferStep::End(TransferEnd::SizeProbe)
            }
            (Packet::Error(_), _) => TransferStep::End(TransferEnd::Aborted),
            (Packet::Ack(0), Some(_)) => {
                self.option_ack = None;
                self.resends = 0;
                self.pending()
            }
            (Packet::Ack(block), None) => self.acknowledge(*block),
            _ => TransferStep::Wait,
        }
    }

    fn acknowledge(&mut self, block: u16) -> TransferStep {
        match usize::from(block.wrapping_sub(self.acknowledged as u16)) {
            // The client lost the window's first block. Resending for every repeated ACK, or
            // without a window, would double the traffic from then on.
            0 if self.window > 1 && self.resends == 0 => self.time_out(),
            advance if (1..=self.window.min(self.unacknowledged())).contains(&advance) => {
                self.acknowledged += advance;
                self.resends = 0;
                if self.unacknowledged() == 0 {
                    TransferStep::End(TransferEnd::Complete)
                } else {
                    self.pending()
                }
            }
            _ => TransferStep::Wait,
        }
    }

    pub fn time_out(&mut self) -> TransferStep {
        self.resends += 1;
        match self.resends {
            ..=MAX_RESENDS => self.pending(),
            _ if self.is_at_last_window() => TransferStep::End(TransferEnd::Unconfirmed),
            _ => TransferStep::End(TransferEnd::TimedOut),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn start(block_size: u64, window_size: u64, length: usize) -> Transfer {
        let request = ReadRequest {
            block_size: Some(block_size),
            window_size: Some(window_size),
            wants_size: true,
            ..Default::default()
        };
        Transfer::new(&request, (0..length).map(|index| (index % 251) as u8).collect())
    }

    /// Plays a client whose network loses the packets, either way, that `lose` picks.
    fn download(mut transfer: Transfer, mut lose: impl FnMut() -> bool) -> Vec<u8> {
        let mut file = Vec::new();
        let mut last_block = 0_u16;
        let mut step = transfer.pending();
        loop {
            step = match step {
                TransferStep::End(end) => break assert_eq!(end, TransferEnd::Complete),
                TransferStep::Wait => transfer.time_out(),
                TransferStep::Send(packets) => {
                    for packet in packets.iter().filter(|packet| packet[1] == 3 && !lose()) {
                        if packet[2..4] == last_block.wrapping_add(1).to_be_bytes() {
                            file.extend(&packet[4..]);
                            last_block = last_block.wrapping_add(1);
                        }
                    }
                    if lose() {
                        TransferStep::Wait
                    } else {
                        transfer.receive(&Packet::Ack(last_block))
                    }
                }
            }
        }
        file
    }

    #[test]
    fn a_size_probe_gets_the_true_size_and_ends_the_transfer_at_once() {
        let mut transfer = start(65464, 65535, 5000);
        assert_eq!(
            transfer.pending(),
            TransferStep::Send(vec![
                b"\0\x06blksize\x001468\0tsize\x005000\0windowsize\x0016\0".into()
            ])
        );
        assert_eq!(transfer.receive(&Packet::Error(8)), TransferStep::End(TransferEnd::SizeProbe));
    }

    #[test]
    fn block_numbers_wrap() {
        let transfer = start(8, 7, 8 * 70_001);
        assert_eq!(transfer.file.to_vec(), download(transfer, || false));
    }

    #[test]
    fn a_repeated_ack_brings_one_early_resend_and_only_with_a_window() {
        for (window, resends) in [(4, 1), (1, 0)] {
            let mut transfer = start(512, window, 9999);
            transfer.receive(&Packet::Ack(0));
            transfer.receive(&Packet::Ack(1));
            assert_eq!(
                (0..5).filter(|_| transfer.receive(&Packet::Ack(1)) != TransferStep::Wait).count(),
                resends
            );
        }
    }

    #[test]
    fn a_silent_client_is_given_up() {
        let mut transfer = start(512, 1, 10);
        assert_eq!(
            (0..20).position(|_| transfer.time_out() == TransferStep::End(TransferEnd::TimedOut)),
            Some(MAX_RESENDS as usize)
        );
    }

    #[test]
    fn silence_is_a_failure_only_before_the_last_window() {
        for (acks, end) in [(&[0][..], TransferEnd::TimedOut), (&[0, 4], TransferEnd::Unconfirmed)]
        {
            let mut transfer = start(512, 4, 7 * 512);
            for &block in acks {
                transfer.receive(&Packet::Ack(block));
            }
            for _ in 0..MAX_RESENDS {
                transfer.time_out();
            }
            assert_eq!(transfer.time_out(), TransferStep::End(end));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_file_arrives_whole_despite_loss(block in 8..40_u64, window in 1..9_u64, length in 0..600_usize, losses in prop::collection::vec(prop::bool::weighted(0.1), 300)) {
            let transfer = start(block, window, length);
            let mut losses = losses.into_iter();
            prop_assert_eq!(transfer.file.to_vec(), download(transfer, || losses.next().unwrap_or(false)));
        }
    }
}
