//! Work that is split over threads has the bits of work that is not.

use tutti_component::{ReduceOp, Reduction, Scalar, Store};
use tutti_ec_cpu::with_threads;

use crate::{Guarded, open};

#[test]
fn split_copies_and_reductions_have_the_same_bits() {
    let (executor, mut random) = (open("auto"), fastrand::Rng::with_seed(7));
    for (scalar, op) in
        [(Scalar::Float32, ReduceOp::Sum), (Scalar::Bfloat16, ReduceOp::Avg), (Scalar::Int64, ReduceOp::Max)]
    {
        for store in [Store::Cached, Store::Streaming] {
            let len = (1 << 20) + 8 * random.usize(..1000);
            let inputs =
                [(); 3].map(|()| std::iter::repeat_with(|| random.u8(..)).take(len).collect::<Vec<_>>());
            let [alone, split] = [1, 3].map(|threads| {
                let operands = inputs.each_ref().map(|bytes| Guarded::new(bytes, 8));
                let sources = operands.each_ref().map(|operand| operand.span);
                let copy = Guarded::new(&vec![0; len], 3);
                with_threads(threads, || {
                    let datatype = &scalar.into();
                    executor
                        .reduce(&Reduction {
                            dst: sources[1],
                            sources: &sources,
                            datatype,
                            op,
                            divisor: 3,
                            store,
                        })
                        .unwrap();
                    executor.copy(copy.span, sources[1], store).unwrap();
                });
                assert!(copy.contents() == operands[1].contents());
                copy.contents()
            });
            assert!(alone == split && alone != inputs[1], "{op} of {scalar}");
        }
    }
}
