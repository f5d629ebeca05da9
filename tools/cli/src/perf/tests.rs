//! Shows that the check can fail, with a test double of a TL whose reductions do nothing.

use std::process::ExitCode;

use clap::Parser;
use tutti_component::{
    Activity, AlgorithmId, CallName, Capabilities, CollType, Collective, Completion, Error, Manifest, Offer,
    Posted, Result, Settings, Setup, TaskId, TeamId, TeamInfo, TeamShape, Transport, TransportLayer,
    register,
};

use super::layout::Source;
use super::number::NUMBERS;
use super::pattern::Pattern;
use crate::Command;

struct Idle;

register!(Tl, Idle);

impl TransportLayer for Idle {
    fn manifest(&self) -> Manifest {
        Manifest::new("idle", "A test double that reports success and moves nothing", 1000)
    }

    fn offers(&self, _: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        vec![Offer::always(CollType::Reduce, 1000, 0)]
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Self))
    }
}

impl Transport for Idle {
    fn create_team(&mut self, _: &TeamInfo<'_>, _: Capabilities, _: &Settings) -> Result<()> {
        Ok(())
    }
    fn destroy_team(&mut self, _: TeamId) {}
    fn init(&mut self, _: TaskId, _: TeamId, _: AlgorithmId, _: &Collective<'_>) -> Result<()> {
        Ok(())
    }
    fn post(&mut self, _: TaskId, _: CallName) -> Result<Posted> {
        Ok(Posted::Complete)
    }
    fn progress(&mut self, _: &mut Vec<Completion>) -> Activity {
        Activity::Idle
    }
    fn abort(&mut self, _: TaskId, _: Error) {}
    fn finalize(&mut self, _: TaskId) {}
}

#[test]
fn wrong_data_on_one_rank_is_counted_and_fails_every_rank() {
    let Command::Perf(flags) =
        Parser::parse_from("tutti perf reduce -r 2 -b 4000 -e 4000 -d int32".split(' '))
    else {
        unreachable!()
    };
    let outcomes = tutti::threads(3, |team| {
        let mut table = Vec::new();
        let code = super::sweep(&team, &flags, &flags.cases(3).unwrap(), &mut table).unwrap();
        Ok((code, String::from_utf8(table).unwrap()))
    });
    for (code, table) in outcomes.unwrap() {
        assert_eq!(code, ExitCode::FAILURE);
        let row: Vec<_> =
            table.lines().find(|line| !line.starts_with('#')).unwrap().split_whitespace().collect();
        assert_eq!([row[8], row[12]], ["1000", "1000"]);
        assert!(table.contains("# Out of bounds values : 2000 FAILED"));
    }
}

#[test]
fn one_wrong_bit_or_a_stale_result_shows_for_every_type_and_operation() {
    for number in NUMBERS {
        let ops = <tutti::ReduceOp as strum::VariantArray>::VARIANTS
            .iter()
            .filter(|&&op| number.scalar.supports(op));
        for &op in ops {
            let pattern = Pattern::new(number, Some(op), 5);
            let mut buffer = vec![0; 3000 * number.scalar.size()];
            pattern.fill(&mut buffer, Source::Reduced, 7);
            assert_eq!(pattern.count_wrong(&buffer, Source::Reduced, 7), 0);
            assert!(pattern.count_wrong(&buffer, Source::Reduced, 8) > 300, "{op} of {}", number.name);
            assert!(pattern.count_wrong(&buffer, Source::Rank(0), 7) > 300, "{op} of {}", number.name);
            *buffer.last_mut().unwrap() ^= 1;
            assert_eq!(pattern.count_wrong(&buffer, Source::Reduced, 7), 1);
        }
    }
}
