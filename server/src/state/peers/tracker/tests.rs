use proptest::prelude::*;

use super::*;

const BLOB: Blob = Blob { hash: rigboot_formats::Hex([1; 32]), size: 140_000_000 };
/// A copy takes 14 s, so that the tracker has time to step in.
const LINK_RATE: f64 = 10e6;
const STEP: Duration = Duration::from_millis(100);

#[derive(Default)]
struct SimulatedNode {
    switch: u8,
    source: Option<BlobSource>,
    offset: f64,
    /// The speed holds both ways, as a share of the link's rate.
    speed: f64,
    isolated: bool,
    done_after: Option<Duration>,
}

/// Nodes that follow the tracker, and share each link evenly.
struct Storm {
    tracker: Tracker,
    nodes: Vec<SimulatedNode>,
    start: Instant,
    steps: u32,
    from_head: f64,
}

fn address(number: usize) -> SocketAddrV4 {
    SocketAddrV4::new((number as u32).into(), 8473)
}

fn number_of(source: BlobSource) -> Option<usize> {
    let BlobSource::Node(address) = source else { return None };
    Some(address.ip().to_bits() as usize)
}

fn caller(number: usize, switch: u8) -> CallingPeer {
    let location =
        Location { subnet: Ipv4Net::default(), routed: false, switch: Some(switch.to_string()) };
    CallingPeer { address: address(number), location, upload_limit: f64::INFINITY }
}

fn report(offset: u64, source: Option<BlobSource>, failed: bool) -> FetchProgress {
    FetchProgress { port: 8473, blob: BLOB.hash, offset, source, failed }
}

impl Storm {
    fn new(nodes: usize, switches: usize) -> Self {
        let node = |number| SimulatedNode {
            switch: (number % switches) as u8,
            speed: 1.0,
            ..SimulatedNode::default()
        };
        let nodes = (0..nodes).map(node).collect();
        Self { tracker: Tracker::default(), nodes, start: Instant::now(), steps: 0, from_head: 0.0 }
    }

    fn now(&self) -> Instant {
        self.start + STEP * self.steps
    }

    fn fetching(&self) -> Vec<usize> {
        let is_fetching = |node: &SimulatedNode| node.speed > 0.0 && node.done_after.is_none();
        (0..self.nodes.len()).filter(|&number| is_fetching(&self.nodes[number])).collect()
    }

    fn step(&mut self) {
        let now = self.now();
        let fetching = self.fetching();
        for &number in &fetching {
            let node = &mut self.nodes[number];
            let done = node.offset >= BLOB.size as f64;
            if node.source.is_none() || done || (self.steps + number as u32).is_multiple_of(10) {
                let report = report(node.offset as u64, node.source, false);
                let (source, _) =
                    self.tracker.progress(caller(number, node.switch), BLOB, report, now);
                node.source = Some(source);
                node.done_after = done.then(|| now - self.start);
            }
        }
        let sources = Vec::from_iter(fetching.iter().map(|&number| self.nodes[number].source));
        for (&number, &source) in fetching.iter().zip(&sources) {
            let sharers = sources.iter().filter(|other| **other == source).count() as f64;
            let parent = source.and_then(number_of).map(|parent| &self.nodes[parent]);
            let (speed, end) =
                parent.map_or((1.0, BLOB.size as f64), |parent| (parent.speed, parent.offset));
            let cut_off = parent.is_some() && self.nodes[number].isolated;
            let node = &mut self.nodes[number];
            let most = node.speed.min(speed / sharers) * LINK_RATE * STEP.as_secs_f64();
            let bytes = if cut_off { 0.0 } else { most.min(end - node.offset).max(0.0) };
            node.offset += bytes;
            self.from_head += if source == Some(BlobSource::Head) { bytes } else { 0.0 };
        }
        self.steps += 1;
    }

    fn run_for(&mut self, seconds: u32) {
        (0..seconds * 10).for_each(|_| self.step());
    }

    /// Returns how many seconds longer than two copies it takes until all healthy nodes are done.
    fn finish(&mut self) -> f64 {
        while !self.fetching().is_empty() {
            self.step();
            assert!(self.steps < 10_000, "{:?} never finish", self.fetching());
        }
        let healthy = self.nodes.iter().filter(|node| node.speed == 1.0);
        let last = healthy.filter_map(|node| node.done_after).max().unwrap();
        last.as_secs_f64() - 2.0 * BLOB.size as f64 / LINK_RATE
    }

    fn copies_from_head(&self) -> f64 {
        self.from_head / BLOB.size as f64
    }
}

#[test]
fn a_storm_takes_the_time_of_two_copies_and_enters_each_switch_once() {
    let mut storm = Storm::new(240, 5);
    storm.run_for(5);
    let is_import = |node: &&SimulatedNode| {
        node.source
            .and_then(number_of)
            .is_none_or(|parent| storm.nodes[parent].switch != node.switch)
    };
    let imports = storm.nodes.iter().filter(is_import).map(|node| node.switch);
    assert_eq!(Vec::from_iter(imports), [0, 1, 2, 3, 4]);
    assert!(storm.finish() < 1.0);
    assert!(storm.copies_from_head() < 2.01);
}

