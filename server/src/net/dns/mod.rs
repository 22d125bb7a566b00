//! The DNS service: sockets and messages. hickory reads and writes the messages, and asks the
//! site's resolvers.
//!
//! hickory's own listener is not used. It logs every query, takes any number of connections, and
//! answers strangers with a refusal, while the nodes' networks may change as the head runs.

mod quota;
mod upstream;
mod zone;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hickory_resolver::proto::op::{Edns, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, RecordType};
use quota::Quota;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use upstream::Upstreams;
use zone::{Answer, Zone};

use crate::config::Config;
use crate::state::live_config::LiveConfig;
use crate::state::names::Names;

const PORT: u16 = 53;
/// A datagram of this size is fragmented on no usual path.
const MAX_DATAGRAM_BYTES: u16 = 1232;
/// A connection has this long for each question and its answer.
const EXCHANGE_TIME: Duration = Duration::from_secs(10);

pub struct DnsSockets {
    head: Ipv4Addr,
    udp: UdpSocket,
    tcp: TcpListener,
}

pub async fn bind(head: Ipv4Addr, config: &Config) -> Result<DnsSockets> {
    ensure!(
        !config.names_own_server(|network| &network.dns),
        "the head serves no names on {head}: `dns` names this machine, so port {PORT} is left to \
         your own DNS server. For the nodes' names, stop that server and take it out of `dns`"
    );
    let open = async {
        let udp = UdpSocket::bind((head, PORT)).await?;
        socket2::SockRef::from(&udp).set_recv_buffer_size(4 << 20)?;
        std::io::Result::Ok(DnsSockets { head, udp, tcp: TcpListener::bind((head, PORT)).await? })
    };
    open.await.with_context(|| {
        format!(
            "the nodes cannot find each other by name: the head cannot serve DNS on {head}, \
             port {PORT}. Free the port, which `ss -tulpn` shows, and restart the head"
        )
    })
}

pub struct DnsServer {
    config: Arc<LiveConfig>,
    names: Arc<Names>,
    upstreams: Upstreams,
    /// These are the questions that wait for the site's resolvers.
    passed_on: Quota<64, 2048>,
    connections: Quota<16, 1024>,
}

/// A query, and how it reached us.
struct Exchange {
    request: Message,
    client: Ipv4Addr,
    head: Ipv4Addr,
}

impl DnsServer {
    pub fn new(config: Arc<LiveConfig>, names: Arc<Names>) -> Self {
        Self {
            config,
            names,
            upstreams: Upstreams::default(),
            passed_on: Quota::default(),
            connections: Quota::default(),
        }
    }

    pub async fn serve(self: Arc<Self>, DnsSockets { head, udp, tcp }: DnsSockets) {
        tokio::join!(self.serve_udp(Arc::new(udp), head), self.serve_tcp(tcp, head));
    }

    fn admitted(&self, sender: SocketAddr) -> Option<Ipv4Addr> {
        let SocketAddr::V4(sender) = sender else { return None };
        self.config.get().network_of(*sender.ip()).map(|_| *sender.ip())
    }

    async fn serve_udp(self: &Arc<Self>, socket: Arc<UdpSocket>, head: Ipv4Addr) {
        let mut packet = [0; MAX_DATAGRAM_BYTES as usize];
        loop {
            let Ok((length, sender)) = socket.recv_from(&mut packet).await else { continue };
            let Some(client) = self.admitted(sender) else { continue };
            let Some(exchange) = Exchange::read(&packet[..length], client, head) else { continue };
            let limit = exchange.request.max_payload().min(MAX_DATAGRAM_BYTES);
            // Clients ask again if this is lost.
            let send = move |socket: &UdpSocket, response: Message| {
                let _ = encode(&response, limit).map(|bytes| socket.try_send_to(&bytes, sender));
            };
            if let Some(response) = self.answer_alone(&exchange).await {
                send(&socket, response);
            } else if let Some(permit) = self.passed_on.take(client) {
                let (this, socket) = (self.clone(), socket.clone());
                tokio::spawn(async move {
                    send(&socket, this.pass_on(&exchange).await);
                    drop(permit);
                });
            } else {
                send(&socket, exchange.response(ResponseCode::ServFail.into()));
            }
        }
    }

