use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::time::{Sleep, sleep, sleep_until, timeout};

use super::*;
use crate::fault::firing::{Firing, RuleState};
use crate::fault::stream::{Item, Source};
use crate::metrics::Metrics;
use crate::net::{Instant, timer};
use crate::spec::yaml::parse_inline;
use crate::spec::{Fault, Protocol};

/// Yields a head, then each chunk at its time in milliseconds, then the end.
struct Script {
    items: VecDeque<(Instant, Item)>,
    next: std::pin::Pin<Box<Sleep>>,
}

impl Source for Script {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let Some((at, _)) = self.items.front() else { return Poll::Ready(Item::End) };
        if *at > Instant::now() {
            self.next.as_mut().reset(*at);
            std::task::ready!(self.next.as_mut().poll(cx));
        }
        Poll::Ready(self.items.pop_front().unwrap().1)
    }
}

struct Bench {
    chain: FaultChain,
    switches: Vec<Arc<RuleState>>,
    script: Script,
    started: Instant,
}

/// What came out, with times in milliseconds.
#[derive(Debug, Default)]
struct Seen {
    head: Option<u128>,
    pieces: Vec<(u128, Bytes)>,
    end: u128,
    abort: bool,
    fired: Vec<String>,
}

impl Seen {
    fn bytes(&self) -> Vec<u8> {
        self.pieces.iter().flat_map(|(_, piece)| piece.to_vec()).collect()
    }

    fn times(&self) -> Vec<u128> {
        self.pieces.iter().map(|(at, _)| *at).collect()
    }
}

fn bench(faults: &[&str], chunks: &[(u64, &[u8])]) -> Bench {
    let (started, metrics) = (Instant::now(), Metrics::new(1).unwrap());
    let (mut chain, mut switches) = (FaultChain::default(), Vec::new());
    for (order, text) in faults.iter().enumerate() {
        let node = parse_inline("test", text).unwrap();
        let fault = Fault::read(&node.fields(&Fault::keys().collect::<Vec<_>>()).unwrap(), Protocol::Http).unwrap();
        let state = Arc::new(RuleState::new(fault.kind.into(), metrics.rule("p", text, fault.kind), None, &fault.step));
        chain.add(
            Firing::new(Arc::new(fault), state.clone(), order, Xoshiro256PlusPlus::seed_from_u64(1), None, None),
            false,
        );
        switches.push(state);
    }
    let data =
        chunks.iter().map(|(at, chunk)| (started + Duration::from_millis(*at), Item::Data(chunk.to_vec().into())));
    let items = std::iter::once((started, Item::Head)).chain(data).collect();
    Bench { chain, switches, script: Script { items, next: Box::pin(sleep_until(started)) }, started }
}

