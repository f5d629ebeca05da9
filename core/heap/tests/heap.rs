//! The allocator by itself. One test, because a process has one heap.

use tutti_component::{HostBuffer, Status};
use tutti_heap::Heap;

#[test]
fn blocks_are_zeroed_apart_in_the_file_and_given_back() {
    let heap = Heap::of_process();
    let file = heap.file().unwrap();
    let [first, second, empty] = [100_000, 5, 0].map(|len| heap.allocate(len).unwrap());
    first.span().write(&[1; 100_000]);
    second.span().write(b"hello");
    assert_ne!(empty.span().address(), second.span().address());

    let mut seen = [0; 4];
    let offset = heap.locate(second.span().slice(1, 4)).unwrap();
    rustix::io::pread(file, &mut seen, offset as u64).unwrap();
    assert_eq!(&seen, b"ello");
    assert_eq!(heap.locate(HostBuffer::new(64).unwrap().span()), None);

    let (address, taken) = (first.span().address(), || 512 * rustix::fs::fstat(file).unwrap().st_blocks);
    let before = taken();
    drop(first);
    assert!(before - taken() >= 100_000);
    let [longer, shorter] = [1 << 20, 8].map(|len| heap.allocate(len).unwrap());
    assert_eq!((shorter.span().address(), shorter.span().word(0)), (address, 0));
    assert!(longer.span().address() > empty.span().address());

    let refusal = heap.allocate(usize::MAX).err().unwrap();
    assert_eq!(refusal.status(), Status::NoMemory);
    assert!(refusal.message().contains("the machine has"), "{refusal}");
}
