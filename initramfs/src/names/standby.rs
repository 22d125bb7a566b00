//! Passes DNS queries on to the head, and repeats the head's last answer while the head is away.
//!
//! systemd-resolved can serve stale records too, but only after a timeout as long as a program's
//! own, and never the answer that a node has no IPv6 address. Each lookup would stall or fail.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::machine;

pub const MODE: &str = "dns-standby";
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 153);
const PORT: u16 = 53;

/// The last answer is repeated if the head is silent for this long.
const PATIENCE: Duration = Duration::from_millis(500);
/// A query is sent this often, with [`PATIENCE`] each time. That ends before a program gives up.
const ATTEMPTS: usize = 9;
const CONNECTION_TIME: Duration = Duration::from_secs(30);
const MAX_PENDING: usize = 512;
/// This holds the address, the lack of an IPv6 address, and the name of some 10,000 nodes.
const GENERATION_BYTES: usize = 6 << 20;
const BYTES_PER_ENTRY: usize = 100;

const MAX_DATAGRAM_BYTES: usize = 1232;
const HEADER_BYTES: usize = 12;
const IS_RESPONSE: u8 = 0x80;
const NO_ERROR: u8 = 0;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;

/// Answers by their question. One that nobody asks for is dropped after two generations.
#[derive(Default)]
struct LastAnswers {
    recent: HashMap<Vec<u8>, Vec<u8>>,
    recent_bytes: usize,
    older: HashMap<Vec<u8>, Vec<u8>>,
}

impl LastAnswers {
    fn put(&mut self, question: Vec<u8>, answer: Vec<u8>) {
        if self.recent_bytes > GENERATION_BYTES {
            *self = Self { older: std::mem::take(&mut self.recent), ..Self::default() };
        }
        let overhead = question.len() + BYTES_PER_ENTRY;
        self.recent_bytes += overhead + answer.len();
        if let Some(replaced) = self.recent.insert(question, answer) {
            self.recent_bytes -= overhead + replaced.len();
        }
    }

    fn get(&mut self, question: &[u8]) -> Option<Vec<u8>> {
        let answer = self.recent.get(question).or(self.older.get(question))?.clone();
        self.put(question.into(), answer.clone());
        Some(answer)
    }
}

/// Returns the only question of a message, with its name in lower case.
fn question_of(message: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = message.split_first_chunk::<HEADER_BYTES>()?;
    let mut end = 0;
    while let length @ 1.. = *body.get(end).filter(|length| **length < 64)? {
        end += 1 + usize::from(length);
    }
    let (name, type_and_class) = body.get(..end + 5)?.split_at(end);
    (header[4..6] == [0, 1]).then(|| [&name.to_ascii_lowercase(), type_and_class].concat())
}

fn is_conclusive(reply: &[u8]) -> bool {
    reply.get(3).is_some_and(|flags| [NO_ERROR, NO_SUCH_NAME].contains(&(flags & 15)))
}

struct Standby {
    head: SocketAddr,
    socket: UdpSocket,
    answers: Mutex<LastAnswers>,
}

impl Standby {
    fn answers(&self) -> MutexGuard<'_, LastAnswers> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run(self: Arc<Self>) {
        let pending = Arc::new(Semaphore::new(MAX_PENDING));
        let mut packet = [0; MAX_DATAGRAM_BYTES];
        loop {
            let Ok((length, client)) = self.socket.recv_from(&mut packet).await else { continue };
            let query = packet[..length].to_vec();
            let Some(question) = question_of(&query).filter(|_| query[2] & IS_RESPONSE == 0) else {
                continue;
            };
            let Ok(permit) = pending.clone().try_acquire_owned() else { continue };
            let this = self.clone();
            tokio::spawn(async move {
                let (answer, is_repeated) = this.answer(&query, &question).await;
                let _ = this.socket.send_to(&answer, client).await;
                // The head may only be slow, and would then never get to correct the old answer.
                if is_repeated {
                    this.ask_head(&query, &question, ATTEMPTS).await;
                }
                drop(permit);
            });
        }
    }

    /// Also says whether the answer is an earlier one.
    async fn answer(&self, query: &[u8], question: &[u8]) -> (Vec<u8>, bool) {
        let question_bytes = HEADER_BYTES..HEADER_BYTES + question.len();
        let last = self.answers().get(question);
        let attempts = if last.is_some() { 1 } else { ATTEMPTS };
        match (self.ask_head(query, question, attempts).await, last) {
            (Some(fresh), _) if is_conclusive(&fresh) => (fresh, false),
            (_, Some(mut last)) => {
                last[..2].copy_from_slice(&query[..2]);
                last[question_bytes.clone()].copy_from_slice(&query[question_bytes]);
                (last, true)
            }
            (Some(failure), None) => (failure, false),
            // The query's own EDNS record stays, or systemd-resolved would think less of us.
            (None, None) => {
                let flags = [query[2] | IS_RESPONSE, SERVER_FAILURE];
                ([&query[..2], &flags, &query[4..]].concat(), false)
            }
        }
    }

    /// Returns the head's reply, and remembers it unless it is a failure.
    async fn ask_head(&self, query: &[u8], question: &[u8], attempts: usize) -> Option<Vec<u8>> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await.ok()?;
        socket.connect(self.head).await.ok()?;
        let mut packet = [0; MAX_DATAGRAM_BYTES];
        for _ in 0..attempts {
            socket.send(query).await.ok()?;
            let Ok(received) = timeout(PATIENCE, socket.recv(&mut packet)).await else { continue };
            let reply = &packet[..received.ok()?];
            if question_of(reply).is_some_and(|own| own == question) && reply[..2] == query[..2] {
                if is_conclusive(reply) {
                    self.answers().put(question.into(), reply.into());
                }
                return Some(reply.into());
            }
        }
        None
    }
}