impl Bench {
    async fn run(&mut self) -> Seen {
        let (mut seen, fired) = (Seen::default(), RefCell::new(Vec::new()));
        let note = |firing: &Firing| fired.borrow_mut().push(firing.name().to_string());
        loop {
            let item = poll_fn(|cx| self.chain.poll(cx, &mut self.script, &note)).await;
            let now = self.started.elapsed().as_millis();
            match item {
                Item::Head => seen.head = Some(now),
                Item::Data(data) => seen.pieces.push((now, data)),
                last => return Seen { end: now, abort: matches!(last, Item::Aborted(_)), fired: fired.take(), ..seen },
            }
        }
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn delays_add_up_and_shift_each_byte_once() {
    timer::start_pausable();
    let seen = bench(&["delay: 100ms", "delay: 50ms"], &[(0, b"a"), (10, b"b"), (500, b"c")]).run().await;
    assert_eq!((seen.head, seen.times(), seen.end), (Some(150), vec![150, 160, 650], 650));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_first_fault_that_ends_the_exchange_wins() {
    timer::start_pausable();
    let seen = bench(&["delay: 100ms", "reset: { after: 20ms }", "delay: 1s", "close: request"], &[]).run().await;
    assert_eq!((seen.head, seen.end, seen.abort), (None, 120, true));
    assert_eq!(seen.fired, ["delay", "reset"]);
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_offset_lets_exactly_that_much_pass_and_needs_no_further_byte() {
    timer::start_pausable();
    let seen = bench(&["close: { bytes: 3 }"], &[(0, b"ab"), (5, b"c"), (900, b"d")]).run().await;
    assert_eq!((seen.bytes(), seen.end, seen.abort), (b"abc".to_vec(), 5, true));
    let short = bench(&["close: { bytes: 3 }"], &[(0, b"ab")]).run().await;
    assert!(!short.abort && short.fired.is_empty());
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn grpc_messages_are_counted_wherever_reads_fall() {
    timer::start_pausable();
    let stream = b"\x01\0\0\0\x02hi\0\0\0\0\0\0\0\0\0\x01x";
    for size in 1..stream.len() {
        let chunks: Vec<_> = stream.chunks(size).map(|chunk| (0, chunk)).collect();
        assert_eq!(bench(&["reset: { messages: 2 }"], &chunks).run().await.bytes(), stream[..12]);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_throttle_keeps_its_rate_and_earns_no_burst_by_idling() {
    timer::start_pausable();
    let seen = bench(&["throttle: 1000B/s"], &[(0, &[0; 2_000]), (10_000, &[0; 1_000])]).run().await;
    assert_eq!((seen.head, seen.times()[199], seen.end), (Some(0), 2_000, 11_000));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn drip_sends_whole_pieces_with_gaps() {
    timer::start_pausable();
    let seen = bench(&["drip: { size: 2B, gap: 1s }"], &[(0, b"abc"), (0, b"de")]).run().await;
    assert_eq!(seen.times(), [0, 1_000, 1_000, 2_000]);
    assert_eq!(seen.bytes(), b"abcde");
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn corruption_hits_its_share_wherever_reads_fall() {
    timer::start_pausable();
    let whole = bench(&["corrupt: { share: 10% }"], &[(0, &[0; 10_000])]).run().await.bytes();
    let parts = bench(&["corrupt: { share: 10% }"], &[(0, &[0; 7]), (0, &[0; 9_993])]).run().await.bytes();
    assert_eq!(whole, parts);
    assert!(whole[0] == 0xff && (900..1_100).contains(&whole.iter().filter(|byte| **byte != 0).count()));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn lifting_any_mix_of_waits_releases_the_stream_intact() {
    timer::start_pausable();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(7);
    for _ in 0..300 {
        let faults: Vec<String> = (0..rng.random_range(1..5))
            .map(|_| {
                let bytes = rng.random_range(0..60);
                match rng.random_range(0..7) {
                    0 => "delay: { min: 1ms, max: 1h }".into(),
                    1 => format!("delay: {{ by: 30ms, bytes: {bytes} }}"),
                    2 => format!("hang: {{ bytes: {bytes} }}"),
                    3 => format!("reset: {{ bytes: {bytes}, after: 1h }}"),
                    4 => format!("throttle: {{ rate: 100B/s, bytes: {bytes} }}"),
                    5 => "starve: { workers: 1, hold: 70ms }".into(),
                    _ => "drip: { size: 3B, gap: 20ms }".into(),
                }
            })
            .collect();
        let sent: Vec<u8> = (0..50).collect();
        let chunks: Vec<_> = sent.chunks(rng.random_range(1..50)).zip(0..).map(|(chunk, n)| (n, chunk)).collect();
        let mut bench = bench(&faults.iter().map(String::as_str).collect::<Vec<_>>(), &chunks);
        let (switches, lift_at) = (bench.switches.clone(), Duration::from_millis(rng.random_range(50..400)));
        let lift = async {
            sleep(lift_at).await;
            switches.iter().for_each(|state| state.lift());
        };
        let (seen, ()) = tokio::join!(timeout(lift_at + Duration::from_millis(1), bench.run()), lift);
        let seen = seen.unwrap_or_else(|_| panic!("still held: {faults:?}"));
        assert!(seen.head.is_some() && !seen.abort && seen.bytes() == sent, "{faults:?}: {seen:?}");
        drop(bench);
        assert!(switches.iter().all(|state| state.meter.active.get() == 0));
    }
}
