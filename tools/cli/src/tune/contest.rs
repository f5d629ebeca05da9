//! Which candidate is quickest at one point, and whether it beats the default by more than the noise.
//!
//! Rivals take turns, so that a slow spell of the machine falls on all of them. Heats pick a champion.
//! The final then takes new samples, because the best of many looks better in the heats than it is.

use anyhow::Result;

use crate::rig::median;

/// The samples of each rival in the heats, after the one that sets the length of a sample.
const HEATS: usize = 7;
/// A rival leaves the heats once its best sample is this many times the leader's.
const HOPELESS: f64 = 1.5;
/// A later rival has to be this much quicker than the first to be champion.
const EDGE: f64 = 1.02;
/// The pairs of samples in the final.
const PAIRS: usize = 21;
/// The most pairs that a winner may lose. One of two equals does so well once in 1,300 finals.
const MOST_LOST: usize = 3;
/// The least median gain that is worth a row.
const LEAST_GAIN: f64 = 1.05;

/// Times rivals, which it knows by number.
pub trait Stopwatch {
    /// The seconds that each of so many calls in a row takes, or `None` once the budget is spent.
    fn time(&mut self, rival: usize, calls: u32) -> Result<Option<f64>>;

    /// Sets a rival up anew. Where its state lies in memory is luck that lasts, and has to show as noise.
    fn renew(&mut self, rival: usize) -> Result<()>;

    /// The seconds that a sample should last.
    fn sample_length(&self) -> f64;
}

/// A rival and the seconds of one of its calls.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    pub rival: usize,
    pub seconds: f64,
}

/// The outcome of a final.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub usual_seconds: f64,
    pub best_seconds: f64,
    /// The median of the default's time over the champion's, pair by pair.
    pub gain: f64,
    pub is_win: bool,
}

fn calls(watch: &impl Stopwatch, seconds_each: f64) -> u32 {
    (watch.sample_length() / seconds_each).clamp(1.0, 1e5) as u32
}

fn least(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::INFINITY, f64::min)
}

/// The quickest of some rivals, where the first keeps a near tie. `None` if the budget ends.
pub fn heats(watch: &mut impl Stopwatch, rivals: &[usize]) -> Result<Option<Timed>> {
    let mut field: Vec<_> = rivals.iter().map(|&rival| (rival, Vec::new())).collect();
    for round in 0..=HEATS {
        for (rival, samples) in &mut field {
            let calls = calls(watch, least(samples.iter().copied()));
            let Some(seconds) = watch.time(*rival, calls)? else { return Ok(None) };
            samples.push(seconds);
        }
        if round > 0 {
            let lead = least(field.iter().flat_map(|(_, samples)| samples.iter().copied()));
            field.retain(|(_, samples)| least(samples.iter().copied()) <= lead * HOPELESS);
            if field.len() == 1 {
                break;
            }
        }
        field.rotate_left(1);
    }
    let timed = field
        .iter()
        .map(|(rival, samples)| Timed { rival: *rival, seconds: median(samples[1..].iter().copied()) });
    let handicapped = |timed: &Timed| timed.seconds * if timed.rival == rivals[0] { 1.0 } else { EDGE };
    Ok(timed.min_by(|one, other| handicapped(one).total_cmp(&handicapped(other))))
}

