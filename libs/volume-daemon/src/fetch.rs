//! Gets verified pieces into the cache, from the node's disk, from the peer that owns each piece,
//! or else from the head.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use rigboot_delivery::client::Endpoint;
use rigboot_formats::{Hash, Name};
use rigboot_volumes::index::{self, Parent, Piece};
use rigboot_volumes::pieces::{NoPiece, PieceClient, PieceRequest};
use rigboot_volumes::wire::{PIECES_PATH, PIECES_PROTOCOL, Peer, Traffic};
use tokio::time::{Instant, sleep, timeout};

use crate::cache::{Cache, PieceKey};
use crate::disk_cache::DiskCache;
use crate::owners::Fault;
use crate::peers::{LIST_LIFE, Peers};
use crate::volume::Volume;

/// After this many owners have failed, the head is asked.
const OWNERS_TRIED: usize = 2;
const MIN_PATIENCE: Duration = Duration::from_secs(2);
/// An owner that sends only heartbeats for this long is given up.
const MAX_PATIENCE: Duration = Duration::from_secs(60);
const HEAD_SILENCE_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Route {
    ThroughOwner,
    /// A peer's request takes this route. If it could join a request to another peer, two nodes
    /// that disagree about the owner would wait for each other.
    Head,
}

type Fetch = Shared<BoxFuture<'static, Result<Bytes, NoPiece>>>;

pub struct Fetcher {
    pub cache: Mutex<Cache>,
    pub disk: DiskCache,
    pub peers: Peers,
    /// This is the traffic that the head has not been told of.
    pub traffic: Mutex<BTreeMap<Name, Traffic>>,
    /// This is a moving average of the times in which owners answer.
    usual_latency: Mutex<Duration>,
    head: Endpoint,
    head_client: Mutex<Option<PieceClient>>,
    under_way: Mutex<HashMap<(PieceKey, Route), Fetch>>,
}

impl Fetcher {
    pub fn new(head: Endpoint, peers: Peers) -> Self {
        Self {
            cache: Mutex::default(),
            disk: DiskCache::start(),
            peers,
            traffic: Mutex::default(),
            usual_latency: Mutex::default(),
            head,
            head_client: Mutex::default(),
            under_way: Mutex::default(),
        }
    }

    pub fn count(&self, name: &Name, traffic: Traffic) {
        *self.traffic.lock().entry(name.clone()).or_default() += traffic;
    }

    /// Returns a piece from the cache or by `route`, and keeps it for later requests.
    pub async fn get_and_keep(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
        piece: Piece,
        route: Route,
    ) -> Result<Bytes, NoPiece> {
        let cached = self.cache.lock().get_and_keep(&volume.key(piece));
        match cached {
            Some(bytes) => Ok(bytes),
            None => self.fetch(volume, piece, route).await,
        }
    }

    /// Makes one attempt to fetch a piece, or joins the attempt that is under way.
    pub fn fetch(self: &Arc<Self>, volume: &Arc<Volume>, piece: Piece, route: Route) -> Fetch {
        let key = (volume.key(piece), route);
        let mut under_way = self.under_way.lock();
        let start = || {
            let (fetcher, volume) = (self.clone(), volume.clone());
            let task = tokio::spawn(async move {
                let outcome = fetcher.attempt(&volume, piece, route).await;
                fetcher.under_way.lock().remove(&key);
                outcome
            });
            let ended = |error: tokio::task::JoinError| Err(NoPiece::Refused(error.to_string()));
            task.map(move |joined| joined.unwrap_or_else(ended)).boxed().shared()
        };
        under_way.entry(key).or_insert_with(start).clone()
    }

    async fn attempt(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
        piece: Piece,
        route: Route,
    ) -> Result<Bytes, NoPiece> {
        let expected = self.expected_hash(volume, piece).await?;
        let length = volume.layout.place(piece).map_or(0, |place| place.length);
        if let Some(bytes) = self.disk.get(volume.key(piece), length, expected).await {
            let is_index = piece >= volume.layout.data_pieces();
            self.cache.lock().insert(volume.key(piece), bytes.clone(), is_index);
            return Ok(bytes);
        }
        if route == Route::Head {
            let request = PieceRequest { version: volume.id.clone(), piece };
            let bytes = self.head_client().get(request).await?;
            if Hash::of(&bytes) != expected {
                let remedy = "the head's copy is damaged; create the volume again with --refresh";
                return Err(NoPiece::Refused(remedy.into()));
            }
            self.store(volume, piece, &bytes, route);
            return Ok(bytes);
        }
        self.peers.refresh(LIST_LIFE).await;
        for _ in 0..OWNERS_TRIED {
            let Some(owner) = self.peers.owner(&volume.key(piece), volume.is_public()) else {
                break;
            };
            let asked = Instant::now();
            let outrun = async {
                sleep(self.patience()).await;
                self.fetch(volume, piece, Route::Head).await.ok()
            };
            let from_owner = tokio::select! {
                biased;
                answer = self.ask_owner(&owner, volume, piece, expected) => answer,
                Some(bytes) = outrun => {
                    self.blame(&owner, Fault::Slow, "it is silent or slow");
                    return Ok(bytes);
                }
            };
            match from_owner {
                Ok(Some(bytes)) => {
                    let mut usual = self.usual_latency.lock();
                    *usual = (*usual * 31 + asked.elapsed()) / 32;
                    return Ok(bytes);
                }
                Ok(None) => break,
                Err((fault, why)) => self.blame(&owner, fault, &why),
            }
        }
        self.get_and_keep(volume, piece, Route::Head).await
    }

