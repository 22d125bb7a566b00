//! The usual way, at its best: rank 0 forwards each chunk while the next ones come in.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Instant;

use super::{Cluster, address};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_AHEAD: usize = 64;

/// Rank 0 takes one sender at a time, so that its link is never overrun and its acknowledgements
/// take little of it.
pub fn seconds(cluster: &Cluster) -> f64 {
    let Cluster { case, hosts, .. } = cluster;
    let listener = hosts[0].inside(|| TcpListener::bind((address(0), 0))).unwrap().unwrap();
    let connect = |host: &rigboot_lab::Network| {
        let far = host.inside(|| TcpStream::connect(listener.local_addr()?)).unwrap().unwrap();
        (listener.accept().unwrap().0, far)
    };
    let (inward, senders): (Vec<_>, Vec<_>) = hosts[1..case.senders].iter().map(connect).unzip();
    let (outward, receivers): (Vec<_>, Vec<_>) = hosts[case.senders..].iter().map(connect).unzip();
    let pair = case.pair_bytes();
    let shard = vec![1; case.pair_bytes() * case.receivers];
    let (forward, chunks) = mpsc::sync_channel::<(usize, Vec<u8>)>(CHUNKS_AHEAD);

    let started = Instant::now();
    std::thread::scope(|scope| {
        for mut sender in &senders {
            let shard = &shard;
            scope.spawn(move || {
                sender.read_exact(&mut [0]).and_then(|()| sender.write_all(shard)).unwrap()
            });
        }
        for receiver in &receivers {
            let wanted = (pair * case.senders) as u64;
            let take = move || std::io::copy(&mut receiver.take(wanted), &mut std::io::sink());
            scope.spawn(move || assert_eq!(take().unwrap(), wanted));
        }
        let outward = &outward;
        scope.spawn(move || {
            chunks.iter().for_each(|(to, chunk)| (&outward[to]).write_all(&chunk).unwrap())
        });
        let relay = move |source: &mut dyn Read| {
            for (to, start) in (0..case.receivers)
                .flat_map(|to| (0..pair).step_by(CHUNK_BYTES).map(move |at| (to, at)))
            {
                let mut chunk = vec![0; CHUNK_BYTES.min(pair - start)];
                source.read_exact(&mut chunk).unwrap();
                forward.send((to, chunk)).unwrap();
            }
        };
        relay(&mut &shard[..]);
        for mut sender in &inward {
            sender.write_all(&[0]).unwrap();
            relay(&mut sender);
        }
    });
    started.elapsed().as_secs_f64()
}
