//! Holds a command's output until the head has it. The command never waits for the head.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rigboot_spool::logs::gap_note;

/// The start of the output is never dropped, since it often says how the command was set up.
const START_BYTES: usize = 1 << 20;
const END_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Unsent {
    printed: usize,
    start: VecDeque<u8>,
    dropped: u64,
    end: VecDeque<u8>,
}

#[derive(Default)]
pub struct LogBuffer(Mutex<Unsent>);

impl LogBuffer {
    pub fn push(&self, bytes: &[u8]) {
        let unsent = &mut *self.0.lock();
        let (early, late) =
            bytes.split_at(START_BYTES.saturating_sub(unsent.printed).min(bytes.len()));
        unsent.printed = unsent.printed.saturating_add(bytes.len());
        unsent.start.extend(early);
        unsent.end.extend(late);
        let excess = unsent.end.len().saturating_sub(END_BYTES);
        unsent.end.drain(..excess);
        unsent.dropped += excess as u64;
    }

    /// Returns the number of bytes that the command has printed.
    pub fn printed(&self) -> usize {
        self.0.lock().printed
    }

    /// Returns all that is waiting, with a note in the place of what was dropped.
    pub fn take(&self) -> Vec<u8> {
        let unsent = &mut *self.0.lock();
        let mut bytes = Vec::from(std::mem::take(&mut unsent.start));
        if unsent.dropped > 0 {
            bytes.extend(gap_note(std::mem::take(&mut unsent.dropped)).bytes());
        }
        bytes.append(&mut std::mem::take(&mut unsent.end).into());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_loses_its_middle_and_says_so() {
        let buffer = LogBuffer::default();
        buffer.push(b"begun");
        assert_eq!(buffer.take(), b"begun");
        (b'a'..b'h').for_each(|letter| buffer.push(&vec![letter; 1 << 20]));
        let text = String::from_utf8(buffer.take()).unwrap();
        let (start, end) = text.split_once(&gap_note((2 << 20) + 5)).unwrap();
        assert_eq!((start.len(), end.len(), &end[..1]), (START_BYTES - 5, END_BYTES, "d"));
        assert!(buffer.take().is_empty());
    }
}
