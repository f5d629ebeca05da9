//! Checks the ring under every interleaving and weak-memory outcome that loom can produce.

#[allow(dead_code)]
#[path = "../src/ring.rs"]
mod ring;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU64, Ordering::Relaxed};
use loom::thread;
use ring::{Cell, Consumer, Producer};

const CELLS: usize = 2;

#[derive(Default)]
struct Shared {
    cells: [Cell; CELLS],
    finished: AtomicU64,
    /// Stands for the pool: plain memory, on which loom reports any race.
    slots: [UnsafeCell<u64>; CELLS],
}

/// Sends messages 0, 1 and 2, so that a cell and its slot are reused, and takes them in `order`.
fn model(order: [u64; 3], waits_for_room: bool) {
    loom::model(move || {
        #[allow(clippy::arc_with_non_send_sync)]
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let mut producer = Producer::<CELLS>::default();
            for message in 0..3 {
                while waits_for_room && producer.is_full() && producer.reclaim(&theirs.finished).is_empty() {
                    thread::yield_now();
                }
                write(&theirs.slots[message as usize % CELLS], 100 + message);
                producer.push(&theirs.cells, 7, &[message], 1, |_| 10 + message);
            }
        });
        let mut consumer = Consumer::<CELLS>::default();
        for message in order {
            let (position, len, cell) = loop {
                match consumer.find(&shared.cells, |cell| cell.body[0].load(Relaxed) == message) {
                    Some(found) => break found,
                    None => thread::yield_now(),
                }
            };
            assert_eq!((position, len, cell.body[1].load(Relaxed)), (message, 7, 10 + message));
            assert_eq!(read(&shared.slots[message as usize % CELLS]), 100 + message);
            consumer.finish(position, &shared.finished);
        }
        sender.join().unwrap();
        assert_eq!(shared.finished.load(Relaxed), 3);
    });
}

#[allow(unsafe_code)]
fn write(slot: &UnsafeCell<u64>, value: u64) {
    // SAFETY: loom runs one thread at a time, and panics first if the access would race.
    slot.with_mut(|slot| unsafe { *slot = value });
}

#[allow(unsafe_code)]
fn read(slot: &UnsafeCell<u64>) -> u64 {
    // SAFETY: as in `write`.
    slot.with(|slot| unsafe { *slot })
}

#[test]
fn messages_taken_in_order_are_whole() {
    model([0, 1, 2], true);
}

#[test]
fn messages_taken_out_of_order_are_whole() {
    model([1, 0, 2], true);
}

#[test]
#[should_panic]
fn the_model_catches_a_producer_that_does_not_wait() {
    model([0, 1, 2], false);
}