/// Only an answer that is too long for a datagram comes by TCP, and none of those is a node's.
async fn pass_connections(listener: TcpListener, head: SocketAddr) {
    let pending = Arc::new(Semaphore::new(MAX_PENDING / 8));
    while let Ok(permit) = pending.clone().acquire_owned().await {
        let Ok((mut client, _)) = listener.accept().await else {
            sleep(PATIENCE).await;
            continue;
        };
        tokio::spawn(timeout(CONNECTION_TIME, async move {
            let _permit = permit;
            tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(head).await?).await
        }));
    }
}

pub fn serve() -> Result<()> {
    let head = machine::kernel_args()?.head.context("no head booted this node")?;
    let head = SocketAddr::from((*head.http.ip(), PORT));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let cannot_listen = || format!("cannot listen at {ADDRESS}, port {PORT}");
        let socket = UdpSocket::bind((ADDRESS, PORT)).await.with_context(cannot_listen)?;
        let listener = TcpListener::bind((ADDRESS, PORT)).await.with_context(cannot_listen)?;
        let standby = Arc::new(Standby { head, socket, answers: Mutex::default() });
        tokio::join!(standby.run(), pass_connections(listener, head));
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(id: u8, name: &[u8; 4]) -> Vec<u8> {
        [&[0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 4][..], name, &[0, 0, 1, 0, 1]].concat()
    }

    fn reply(query: &[u8], code: u8, records: &[u8]) -> Vec<u8> {
        [&query[..2], &[0x81, code], &query[4..], records].concat()
    }

    #[tokio::test]
    async fn the_last_answer_stands_in_for_a_head_that_fails_is_silent_or_is_gone() {
        let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
        let head = bind().await.unwrap();
        let socket = bind().await.unwrap();
        let standby =
            Standby { head: head.local_addr().unwrap(), socket, answers: Mutex::default() };
        let ask = async |query: &[u8]| standby.answer(query, &question_of(query).unwrap()).await.0;
        let first = query(1, b"rig1");
        for (code, records, expected) in
            [(0, b"old", b"old"), (0, b"new", b"new"), (2, b"---", b"new")]
        {
            let answer = async {
                let (_, client) = head.recv_from(&mut [0; 100]).await.unwrap();
                head.send_to(&reply(&first, code, records), client).await.unwrap();
            };
            assert_eq!(tokio::join!(ask(&first), answer).0, reply(&first, 0, expected));
        }
        let again = query(2, b"RIG1");
        assert_eq!(ask(&again).await, reply(&again, 0, b"new"));
        drop(head);
        assert_eq!(ask(&again).await, reply(&again, 0, b"new"));
        let other = query(3, b"rig2");
        assert_eq!(ask(&other).await, reply(&other, SERVER_FAILURE, b""));
    }

    #[test]
    fn a_name_in_use_outlasts_any_number_of_others_within_bounded_memory() {
        let mut answers = LastAnswers::default();
        answers.put(b"used".into(), b"answer".into());
        for number in 0..20_000_u32 {
            answers.put(number.to_be_bytes().into(), vec![0; 1000]);
            assert!(number % 1000 > 0 || answers.get(b"used").is_some());
        }
        assert_eq!(answers.get(&[0; 4]), None);
    }

    #[test]
    fn no_damage_to_a_query_leads_past_its_end() {
        let whole = query(1, b"rig1");
        assert!((0..whole.len()).all(|length| question_of(&whole[..length]).is_none()));
        for (place, byte) in (0..whole.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut damaged = whole.clone();
            damaged[place] = byte;
            assert!(
                question_of(&damaged).is_none_or(|own| HEADER_BYTES + own.len() <= whole.len())
            );
        }
    }
}
