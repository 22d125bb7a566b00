//! Tests the coordinator, on a clock of our own.

use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_formats::Hex;
use rigboot_weights::control::coordinator::Coordinator;
use rigboot_weights::control::messages::{Destination, Join, RankMessage, immediate, sender_of};
use rigboot_weights::fabric::Provider::{self, Efa, Shm, Tcp, Verbs};
use rigboot_weights::layout::{Inventory, Layout};
use rigboot_weights::rank::Rank;
use rigboot_weights::rank::Side::{Receiver, Sender};

use crate::{assert_refused, tensor};

const TIMEOUT: Duration = Duration::from_secs(10);
const S0: Rank = Rank::HOST;
const S1: Rank = Rank { side: Sender, number: 1 };
const R0: Rank = Rank { side: Receiver, number: 0 };
const R1: Rank = Rank { side: Receiver, number: 1 };

struct TestJob(Coordinator, Instant);

fn inventory() -> Inventory {
    Layout::default().inventory(&[tensor("w", "F32", &[4])])
}

fn join(rank: Rank, providers: &[Provider]) -> RankMessage {
    let without_rdma = (providers == [Tcp]).then(|| "no card".into());
    RankMessage::Join(Join {
        rank,
        ranks: 2,
        providers: providers.into(),
        without_rdma,
        inventory: inventory(),
    })
}

impl TestJob {
    fn new() -> Self {
        let now = Instant::now();
        Self(Coordinator::new(Hex([0; 32]), TIMEOUT, now), now)
    }

    fn planned() -> Self {
        let mut job = Self::new();
        job.all(&[S0, S1, R0, R1], |rank| join(rank, &[Tcp])).unwrap();
        let sends = |rank: Rank| RankMessage::Sends { nic: rank.to_string(), batch_bytes: 64 };
        job.all(&[S0, S1], sends).unwrap();
        job.all(&[R0, R1], |_| RankMessage::Holds(inventory())).unwrap();
        let destination = || Destination {
            address: vec![],
            bell: Default::default(),
            inbox: Default::default(),
            inbox_starts: vec![0, 0],
            buffers: vec![vec![Default::default()]],
        };
        job.all(&[R0, R1], |_| RankMessage::Registered(destination())).unwrap();
        let planned = |rank: Rank| RankMessage::Planned {
            bytes: vec![rank.number.into(), 7],
            shared_blocks: vec![],
        };
        assert!(job.all(&[S0, S1], planned).unwrap().contains("number: 0 }), Expect([0, 1])"));
        job
    }

    /// Returns the coordinator's answers to these ranks' reports.
    fn all(&mut self, ranks: &[Rank], report: impl Fn(Rank) -> RankMessage) -> Result<String> {
        let messages = ranks.iter().map(|&rank| self.0.take(rank, report(rank), self.1));
        let messages = Result::<Vec<_>>::from_iter(messages)?;
        Ok(messages.iter().flatten().map(|message| format!("{message:?}")).collect())
    }

    fn after(&mut self, time: Duration) -> Result<()> {
        self.1 += time;
        self.0.check_deadline(self.1)
    }
}

fn ready(_: Rank) -> RankMessage {
    RankMessage::Ready { peaks: Vec::new(), copies: vec![Hex([1; 16])] }
}

#[test]
fn a_version_starts_when_all_are_ready_and_is_done_when_all_have_finished() {
    let mut job = TestJob::planned();
    for _ in 0..2 {
        job.after(100 * TIMEOUT).unwrap();
        assert_eq!(job.all(&[S1], ready).unwrap(), "");
        assert_eq!(job.all(&[S0], ready).unwrap(), "(Side(Receiver), Offer)");
        assert_eq!(job.all(&[R1], |_| RankMessage::Open).unwrap(), "");
        assert_eq!(job.all(&[R0], |_| RankMessage::Open).unwrap().matches("Go(").count(), 3);
        for _ in 0..100 {
            job.after(TIMEOUT).unwrap();
            job.all(&[S0, S1], |_| RankMessage::Working).unwrap();
        }
        assert_eq!(job.all(&[R0, S0, S1], |_| RankMessage::Finished).unwrap(), "");
        assert_eq!(job.all(&[R1], |_| RankMessage::Finished).unwrap(), "(All, Done)");
    }
    assert_eq!(job.all(&[R1], |_| RankMessage::Leave).unwrap(), "");
    job.0.note_disconnect(R1, "is gone").unwrap();
    assert_eq!(job.all(&[S0], |_| RankMessage::Leave).unwrap(), "(All, Ended)");
}