    async fn serve_tcp(self: &Arc<Self>, listener: TcpListener, head: Ipv4Addr) {
        loop {
            let Ok((mut stream, sender)) = listener.accept().await else {
                // The head may be out of files for a moment.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some(client) = self.admitted(sender) else { continue };
            let Some(permit) = self.connections.take(client) else { continue };
            let this = self.clone();
            tokio::spawn(async move {
                while let Ok(Some(())) =
                    timeout(EXCHANGE_TIME, this.answer_on(&mut stream, client, head)).await
                {
                }
                drop(permit);
            });
        }
    }

    /// Answers one question, or returns `None` if the connection should end.
    async fn answer_on(
        &self,
        stream: &mut TcpStream,
        client: Ipv4Addr,
        head: Ipv4Addr,
    ) -> Option<()> {
        let length = stream.read_u16().await.ok().filter(|bytes| *bytes <= MAX_DATAGRAM_BYTES)?;
        let mut packet = vec![0; length.into()];
        stream.read_exact(&mut packet).await.ok()?;
        let exchange = Exchange::read(&packet, client, head)?;
        let response = match self.answer_alone(&exchange).await {
            Some(response) => response,
            None => self.pass_on(&exchange).await,
        };
        let bytes = encode(&response, u16::MAX)?;
        let length = u16::try_from(bytes.len()).ok()?.to_be_bytes();
        stream.write_all(&[&length[..], &bytes].concat()).await.ok()
    }

    /// Returns `None` if the site's resolvers must be asked.
    async fn answer_alone(&self, exchange: &Exchange) -> Option<Message> {
        let Exchange { request, client, head } = exchange;
        let refuse = |code: ResponseCode| Some(exchange.response(code.into()));
        let query = match &request.queries[..] {
            _ if request.metadata.op_code != OpCode::Query => return refuse(ResponseCode::NotImp),
            _ if request.version() != 0 => return refuse(ResponseCode::BADVERS),
            [query] => query,
            _ => return refuse(ResponseCode::FormErr),
        };
        let is_transfer = [RecordType::AXFR, RecordType::IXFR].contains(&query.query_type);
        if is_transfer || query.query_class != DNSClass::IN {
            return refuse(ResponseCode::Refused);
        }
        let (table, config) = (self.names.table().await, self.config.get());
        let zone =
            Zone { config: &config, table: &table, head_names: &self.names.of_head, head: *head };
        if let Some(answer) = zone.answer(query) {
            let mut response = exchange.response(answer);
            response.metadata.authoritative = true;
            return Some(response);
        }
        // The head's own resolver may have been pointed at us, and would get its question back.
        let is_own = config.interfaces.iter().any(|own| own.address.addr() == *client);
        if is_own { refuse(ResponseCode::Refused) } else { None }
    }

    async fn pass_on(&self, exchange: &Exchange) -> Message {
        let config = self.config.get();
        let answer = match exchange.request.queries.first().zip(config.network_of(exchange.client))
        {
            Some((query, network)) => self.upstreams.ask(query, network, &config).await,
            None => ResponseCode::Refused.into(),
        };
        exchange.response(answer)
    }
}

impl Exchange {
    /// A response gets no response, or two servers could keep each other busy.
    fn read(packet: &[u8], client: Ipv4Addr, head: Ipv4Addr) -> Option<Self> {
        let request = Message::from_vec(packet).ok()?;
        let is_query = request.metadata.message_type == MessageType::Query;
        is_query.then_some(Self { request, client, head })
    }

    fn response(&self, answer: Answer) -> Message {
        let request = &self.request;
        let mut response = Message::response(request.metadata.id, request.metadata.op_code);
        response.metadata = Metadata::response_from_request(&request.metadata);
        response.metadata.recursion_available = true;
        response.metadata.response_code = answer.code;
        response.queries.extend(request.queries.first().cloned());
        response.answers = answer.records;
        response.authorities.extend(answer.soa);
        if request.edns.is_some() {
            response.edns.insert(Edns::new()).set_max_payload(MAX_DATAGRAM_BYTES);
        }
        response
    }
}

/// A response that is too long loses its records, and the client then asks again by TCP.
fn encode(response: &Message, most_bytes: u16) -> Option<Vec<u8>> {
    let whole = response.to_vec().ok().filter(|bytes| bytes.len() <= most_bytes.into());
    whole.or_else(|| response.truncate().to_vec().ok())
}