/// Sets a champion against the default. `None` if the budget ends.
pub fn finale(watch: &mut impl Stopwatch, usual: usize, champion: Timed) -> Result<Option<Verdict>> {
    // Both run equally many calls, since a longer run of one-way calls overlaps more of them.
    let Some(usual_seconds) = watch.time(usual, calls(watch, 16.0 * champion.seconds))? else {
        return Ok(None);
    };
    let calls = calls(watch, champion.seconds.max(usual_seconds / 2.0));
    let mut samples = [Vec::new(), Vec::new()];
    for pair in 0..PAIRS {
        for side in [pair % 2, 1 - pair % 2] {
            let rival = [usual, champion.rival][side];
            watch.renew(rival)?;
            let Some(seconds) = watch.time(rival, calls)? else { return Ok(None) };
            samples[side].push(seconds);
        }
    }
    let gains: Vec<_> = samples[0].iter().zip(&samples[1]).map(|(usual, best)| usual / best).collect();
    let (gain, lost) = (median(gains.iter().copied()), gains.iter().filter(|&&gain| gain <= 1.0).count());
    let [usual_seconds, best_seconds] = samples.map(median);
    Ok(Some(Verdict { usual_seconds, best_seconds, gain, is_win: gain >= LEAST_GAIN && lost <= MOST_LOST }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A test double whose rivals have given times, each blurred by seeded noise.
    struct Given {
        seconds: Vec<f64>,
        noise: f64,
        /// By what factor the whole machine slows with each sample.
        drift: f64,
        random: fastrand::Rng,
        taken: Vec<usize>,
        budget: usize,
    }

    fn given(seconds: &[f64], noise: f64, seed: u64) -> Given {
        let random = fastrand::Rng::with_seed(seed);
        Given { seconds: seconds.into(), noise, drift: 1.0, random, taken: Vec::new(), budget: usize::MAX }
    }

    impl Stopwatch for Given {
        fn time(&mut self, rival: usize, _: u32) -> Result<Option<f64>> {
            self.taken.push(rival);
            // Now and then a rank loses its core.
            let hiccup = if self.noise > 0.0 && self.random.u8(..50) == 0 { 20.0 } else { 1.0 };
            let blur =
                hiccup * (1.0 + self.noise * self.random.f64()) * self.drift.powi(self.taken.len() as i32);
            Ok((self.taken.len() <= self.budget).then(|| self.seconds[rival] * blur))
        }

        fn renew(&mut self, _: usize) -> Result<()> {
            Ok(())
        }

        fn sample_length(&self) -> f64 {
            1.0
        }
    }

    /// The rival that gets a row against rival 0, or else 0. `None` if the budget ends.
    fn outcome(watch: &mut Given) -> Option<usize> {
        let champion = heats(watch, &Vec::from_iter(0..watch.seconds.len())).unwrap()?;
        Some(if finale(watch, 0, champion).unwrap()?.is_win { champion.rival } else { 0 })
    }

    #[test]
    fn a_bad_default_gives_way_to_one_near_the_best() {
        let seconds = [3.0, 1.4, 1.0, 1.03, 20.0, 1.25];
        let is_near = |&seed: &u64| seconds[outcome(&mut given(&seconds, 0.1, seed)).unwrap()] <= 1.1;
        assert!((0..500).filter(is_near).count() >= 495);
    }

    #[test]
    fn the_luckiest_of_equals_gets_no_row() {
        let wins = (0..500).filter(|&seed| outcome(&mut given(&[1.0; 12], 0.8, seed)) != Some(0));
        assert!(wins.count() <= 2);
    }

    #[test]
    fn a_small_gain_gets_no_row_however_sure() {
        assert_eq!(outcome(&mut given(&[1.04, 1.0], 0.0, 0)), Some(0));
        assert_eq!(outcome(&mut given(&[1.06, 1.0], 0.0, 0)), Some(1));
    }

    #[test]
    fn a_machine_that_changes_speed_favours_no_one() {
        for drift in [0.9, 1.1] {
            let mut watch = Given { drift, ..given(&[1.0, 1.0], 0.0, 0) };
            assert!(!finale(&mut watch, 0, Timed { rival: 1, seconds: 1.0 }).unwrap().unwrap().is_win);
        }
    }

    #[test]
    fn the_hopeless_cost_two_samples() {
        let mut watch = given(&[1.0, 9.0, 1.1], 0.0, 0);
        assert_eq!(heats(&mut watch, &[0, 1, 2]).unwrap().unwrap().rival, 0);
        assert_eq!(watch.taken.iter().filter(|&&rival| rival == 1).count(), 2);
    }

    #[test]
    fn a_contest_that_is_cut_short_decides_nothing() {
        for budget in [0, 3, 30] {
            assert_eq!(outcome(&mut Given { budget, ..given(&[3.0, 1.0], 0.0, 0) }), None);
        }
    }
}
