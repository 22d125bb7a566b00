//! A rank's connection to the coordinator.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use backon::{BlockingRetryable, ConstantBuilder};
use clap::ValueEnum;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rigboot_formats::text::printable;

use super::link::{AuthenticatedStream, Encoded, Link};
use super::messages::{CoordinatorMessage, Join, RankMessage, Welcome};
use super::noise::ConnectionRole;
use super::server::CoordinatorServer;
use crate::fabric::{Endpoint, Provider};
use crate::launch::{Interrupt, RankOptions};
use crate::layout::Inventory;
use crate::rank::Rank;
use crate::transport::{Chooser, Transport, Usable};

const TICK: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the coordinator has to say who was first at fault.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_CAUSE_LENGTH: usize = 2000;

pub struct CoordinatorClient {
    pub rank: Rank,
    pub timeout: Duration,
    pub interrupt: Option<Interrupt>,
    /// Whether the job has ended without a fault.
    pub has_ended: bool,
    last_interrupt_check: Instant,
    last_progress_report: Instant,
    link: Link,
    inbox: mpsc::Receiver<Result<CoordinatorMessage, String>>,
    /// Why the job cannot go on.
    failure: Option<String>,
    chooser: Chooser,
    /// This field is dropped after the link, so that the server hears our last report before it
    /// stops.
    _server: Option<CoordinatorServer>,
}

impl CoordinatorClient {
    /// Returns once all ranks have joined.
    pub fn join(options: &RankOptions, inventory: Inventory) -> Result<(Self, Welcome)> {
        let RankOptions { at, rank, ranks, key, timeout, .. } = options;
        allow_many_sockets();
        let server =
            (*rank == Rank::HOST).then(|| CoordinatorServer::start(listen(at)?, key, *timeout));
        let server = server.transpose().with_context(|| format!("cannot listen at {at}"))?;
        let stream = connect(options)?;
        let address = stream.local_addr()?.ip().to_canonical();
        let (messages, inbox) = mpsc::channel();
        let link = AuthenticatedStream::new(stream, key, ConnectionRole::Caller, *timeout)
            .and_then(|stream| {
                stream.start(*timeout, move |message| {
                    let _ = messages.send(message);
                })
            })
            .with_context(|| format!("cannot join {} at {at}", Rank::HOST))?;
        let mut client = Self {
            rank: *rank,
            timeout: *timeout,
            interrupt: options.interrupt.clone(),
            has_ended: false,
            last_interrupt_check: Instant::now(),
            last_progress_report: Instant::now(),
            link,
            inbox,
            failure: None,
            chooser: Chooser::new(options, address),
            _server: server,
        };
        let (providers, without_rdma, failure) = match client.chooser.probe() {
            Ok(Usable { providers, without_rdma }) => (providers, without_rdma, None),
            Err(error) => (Provider::value_variants().into(), None, Some(error)),
        };
        // A rank without a device joins all the same, so that the others learn of it at once.
        client.send(&RankMessage::Join(Join {
            rank: *rank,
            ranks: *ranks,
            providers,
            without_rdma,
            inventory,
        }));
        let welcome =
            client.guard(|client| match failure.map_or_else(|| client.next(), Err)? {
                CoordinatorMessage::Welcome(welcome) => Ok(welcome),
                _ => Err(out_of_turn()),
            })?;
        if address.is_loopback() {
            client.chooser.route = welcome.host.unwrap_or(address);
        }
        Ok((client, welcome))
    }

    pub fn open_endpoint(&self, welcome: &Welcome) -> Result<(Endpoint, Transport)> {
        let cause = welcome.without_rdma.as_deref().map(|cause| printable(cause, MAX_CAUSE_LENGTH));
        self.chooser.open(welcome.provider, welcome.peers as usize, cause.as_deref())
    }

    /// Returns a name for the NIC, which is the same for all ranks that share it.
    pub fn nic_name(&self, transport: &Transport) -> String {
        format!("{} {}", self.chooser.route, transport.device)
    }

