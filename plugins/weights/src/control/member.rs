//! A rank's connection to the coordinator.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::host::Host;
use super::link::{Encoded, End, Greeted, Link};
use super::messages::{Join, Order, Report, Welcome};
use crate::fabric::{Endpoint, Nic, Provider};
use crate::launch::{Interrupt, Options};
use crate::layout::Inventory;
use crate::rank::Rank;

const TICK: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the coordinator has to say who was first at fault.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Member {
    pub rank: Rank,
    pub timeout: Duration,
    pub interrupt: Option<Interrupt>,
    /// The job is over, and by no fault.
    pub has_ended: bool,
    last_interrupt_check: Instant,
    link: Link,
    inbox: mpsc::Receiver<Result<Order, String>>,
    /// Why the job cannot go on.
    verdict: Option<String>,
    device: Option<String>,
    /// Ours, on the way to the coordinator.
    address: IpAddr,
    /// After the link, so that it hears our last report before it stops.
    _host: Option<Host>,
}

impl Member {
    /// Returns once all ranks have joined.
    pub fn join(options: &Options, inventory: Inventory) -> Result<(Self, Welcome)> {
        let Options { at, rank, ranks, key, timeout, .. } = options;
        allow_many_sockets();
        let host = (*rank == Rank::HOST).then(|| Host::start(listen(at)?, key, *timeout));
        let host = host.transpose().with_context(|| format!("cannot listen at {at}"))?;
        let stream = connect(options)?;
        let address = stream.local_addr()?.ip().to_canonical();
        let (orders, inbox) = mpsc::channel();
        let link = Greeted::new(stream, key, End::Caller, *timeout)
            .and_then(|greeted| greeted.start(*timeout, move |order| drop(orders.send(order))))
            .with_context(|| format!("cannot join {} at {at}", Rank::HOST))?;
        let mut member = Self {
            rank: *rank,
            timeout: *timeout,
            interrupt: options.interrupt.clone(),
            has_ended: false,
            last_interrupt_check: Instant::now(),
            link,
            inbox,
            verdict: None,
            device: options.device.clone(),
            address,
            _host: host,
        };
        let providers = member.usable(options.provider);
        let (join, failure) = match providers {
            Ok(providers) => (providers, None),
            Err(error) => (Provider::value_variants().into(), Some(error)),
        };
        // A rank without a device joins all the same, so that the others learn of it at once.
        member.send(&Report::Join(Join { rank: *rank, ranks: *ranks, providers: join, inventory }));
        let welcome =
            member.guard(|member| match failure.map_or_else(|| member.next(), Err)? {
                Order::Welcome(welcome) => Ok(welcome),
                _ => Err(out_of_turn()),
            })?;
        if member.address.is_loopback() {
            member.address = welcome.host.unwrap_or(member.address);
        }
        Ok((member, welcome))
    }

    fn usable(&self, chosen: Option<Provider>) -> Result<Vec<Provider>> {
        let (mut usable, mut last_error) = (Vec::new(), None);
        for &provider in chosen.as_ref().map_or(&Provider::AUTOMATIC[..], std::slice::from_ref) {
            // A card that is listed may still refuse an endpoint, and Ethernet should then take over.
            let is_rdma = matches!(provider, Provider::Efa | Provider::Verbs);
            let probe = |nic| if is_rdma { Endpoint::open(nic, 1).map(drop) } else { Ok(()) };
            match Nic::find(provider, self.device.as_deref(), self.address).and_then(probe) {
                Ok(()) => usable.push(provider),
                Err(error) => last_error = Some(error),
            }
        }
        last_error.filter(|_| usable.is_empty()).map_or(Ok(usable), Err)
    }

    /// With a name that ranks have in common if they share a link.
    pub fn open_endpoint(&self, welcome: &Welcome) -> Result<(Endpoint, String)> {
        let nic = Nic::find(welcome.provider, self.device.as_deref(), self.address)?;
        let name = format!("{} {}", self.address, nic.name);
        Ok((Endpoint::open(nic, welcome.peers as usize)?, name))
    }

