//! Gives the coordinator its sockets and its clock, on threads of sender 0.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{Backlog, Shutdown, listen, shutdown};

use super::coordinator::{Coordinator, Recipients};
use super::link::{AuthenticatedStream, Encoded, Link};
use super::messages::{CoordinatorMessage, RankMessage};
use super::noise::{ConnectionRole, JobKey};
use crate::rank::Rank;
use crate::seal::JobSecret;

const TICK: Duration = Duration::from_millis(100);
/// The most connections that have yet to prove the key. Further ones wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

enum ServerEvent {
    /// A peer has proved the key. The address is the one at which it reached us.
    Connected(AuthenticatedStream, IpAddr),
    Received(usize, Result<RankMessage, String>),
    Stop,
}

/// Dropping the server ends the job.
pub struct CoordinatorServer {
    events: Sender<ServerEvent>,
    listener: Arc<TcpListener>,
    threads: Vec<JoinHandle<()>>,
}

impl CoordinatorServer {
    pub fn start(listener: TcpListener, key: &JobKey, timeout: Duration) -> Result<Self> {
        listen(&listener, Backlog::MAXCONN)?;
        let listener = Arc::new(listener);
        let (events, inbox) = mpsc::channel();
        let mut router = MessageRouter {
            coordinator: Coordinator::new(JobSecret::random()?, timeout, Instant::now()),
            events: events.clone(),
            timeout,
            links: Vec::new(),
            rank_by_link: HashMap::new(),
            ranks: BTreeMap::new(),
        };
        let accepting = {
            let listener = listener.clone();
            let key = key.clone();
            let events = events.clone();
            move || accept(&listener, &key, &events)
        };
        let threads = vec![
            thread::Builder::new().spawn(move || router.run(&inbox))?,
            thread::Builder::new().spawn(accepting)?,
        ];
        Ok(Self { events, listener, threads })
    }
}

impl Drop for CoordinatorServer {
    fn drop(&mut self) {
        let _ = self.events.send(ServerEvent::Stop);
        // This wakes the thread that waits in `accept`.
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// A caller without the key is turned away, and the job goes on.
fn accept(listener: &TcpListener, key: &JobKey, events: &Sender<ServerEvent>) {
    let handshakes = Arc::new(());
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => return,
            Err(_) => {
                thread::sleep(TICK);
                continue;
            }
        };
        let key = key.clone();
        let events = events.clone();
        let running = handshakes.clone();
        let _ = thread::Builder::new().spawn(move || -> Result<()> {
            let _running = running;
            let address = stream.local_addr()?.ip().to_canonical();
            let stream = AuthenticatedStream::new(
                stream,
                &key,
                ConnectionRole::Listener,
                HANDSHAKE_TIMEOUT,
            )?;
            events.send(ServerEvent::Connected(stream, address)).ok().context("the job is over")
        });
        while Arc::strong_count(&handshakes) > MAX_HANDSHAKES {
            thread::sleep(TICK);
        }
    }
}

/// Passes messages between the coordinator and the ranks' connections.
struct MessageRouter {
    coordinator: Coordinator,
    events: Sender<ServerEvent>,
    timeout: Duration,
    links: Vec<Link>,
    /// The rank that has joined on each link.
    rank_by_link: HashMap<usize, Rank>,
    ranks: BTreeMap<Rank, usize>,
}

impl MessageRouter {
    fn run(&mut self, inbox: &Receiver<ServerEvent>) {
        if let Err(error) = self.serve(inbox) {
            self.send_to(Recipients::All, &CoordinatorMessage::Failed(format!("{error:#}")));
        }
        self.links.iter_mut().for_each(Link::hang_up);
    }

    fn serve(&mut self, inbox: &Receiver<ServerEvent>) -> Result<()> {
        loop {
            let messages = match inbox.recv_timeout(TICK) {
                Ok(ServerEvent::Connected(stream, address)) => {
                    let events = self.events.clone();
                    let number = self.links.len();
                    let deliver = move |received| {
                        let _ = events.send(ServerEvent::Received(number, received));
                    };
                    self.links.push(stream.start(self.timeout, deliver)?);
                    if !address.is_loopback() {
                        self.coordinator.host = Some(address);
                    }
                    Vec::new()
                }
                Ok(ServerEvent::Received(link, received)) => {
                    match (self.rank_of(link, &received), received) {
                        (Some(rank), Ok(report)) => {
                            self.coordinator.take(rank, report, Instant::now())?
                        }
                        (Some(rank), Err(loss)) => {
                            self.coordinator.note_disconnect(rank, &loss).map(|()| vec![])?
                        }
                        (None, _) => Vec::new(),
                    }
                }
                Ok(ServerEvent::Stop) => anyhow::bail!("{} is gone", Rank::HOST),
                Err(_) => Vec::new(),
            };
            for (recipients, message) in messages {
                self.send_to(recipients, &message);
                if matches!(message, CoordinatorMessage::Ended) {
                    return Ok(());
                }
            }
            self.coordinator.check_deadline(Instant::now())?;
        }
    }

    /// Returns the link's rank. A second process that claims a rank is turned away, and the job
    /// goes on.
    fn rank_of(&mut self, link: usize, received: &Result<RankMessage, String>) -> Option<Rank> {
        if let (None, Ok(RankMessage::Join(join))) = (self.rank_by_link.get(&link), received) {
            let refusal = match self.ranks.contains_key(&join.rank) {
                true => Some(format!("the job has a {} already", join.rank)),
                false => self.coordinator.has_begun().then(|| "the job has all its ranks".into()),
            };
            if let Some(refusal) = refusal {
                self.links[link].send(Encoded::new(&CoordinatorMessage::Failed(refusal)));
                return None;
            }
            self.ranks.insert(join.rank, link);
            self.rank_by_link.insert(link, join.rank);
        }
        self.rank_by_link.get(&link).copied()
    }

    fn send_to(&self, recipients: Recipients, message: &CoordinatorMessage) {
        let encoded = Encoded::new(message);
        let send = |link: &Link| link.send(encoded.clone());
        match recipients {
            Recipients::All => self.links.iter().for_each(send),
            Recipients::Side(side) => (self.ranks.range(side.rank(0)..=side.rank(u32::MAX)))
                .for_each(|(_, &link)| send(&self.links[link])),
            Recipients::One(rank) => {
                self.ranks.get(&rank).into_iter().for_each(|&link| send(&self.links[link]))
            }
        }
    }
}