    /// Returns `None` if it is not the owner's fault that it has no piece to give.
    async fn ask_owner(
        &self,
        owner: &Peer,
        volume: &Volume,
        piece: Piece,
        expected: Hash,
    ) -> Result<Option<Bytes>, (Fault, String)> {
        let request = PieceRequest { version: volume.id.clone(), piece };
        match timeout(MAX_PATIENCE, self.peers.client(owner).get(request)).await {
            Ok(Ok(bytes)) if Hash::of(&bytes) == expected => {
                self.store(volume, piece, &bytes, Route::ThroughOwner);
                Ok(Some(bytes))
            }
            Ok(Ok(_)) => Err((Fault::WrongBytes, "it sent wrong bytes".into())),
            Ok(Err(NoPiece::Unreachable(why))) => Err((Fault::Unreachable, why)),
            // The head has given nothing in all that time either.
            Ok(Err(NoPiece::Missing)) | Err(_) => Ok(None),
            // Only the head is believed when it says that a version is gone.
            Ok(Err(refusal)) => Err((Fault::Refused, refusal.to_string())),
        }
    }

    /// After this time the head is asked too. It follows the owners' usual pace, so that a busy head
    /// does not get every request twice.
    fn patience(&self) -> Duration {
        (*self.usual_latency.lock() * 8).max(MIN_PATIENCE)
    }

    fn blame(self: &Arc<Self>, owner: &Peer, fault: Fault, why: &str) {
        self.peers.avoid(owner, fault, why);
        if matches!(fault, Fault::Slow | Fault::Unreachable) {
            let fetcher = self.clone();
            tokio::spawn(async move { fetcher.peers.avoid_dead_peers().await });
        }
    }

    /// An index piece depends only on pieces above it, so this cannot wait in a cycle.
    async fn expected_hash(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
        piece: Piece,
    ) -> Result<Hash, NoPiece> {
        let no_such_piece = || NoPiece::Refused(format!("the volume has no piece {piece}"));
        match volume.layout.place(piece).ok_or_else(no_such_piece)?.parent {
            Parent::Root => Ok(volume.version.index_root),
            Parent::Index { piece, slot } => {
                let parent = self.get_and_keep(volume, piece, Route::ThroughOwner).await?;
                index::hash_in(&parent, slot).ok_or_else(no_such_piece)
            }
        }
    }

    fn store(&self, volume: &Volume, piece: Piece, bytes: &Bytes, route: Route) {
        let is_index = piece >= volume.layout.data_pieces();
        let is_owned = route == Route::Head && self.peers.others() > 0;
        self.cache.lock().insert(volume.key(piece), bytes.clone(), is_index || is_owned);
        self.disk.keep(volume.key(piece), bytes);

        let is_repeat = !is_index && {
            let fetched = &mut volume.usage.lock().fetched;
            fetched.grow(volume.layout.data_pieces() as usize);
            fetched.put(piece as usize)
        };
        let bytes_if = |condition: bool| if condition { bytes.len() as u64 } else { 0 };
        let traffic = Traffic {
            from_head: bytes_if(route == Route::Head),
            from_peers: bytes_if(route == Route::ThroughOwner),
            fetched_again: bytes_if(is_repeat),
            to_peers: 0,
        };
        self.count(&volume.id.name, traffic);
    }

    fn head_client(&self) -> PieceClient {
        let mut client = self.head_client.lock();
        client.take_if(|client| client.is_closed());
        let start = || {
            let head = self.head.clone();
            let connect = async move { head.upgrade(PIECES_PATH, PIECES_PROTOCOL).await };
            PieceClient::start(connect, HEAD_SILENCE_TIME)
        };
        client.get_or_insert_with(start).clone()
    }
}
