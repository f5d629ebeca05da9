//! The list of tests.

mod algorithms;

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use libtest_mimic::Trial;

use crate::subject::Subject;
use crate::watch::TEST;

pub fn trials(subjects: Vec<&'static Subject>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for &subject in &subjects {
        trials.extend(algorithms::trials(subject));
    }
    trials
}

/// A test with random numbers that depend only on the seed and on its name.
fn trial(name: String, test: impl FnOnce(&mut Rng) + Send + 'static) -> Trial {
    Trial::test(name.clone(), move || {
        let mut hasher = DefaultHasher::new();
        (crate::seed(), &name).hash(&mut hasher);
        TEST.set(name);
        test(&mut Rng::with_seed(hasher.finish()));
        Ok(())
    })
}