#[test]
fn a_dead_or_slow_source_costs_a_few_seconds_wherever_it_is() {
    for (switches, faulty, speed) in [1, 5].into_iter().flat_map(|switches| {
        [0, 1, 2, 4, 7, 30]
            .into_iter()
            .flat_map(move |faulty| [0.0, 0.1].map(|speed| (switches, faulty, speed)))
    }) {
        let mut storm = Storm::new(100, switches);
        storm.run_for(4);
        storm.nodes[faulty].speed = speed;
        let delay = storm.finish();
        let copies = storm.copies_from_head();
        assert!(
            delay < 8.0 && copies < 3.0,
            "{switches} {faulty} {speed}: {delay} s, {copies} copies"
        );
    }
}

#[test]
fn a_restarted_head_learns_the_trees_from_the_reports() {
    let mut storm = Storm::new(100, 1);
    storm.run_for(10);
    storm.tracker = Tracker::default();
    let cut_off = storm.nodes.iter_mut().filter(|node| node.source == Some(BlobSource::Head));
    cut_off.for_each(|node| node.source = None);
    storm.nodes[5].speed = 0.0;
    let delay = storm.finish();
    let copies = storm.copies_from_head();
    assert!(delay < 8.0 && copies < 2.1, "{delay} s, {copies} copies");
}

#[test]
fn a_node_that_reaches_no_other_gets_all_from_the_head() {
    let mut storm = Storm::new(20, 1);
    storm.nodes[19].isolated = true;
    storm.run_for(20);
    assert_eq!(storm.nodes[19].source, Some(BlobSource::Head));
    storm.finish();
}

#[test]
fn only_the_heads_own_finding_bars_a_source() {
    for (finding, used) in [
        (ProbeResult::NoFault, true),
        (ProbeResult::Absent, true),
        (ProbeResult::WrongBytes, false),
    ] {
        let mut storm = Storm::new(1, 1);
        storm.finish();
        let now = storm.now();
        let holder = BlobSource::Node(address(0));
        let tracker = &mut storm.tracker;
        let (next, suspect) =
            tracker.progress(caller(1, 0), BLOB, report(0, Some(holder), true), now);
        assert_eq!((next, suspect), (BlobSource::Head, Some(address(0))));
        tracker.examined(*address(0).ip(), finding);
        tracker.forget(*address(1).ip());
        tracker.holdings(caller(0, 0), [BLOB.hash].into(), now);
        let (next, _) = tracker.progress(caller(2, 0), BLOB, report(0, None, false), now);
        assert_eq!(next == holder, used, "{finding:?}");
    }
}

#[test]
fn a_source_that_keeps_to_the_upload_limit_is_not_slow() {
    for (upload_limit, stays) in [(LINK_RATE / 5.0, true), (f64::INFINITY, false)] {
        let mut storm = Storm::new(1, 1);
        storm.finish();
        let holder = BlobSource::Node(address(0));
        let mut sources = (0..5).map(|seconds| {
            let now = storm.now() + Duration::from_secs(seconds);
            let report = report(seconds * LINK_RATE as u64 / 10, Some(holder), false);
            storm
                .tracker
                .progress(CallingPeer { upload_limit, ..caller(1, 0) }, BLOB, report, now)
                .0
        });
        assert_eq!(sources.all(|source| source == holder), stays);
    }
}

#[test]
fn a_quick_fetch_shows_a_good_rate_though_its_last_report_is_overtaken() {
    let mut tracker = Tracker::default();
    let start = Instant::now();
    let next = Blob::of(b"next");
    let end = start + Duration::from_secs(1);
    let first_of_next = FetchProgress { blob: next.hash, ..report(0, None, false) };
    tracker.progress(caller(1, 0), BLOB, report(0, None, false), start);
    tracker.progress(caller(1, 0), next, first_of_next, end);
    tracker.progress(caller(1, 0), BLOB, report(BLOB.size, Some(BlobSource::Head), false), end);
    // Without a known rate, it would be sent to the head to measure one.
    let (source, _) = tracker.progress(caller(2, 0), BLOB, report(0, None, false), end);
    assert_eq!(source, BlobSource::Node(address(1)));
}

#[test]
fn a_source_on_another_subnet_needs_routers_and_one_that_is_silent_is_not_used() {
    for (routed, silence, used) in
        [(true, Duration::ZERO, true), (false, Duration::ZERO, false), (true, NODE_SILENCE, false)]
    {
        let mut storm = Storm::new(1, 1);
        storm.finish();
        let mut holder = caller(0, 0);
        let mut requester = caller(1, 0);
        let now = storm.now();
        holder.location.routed = true;
        requester.location.routed = routed;
        requester.location.subnet = "10.1.0.0/24".parse().unwrap();
        storm.tracker.holdings(holder, [BLOB.hash].into(), now);
        let (source, _) =
            storm.tracker.progress(requester, BLOB, report(0, None, false), now + silence);
        assert_eq!(source != BlobSource::Head, used);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_nodes_claim_none_is_sent_to_itself_or_has_the_head_call_a_stranger(
        reports in prop::collection::vec((0..5_usize, prop_oneof![0..BLOB.size * 2, Just(u64::MAX)], 0..8_usize, any::<bool>(), 0..1500_u64), 1..80)
    ) {
        let mut tracker = Tracker::default();
        let mut now = Instant::now();
        for (number, offset, parent, failed, pause) in reports {
            now += Duration::from_millis(pause);
            let claimed = (parent != number).then(|| BlobSource::Node(address(parent)));
            let (source, suspect) = tracker.progress(caller(number, 0), BLOB, report(offset, claimed, failed), now);
            prop_assert_ne!(source, BlobSource::Node(address(number)));
            prop_assert!(suspect.is_none_or(|suspect| suspect.ip().to_bits() < 5));
        }
    }
}
