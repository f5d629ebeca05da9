//! Zero-copy buffers in the safe API, with ranks as threads.

use tutti::ReduceOp::Sum;
use tutti::{InPlace, Result, Status, ZeroCopy, threads};

const LEN: usize = 100_003;

/// The multiples of `step`.
fn ramp(step: usize) -> Result<ZeroCopy<usize>> {
    let mut buffer = ZeroCopy::zeroed(LEN)?;
    buffer.iter_mut().enumerate().for_each(|(index, element)| *element = index * step);
    Ok(buffer)
}

#[test]
fn a_buffer_is_zeroed_and_may_be_empty() {
    fn shareable<T: Send + Sync>(buffer: T) -> T {
        buffer
    }
    drop(ramp(1));
    assert_eq!(*shareable(ZeroCopy::<u128>::zeroed(LEN).unwrap()), [0; LEN]);
    assert_eq!(format!("{:?}", ZeroCopy::<f32>::zeroed(0).unwrap()), "[]");
}

#[test]
fn too_much_is_refused() {
    for (len, cause) in [(usize::MAX / 8, "the machine has"), (usize::MAX / 8 + 2, "overflows")] {
        let error = ZeroCopy::<u64>::zeroed(len).unwrap_err();
        assert!(error.status() == Status::NoMemory && error.message().contains(cause), "{error:?}");
    }
}

#[test]
fn it_serves_borrowed_owned_and_persistent_calls() {
    threads(3, |team| {
        let (input, mut output) = (ramp(team.rank())?, ZeroCopy::zeroed(LEN)?);
        team.allreduce(&input, &mut output, Sum).run()?;
        assert!(*output == *ramp(3)?);

        let (_, output) = team.allreduce(InPlace, output, Sum).start()?.wait()?;
        assert!(*output == *ramp(9)?);

        let mut sum = team.allreduce(input, vec![0; LEN], Sum).persistent()?;
        for step in 1..3 {
            sum.input().copy_from_slice(&ramp(step)?);
            sum.start()?.wait()?;
            assert!(*sum.output() == *ramp(3 * step)?);
        }
        Ok(())
    })
    .unwrap();
}