#[test]
fn whoever_is_late_or_has_left_is_named() {
    let mut job = TestJob::new();
    job.all(&[S0, R1], |rank| join(rank, &[Tcp])).unwrap();
    assert_refused(job.after(TIMEOUT), "sender 1, receiver 0 did not join within 10s");

    let mut job = TestJob::planned();
    job.all(&[S0], ready).unwrap();
    job.after(TIMEOUT / 2).unwrap();
    assert_refused(job.after(TIMEOUT / 2), "sender 1 did not push version 1 within 10s");

    let mut job = TestJob::planned();
    job.all(&[S0, S1], ready).unwrap();
    job.all(&[R0], |_| RankMessage::Open).unwrap();
    assert_refused(job.after(TIMEOUT), "receiver 1 did not make room for version 1");
    assert_refused(job.all(&[R0], |_| RankMessage::Open), "receiver 0 spoke out of turn");

    let mut job = TestJob::planned();
    job.all(&[S0, S1], ready).unwrap();
    job.all(&[R0, R1], |_| RankMessage::Open).unwrap();
    job.all(&[S0, R1, S1], |_| RankMessage::Finished).unwrap();
    assert_refused(job.after(TIMEOUT), "receiver 0 did not confirm version 1");

    let mut job = TestJob::planned();
    job.all(&[S0, S1], ready).unwrap();
    job.all(&[R0, R1], |_| RankMessage::Open).unwrap();
    job.after(TIMEOUT).unwrap();
    job.all(&[S0], |_| RankMessage::Working).unwrap();
    assert_refused(job.after(TIMEOUT), "sender 1 stood still for 20s in version 1");

    let mut job = TestJob::planned();
    job.all(&[R1], |_| RankMessage::Leave).unwrap();
    assert_refused(job.all(&[S0], ready), "receiver 1 left before version 1");
}

#[test]
fn a_rank_that_still_compares_or_stores_is_not_late() {
    let mut job = TestJob::planned();
    let work_for_long = |job: &mut TestJob, rank| {
        for _ in 0..10 {
            job.after(TIMEOUT / 2).unwrap();
            job.all(&[rank], |_| RankMessage::Working).unwrap();
        }
    };
    job.all(&[S0], ready).unwrap();
    work_for_long(&mut job, S1);
    job.all(&[S1], ready).unwrap();
    job.all(&[R0, R1], |_| RankMessage::Open).unwrap();
    job.all(&[S0, S1, R0], |_| RankMessage::Finished).unwrap();
    work_for_long(&mut job, R1);
    assert_refused(job.after(TIMEOUT), "receiver 1 did not confirm version 1");
}

#[test]
fn a_version_whose_copies_differ_is_never_offered() {
    let mut job = TestJob::planned();
    job.all(&[S0], ready).unwrap();
    let other = |_| RankMessage::Ready { peaks: Vec::new(), copies: vec![Hex([2; 16])] };
    assert_refused(
        job.all(&[S1], other),
        "tensor \"w\": sender 0 and sender 1 should hold the same",
    );
}

#[test]
fn the_job_takes_the_best_provider_that_all_have() {
    let welcome = |last: &[Provider]| {
        let providers = |rank| if rank == R1 { last } else { &[Efa, Verbs, Tcp] };
        TestJob::new().all(&[S0, S1, R0, R1], |rank| join(rank, providers(rank)))
    };
    assert!(welcome(&[Verbs, Tcp]).unwrap().contains("provider: Verbs"));
    assert!(welcome(&[Tcp]).unwrap().contains("provider: Tcp"));
    assert_refused(welcome(&[Shm]), "receiver 1 does not use efa or verbs or tcp");
}

#[test]
fn a_write_counts_only_for_its_own_version() {
    assert_eq!(sender_of(immediate(65_535, 70_000), 70_000), Some(65_535));
    assert_eq!(sender_of(immediate(3, 1), 2), None);
}

#[test]
fn all_ranks_learn_which_rank_has_no_rdma_and_why() {
    let outcome = |others: &'static [Provider]| {
        let providers = move |rank| if rank == R0 { &[Tcp] } else { others };
        TestJob::new().all(&[R1, R0, S1, S0], |rank| join(rank, providers(rank)))
    };
    let wanted = r#"provider: Tcp, without_rdma: Some("receiver 0: no card")"#;
    assert_eq!(outcome(&[Verbs, Tcp]).unwrap().matches(wanted).count(), 2);
    assert_refused(outcome(&[Verbs]), "verbs, as the ranks before it do; receiver 0: no card");
}