    pub fn send(&self, report: &Report) {
        self.link.send(Encoded::new(report));
    }

    /// The next order, if one comes in time. The job's end is an error, whatever its cause.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<Order>> {
        if let Some(verdict) = &self.verdict {
            bail!("{verdict}");
        }
        let verdict = match self.inbox.recv_timeout(patience) {
            Ok(Ok(Order::Failed(cause))) => rigboot_formats::text::printable(&cause, 2000),
            Ok(Ok(Order::Ended)) => {
                self.has_ended = true;
                format!("{} has ended the job", Rank::HOST)
            }
            Ok(Ok(order)) => return Ok(Some(order)),
            Ok(Err(fate)) => format!("{} {fate}", Rank::HOST),
            Err(RecvTimeoutError::Disconnected) => format!("{} is gone", Rank::HOST),
            Err(RecvTimeoutError::Timeout) => return Ok(None),
        };
        bail!("{}", self.verdict.insert(verdict))
    }

    /// At most once a tick, since in Python this waits for the interpreter's lock.
    pub fn check_interrupt(&mut self) -> Result<()> {
        if self.last_interrupt_check.elapsed() < TICK {
            return Ok(());
        }
        self.last_interrupt_check = Instant::now();
        self.interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt())
    }

    /// Needs no deadline: the coordinator keeps those, and its own silence is an error.
    pub fn next(&mut self) -> Result<Order> {
        loop {
            if let Some(order) = self.poll(TICK)? {
                return Ok(order);
            }
            self.check_interrupt()?;
        }
    }

    /// Runs `work`. If that fails, so does the job, and the error is the one that all ranks get: what
    /// went wrong here may be only the result of another rank's fault.
    pub fn guard<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).map_err(|error| self.abort(&format!("{error:#}")))
    }

    pub fn abort(&mut self, cause: &str) -> anyhow::Error {
        self.send(&Report::Abort(cause.into()));
        let deadline = Instant::now() + VERDICT_TIMEOUT;
        while let Ok(Some(_)) = self.poll(deadline.saturating_duration_since(Instant::now())) {}
        anyhow!("{}", self.verdict.get_or_insert_with(|| cause.into()))
    }

    /// Fails if the job has. No order may be due.
    pub fn check(&mut self) -> Result<()> {
        match self.poll(Duration::ZERO) {
            _ if self.has_ended => Ok(()),
            order => order?.map_or(Ok(()), |_| Err(out_of_turn())),
        }
    }

    pub fn leave(mut self) {
        self.send(&Report::Leave);
        if self.rank == Rank::HOST {
            let _ = self.poll(self.timeout);
        }
    }
}

pub fn out_of_turn() -> anyhow::Error {
    anyhow!("{} spoke out of turn", Rank::HOST)
}

/// A rank has a socket for each peer, and the usual soft limit is 1,024.
fn allow_many_sockets() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// A machine's own name often stands for a loopback address there, so a name means all addresses.
fn listen(at: &str) -> Result<TcpListener> {
    let mut address = at.to_socket_addrs()?.next().context("it has no address")?;
    if at.parse::<SocketAddr>().is_ok() || at.starts_with("localhost:") {
        return Ok(TcpListener::bind(address)?);
    }
    address.set_ip(Ipv6Addr::UNSPECIFIED.into());
    let ipv4 = |_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()));
    Ok(TcpListener::bind(address).or_else(ipv4)?)
}

/// Ranks start in any order, so this tries until the timeout.
fn connect(Options { at, timeout, interrupt, .. }: &Options) -> Result<TcpStream> {
    let started = Instant::now();
    loop {
        let attempt = at.to_socket_addrs().and_then(|addresses| {
            let mut outcome = Err(std::io::ErrorKind::NotFound.into());
            for address in addresses {
                outcome =
                    outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
            }
            outcome
        });
        if attempt.is_ok() || started.elapsed() >= *timeout {
            let silence = || format!("{} did not answer at {at} within {timeout:?}", Rank::HOST);
            return attempt.with_context(silence);
        }
        interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt())?;
        std::thread::sleep(TICK);
    }
}
