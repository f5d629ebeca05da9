//! Reuses scratch slots, so that a plan needs only as many as it has values alive at once.

use std::collections::BTreeSet;

use crate::{Place, Source, Step, Storage};

/// Renumbers the `count` slots that `steps` use, and returns how many are left.
pub(crate) fn share(steps: &mut [Step], count: u32) -> u32 {
    let mut last_use = vec![0; count as usize];
    for (index, step) in steps.iter_mut().enumerate() {
        for_each_slot(step, |slot| last_use[*slot as usize] = index);
    }

    let mut renamed = vec![None; count as usize];
    let mut free = BTreeSet::new();
    let mut needed = 0;
    for (index, step) in steps.iter_mut().enumerate() {
        // A slot is free only after the step, which may write one block before it reads another.
        let mut released = Vec::new();
        for_each_slot(step, |slot| {
            let old = *slot as usize;
            *slot = *renamed[old].get_or_insert_with(|| free.pop_first().unwrap_or(needed));
            needed = needed.max(*slot + 1);
            if last_use[old] == index {
                released.push(*slot);
            }
        });
        free.extend(released);
    }
    needed
}

fn for_each_slot(step: &mut Step, mut visit: impl FnMut(&mut u32)) {
    let mut visit_all = |places: &mut [Place]| {
        for place in places {
            if let Storage::Scratch(slot) = &mut place.storage {
                visit(slot);
            }
        }
    };
    match step {
        Step::Send { blocks, .. } | Step::Receive { blocks, .. } => visit_all(blocks),
        Step::Copy { dst, src } => {
            visit_all(dst);
            visit_all(src);
        }
        Step::Reduce { dst, sources, .. } => {
            visit_all(dst);
            for source in sources {
                if let Source::Local(places) = source {
                    visit_all(places);
                }
            }
        }
    }
}
