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

use super::coordinator::{Audience, Coordinator};
use super::link::{Encoded, End, Greeted, Key, Link};
use super::messages::{Order, Report};
use crate::rank::Rank;

const TICK: Duration = Duration::from_millis(100);
/// Connections that have yet to show the key. Further ones wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

enum Event {
    /// With the address at which it reached us.
    Connected(Greeted, IpAddr),
    Heard(usize, Result<Report, String>),
    Stop,
}

/// Dropping it ends the job.
pub struct Host {
    events: Sender<Event>,
    listener: Arc<TcpListener>,
    threads: Vec<JoinHandle<()>>,
}

impl Host {
    pub fn start(listener: TcpListener, key: &Key, timeout: Duration) -> Result<Self> {
        listen(&listener, Backlog::MAXCONN)?;
        let ((events, inbox), listener) = (mpsc::channel(), Arc::new(listener));
        let mut switchboard = Switchboard {
            coordinator: Coordinator::new(timeout, Instant::now()),
            events: events.clone(),
            timeout,
            links: Vec::new(),
            seats: HashMap::new(),
            ranks: BTreeMap::new(),
        };
        let (door, key, arrivals) = (listener.clone(), key.clone(), events.clone());
        let threads = vec![
            thread::Builder::new().spawn(move || switchboard.run(&inbox))?,
            thread::Builder::new().spawn(move || accept(&door, &key, &arrivals))?,
        ];
        Ok(Self { events, listener, threads })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Stop);
        // This wakes the thread that waits in `accept`.
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// A caller without the key is turned away, and the job goes on.
fn accept(listener: &TcpListener, key: &Key, events: &Sender<Event>) {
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
        let (key, events, running) = (key.clone(), events.clone(), handshakes.clone());
        let _ = thread::Builder::new().spawn(move || -> Result<()> {
            let (_running, address) = (running, stream.local_addr()?.ip().to_canonical());
            let greeted = Greeted::new(stream, &key, End::Listener, HANDSHAKE_TIMEOUT)?;
            events.send(Event::Connected(greeted, address)).ok().context("the job is over")
        });
        while Arc::strong_count(&handshakes) > MAX_HANDSHAKES {
            thread::sleep(TICK);
        }
    }
}

struct Switchboard {
    coordinator: Coordinator,
    events: Sender<Event>,
    timeout: Duration,
    links: Vec<Link>,
    /// By link.
    seats: HashMap<usize, Rank>,
    ranks: BTreeMap<Rank, usize>,
}

impl Switchboard {
    fn run(&mut self, inbox: &Receiver<Event>) {
        if let Err(error) = self.serve(inbox) {
            self.tell(Audience::All, &Order::Failed(format!("{error:#}")));
        }
        self.links.iter_mut().for_each(Link::hang_up);
    }

    fn serve(&mut self, inbox: &Receiver<Event>) -> Result<()> {
        loop {
            let orders = match inbox.recv_timeout(TICK) {
                Ok(Event::Connected(greeted, address)) => {
                    let (events, number) = (self.events.clone(), self.links.len());
                    let deliver = move |heard| drop(events.send(Event::Heard(number, heard)));
                    self.links.push(greeted.start(self.timeout, deliver)?);
                    if !address.is_loopback() {
                        self.coordinator.host = Some(address);
                    }
                    Vec::new()
                }
                Ok(Event::Heard(link, heard)) => match (self.seat(link, &heard), heard) {
                    (Some(rank), Ok(report)) => {
                        self.coordinator.take(rank, report, Instant::now())?
                    }
                    (Some(rank), Err(fate)) => {
                        self.coordinator.lose(rank, &fate).map(|()| vec![])?
                    }
                    (None, _) => Vec::new(),
                },
                Ok(Event::Stop) => anyhow::bail!("{} is gone", Rank::HOST),
                Err(_) => Vec::new(),
            };
            for (audience, order) in orders {
                self.tell(audience, &order);
                if matches!(order, Order::Ended) {
                    return Ok(());
                }
            }
            self.coordinator.check_deadline(Instant::now())?;
        }
    }

    /// The link's rank. A second process that claims one is turned away, and the job goes on.
    fn seat(&mut self, link: usize, heard: &Result<Report, String>) -> Option<Rank> {
        if let (None, Ok(Report::Join(join))) = (self.seats.get(&link), heard) {
            let refusal = match self.ranks.contains_key(&join.rank) {
                true => Some(format!("the job has a {} already", join.rank)),
                false => self.coordinator.has_begun().then(|| "the job has all its ranks".into()),
            };
            if let Some(refusal) = refusal {
                self.links[link].send(Encoded::new(&Order::Failed(refusal)));
                return None;
            }
            self.ranks.insert(join.rank, link);
            self.seats.insert(link, join.rank);
        }
        self.seats.get(&link).copied()
    }

    fn tell(&self, audience: Audience, order: &Order) {
        let message = Encoded::new(order);
        let send = |link: &Link| link.send(message.clone());
        match audience {
            Audience::All => self.links.iter().for_each(send),
            Audience::Side(side) => (self.ranks.range(side.rank(0)..=side.rank(u32::MAX)))
                .for_each(|(_, &link)| send(&self.links[link])),
            Audience::One(rank) => {
                self.ranks.get(&rank).into_iter().for_each(|&link| send(&self.links[link]))
            }
        }
    }
}