    pub fn send(&self, report: &RankMessage) {
        self.link.send(Encoded::new(report));
    }

    /// Returns the next message, if one comes in time. The job's end is an error, whatever its
    /// cause.
    pub fn poll(&mut self, max_wait: Duration) -> Result<Option<CoordinatorMessage>> {
        if let Some(failure) = &self.failure {
            bail!("{failure}");
        }
        let failure = match self.inbox.recv_timeout(max_wait) {
            Ok(Ok(CoordinatorMessage::Failed(cause))) => printable(&cause, MAX_CAUSE_LENGTH),
            Ok(Ok(CoordinatorMessage::Ended)) => {
                self.has_ended = true;
                format!("{} has ended the job", Rank::HOST)
            }
            Ok(Ok(message)) => return Ok(Some(message)),
            Ok(Err(loss)) => format!("{} {loss}", Rank::HOST),
            Err(RecvTimeoutError::Disconnected) => format!("{} is gone", Rank::HOST),
            Err(RecvTimeoutError::Timeout) => return Ok(None),
        };
        bail!("{}", self.failure.insert(failure))
    }

    /// Checks at most once a tick, since in Python the check waits for the interpreter's lock.
    pub fn check_interrupt(&mut self) -> Result<()> {
        if self.last_interrupt_check.elapsed() < TICK {
            return Ok(());
        }
        self.last_interrupt_check = Instant::now();
        self.interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt())
    }

    /// Tells the coordinator now and then that a long task is advancing, and fails if the job has.
    pub fn report_progress(&mut self) -> Result<()> {
        if self.last_progress_report.elapsed() > self.timeout / 4 {
            self.last_progress_report = Instant::now();
            self.send(&RankMessage::Working);
        }
        self.check_interrupt()?;
        self.check()
    }

    /// Waits without a deadline. The coordinator keeps the deadlines, and its own silence is an
    /// error.
    pub fn next(&mut self) -> Result<CoordinatorMessage> {
        loop {
            if let Some(message) = self.poll(TICK)? {
                return Ok(message);
            }
            self.check_interrupt()?;
        }
    }

    /// Runs `work`. If that fails, so does the job, and the error is the one that all ranks get:
    /// what went wrong here may be only the result of another rank's fault.
    pub fn guard<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).map_err(|error| self.abort(&format!("{error:#}")))
    }

    pub fn abort(&mut self, cause: &str) -> anyhow::Error {
        self.send(&RankMessage::Abort(cause.into()));
        let deadline = Instant::now() + FAILURE_REPORT_TIMEOUT;
        while let Ok(Some(_)) = self.poll(deadline.saturating_duration_since(Instant::now())) {}
        anyhow!("{}", self.failure.get_or_insert_with(|| cause.into()))
    }

    /// Fails if the job has failed. No message from the coordinator may be due.
    pub fn check(&mut self) -> Result<()> {
        match self.poll(Duration::ZERO) {
            _ if self.has_ended => Ok(()),
            message => message?.map_or(Ok(()), |_| Err(out_of_turn())),
        }
    }

    pub fn leave(mut self) {
        self.send(&RankMessage::Leave);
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
fn connect(RankOptions { at, timeout, interrupt, .. }: &RankOptions) -> Result<TcpStream> {
    let started = Instant::now();
    let mut interruption = Ok(());
    let stream = (|| connect_once(at))
        .retry(ConstantBuilder::new().with_delay(TICK).without_max_times())
        .when(|_| {
            interruption = interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt());
            interruption.is_ok() && started.elapsed() < *timeout
        })
        .call();
    interruption?;
    stream.with_context(|| format!("{} did not answer at {at} within {timeout:?}", Rank::HOST))
}

fn connect_once(at: &str) -> std::io::Result<TcpStream> {
    let mut outcome = Err(std::io::ErrorKind::NotFound.into());
    for address in at.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    outcome
}
