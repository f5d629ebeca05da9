//! Callers that are no part of the job.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use bytemuck::bytes_of;

use super::*;
use crate::door::{Door, HELLO_TIME, LOBBY_SEATS};
use crate::wire::{Hello, Secret};

fn call(address: std::net::SocketAddr, words: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(words).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// Whether the door has hung up. It must never have said anything.
fn is_dropped(mut stream: &TcpStream) -> bool {
    match stream.read(&mut [0]) {
        Ok(0) => true,
        Ok(_) => panic!("a stranger got an answer"),
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}

pub fn assert_turned_away(link: &mut TcpLink, words: &[u8]) {
    let stream = call(card(link).addresses[0], words);
    until(|| {
        idle(link);
        is_dropped(&stream).then_some(())
    });
}

#[test]
fn only_a_whole_and_right_hello_gets_an_answer() {
    let (mut a, mut b) = pair(1);
    let Card { secret, addresses, .. } = card(&b);
    let hello = |secret: &Secret, from, channel| {
        bytes_of(&Hello::new(secret, addresses[0], from, channel).unwrap()).to_vec()
    };
    assert_turned_away(&mut b, &hello(&Secret::random().unwrap(), 1, 0));
    assert_turned_away(&mut b, &hello(&secret, 9, 0));
    assert_turned_away(&mut b, &hello(&secret, 1, 2));
    assert_turned_away(&mut b, &hello(&secret, 1, usize::MAX));
    for bit in 0..8 * size_of::<Hello>() {
        let mut damaged = hello(&secret, 1, 0);
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_turned_away(&mut b, &damaged);
    }
    (0..50)
        .for_each(|seed| assert_turned_away(&mut b, &noise(seed, size_of::<Hello>() + 100 * seed as usize)));
    assert_delivers(&mut a, &mut b);
}

#[test]
fn a_crowd_of_silent_callers_holds_few_descriptors_and_keeps_no_peer_out() {
    let (mut a, mut b) = pair(1);
    let mut crowd = Vec::new();
    for _ in 0..3 * LOBBY_SEATS {
        crowd.push(call(card(&b).addresses[0], b""));
        idle(&mut b);
    }
    assert_turned_away(&mut b, &noise(1, 100));
    assert_delivers(&mut a, &mut b);
    // The door has taken every call in front of the junk, and gets no more turns.
    until(|| (crowd.iter().filter(|stream| !is_dropped(stream)).count() <= LOBBY_SEATS).then_some(()));
}

#[test]
fn dripping_buys_no_time() {
    let loopback = tutti_net::local_addresses(&tutti_net::Filter::parse("IFACE", "=lo")).unwrap();
    let (mut door, start) = (Door::open(&loopback).unwrap(), Instant::now());
    let mut stream = call(door.addresses()[0], b"");
    // By the door's clock, each byte comes well within the time allowed, and the whole hello does not.
    for round in 0..5 {
        stream.write_all(b"a").unwrap();
        until(|| {
            assert!(door.members(start + HELLO_TIME / 5 * round).is_empty());
            (door.heard() == [round as usize + 1]).then_some(())
        });
    }
    assert!(door.members(start + HELLO_TIME).is_empty() && door.heard().is_empty());
    until(|| is_dropped(&stream).then_some(()));
}
