//! The plot of time and bus bandwidth over size.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::curves::{Curve, PLACEMENTS, Point, joined};
use super::{Case, Report};
use crate::output::{INK, MUTED, Picture, Scale, WARNING};
use crate::words;

/// Mostly from Paul Tol's schemes for the colour-blind. Lines past these take them again, with hollow marks.
const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 119, 187),
    RGBColor(238, 119, 51),
    RGBColor(0, 153, 136),
    RGBColor(170, 68, 153),
    RGBColor(51, 187, 238),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
    RGBColor(204, 102, 119),
    RGBColor(17, 119, 51),
    RGBColor(120, 120, 120),
];
const GRID: RGBColor = RGBColor(226, 229, 233);

const WIDTH: i32 = 1000;
const HEADER: i32 = 62;
const PANELS: i32 = 370;
/// The room for the labels of a vertical axis.
const AXIS: i32 = 76;
const KEY_COLUMNS: usize = 4;
const KEY_ROW: i32 = 22;

pub fn check_fits(candidates: usize, cases: &[Case]) -> Result<()> {
    let subjects: HashSet<_> = cases.iter().map(|case| (case.number.name, case.op, case.root)).collect();
    let (lines, most) = (candidates * subjects.len(), 2 * COLOURS.len());
    ensure!(lines <= most, "--plot draws up to {most} lines, but this run has {lines}");
    Ok(())
}

struct Line<'a> {
    label: String,
    curve: &'a Curve,
    placement: usize,
}

impl Line<'_> {
    fn points(&self) -> impl Iterator<Item = &Point> {
        self.curve.points.iter().filter(|point| point.size > 0)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Panel {
    Time,
    Bandwidth,
}

impl Panel {
    /// Sizes and times are placed by their logarithms.
    fn place(self, point: &Point, placement: usize) -> (f64, f64) {
        let height = if self == Self::Time {
            point.time[placement].max(1e-3).log10()
        } else {
            point.bus_bw[placement]
        };
        ((point.size as f64).log2(), height)
    }
}

impl Report<'_> {
    /// The lines, named by what tells them apart, and what they have in common. A lone curve shows
    /// both placements.
    fn lines(&self) -> (Vec<Line<'_>>, String) {
        let placements = if self.curves.len() == 1 { 0..2 } else { 0..1 };
        let drawn: Vec<_> = self
            .curves
            .iter()
            .flat_map(|curve| placements.clone().map(move |placement| (curve, placement)))
            .collect();
        let traits = |&(curve, placement): &(&Curve, usize)| {
            let [datatype, op, root] = curve.subject.arguments();
            [curve.subject.candidate.clone(), datatype, op, root, PLACEMENTS[placement].into()]
        };
        let first = drawn.first().map(traits).unwrap_or_default();
        let is_shared = |index: usize| drawn.iter().all(|line| traits(line)[index] == first[index]);
        let label = |words: [String; 5], shared: bool| {
            joined((0..).zip(words).filter(|&(index, _)| is_shared(index) == shared).map(|(_, word)| word))
        };
        let line =
            |line: &(_, usize)| Line { label: label(traits(line), false), curve: line.0, placement: line.1 };
        let common = first.clone().map(|word| if word == "default" { String::new() } else { word });
        (drawn.iter().map(line).collect(), label(common, true))
    }

    /// The points of a line at which a cliff has its slow side.
    fn cliff_tops<'a>(&self, line: &'a Line<'_>) -> Vec<&'a Point> {
        let own = self.cliffs.iter().filter(|cliff| {
            cliff.subject == line.curve.subject && usize::from(cliff.in_place) == line.placement
        });
        let sizes: HashSet<_> = own.map(|cliff| cliff.sizes[cliff.slow_side()]).collect();
        line.points().filter(|point| sizes.contains(&point.size)).collect()
    }

    fn draw_panel<B: DrawingBackend>(
        &self,
        area: &DrawingArea<B, Shift>,
        scale: Scale,
        lines: &[Line<'_>],
        panel: Panel,
    ) -> DrawResult<(), B> {
        let places =
            || lines.iter().flat_map(|line| line.points().map(|point| panel.place(point, line.placement)));
        let bounds = |values: Vec<f64>| {
            let extreme = |pick| values.iter().copied().reduce(pick).unwrap_or(0.0);
            [extreme(f64::min as fn(_, _) -> _), extreme(f64::max)]
        };
        let (xs, ys) = places().unzip();
        let ([left, right], [low, high]) = (bounds(xs), bounds(ys));
        let pad = if left < right { (right - left) * 0.03 } else { 1.0 };
        let (title, heights, ticks) = match panel {
            Panel::Time => {
                ("Time of a call (µs)", low.floor()..high.floor() + 1.0, high.floor() - low.floor() + 2.0)
            }
            Panel::Bandwidth => {
                ("Bus bandwidth (GB/s)", 0.0..if high > 0.0 { high * 1.06 } else { 1.0 }, 8.0)
            }
        };
        area.draw_text(title, &scale.anchored(17, &INK, HPos::Left), scale.at(AXIS, 14))?;
        let mut chart = ChartBuilder::on(area)
            .margin_top(scale.of(32))
            .margin_right(scale.of(24))
            .x_label_area_size(scale.of(48))
            .y_label_area_size(scale.of(AXIS))
            .build_cartesian_2d(left - pad..right + pad, heights)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(scale.stroke(1, GRID))
            .axis_style(scale.stroke(1, GRID))
            .set_all_tick_mark_size(scale.of(4))
            .label_style(scale.font(15, &MUTED))
            .x_desc("Size (bytes)")
            .x_labels(10)
            .y_labels(ticks as usize)
            .x_label_formatter(&|x| words::size_text(x.exp2()))
            .y_label_formatter(&|&y| words::rounded(if panel == Panel::Time { 10f64.powf(y) } else { y }))
            .draw()?;
        for (index, line) in lines.iter().enumerate().rev() {
            let places: Vec<_> = line.points().map(|point| panel.place(point, line.placement)).collect();
            chart.draw_series([PathElement::new(places.clone(), scale.stroke(2, colour(index)))])?;
            chart.draw_series(places.iter().flat_map(|&place| mark(place, index, scale)))?;
            let ring = |point| {
                Circle::new(panel.place(point, line.placement), scale.of(8), scale.stroke(1, WARNING))
            };
            chart.draw_series(self.cliff_tops(line).into_iter().map(ring))?;
        }
        Ok(())
    }
}

fn colour(line: usize) -> RGBColor {
    COLOURS[line % COLOURS.len()]
}

fn mark<P: Copy>(place: P, line: usize, scale: Scale) -> impl Iterator<Item = Circle<P, i32>> {
    let hole = (line >= COLOURS.len()).then(|| Circle::new(place, scale.of(2), WHITE.filled()));
    let radius = if hole.is_some() { 4 } else { 3 };
    [Circle::new(place, scale.of(radius), colour(line).filled())].into_iter().chain(hole)
}

impl Picture for Report<'_> {
    fn size(&self) -> (u32, u32) {
        let rows = (self.lines().0.len() + 1).div_ceil(KEY_COLUMNS) as i32;
        (WIDTH as u32, (HEADER + PANELS + rows * KEY_ROW + 24) as u32)
    }

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>, scale: Scale) -> DrawResult<(), B> {
        let (lines, common) = self.lines();
        let text = |text: &str, size, colour, x, y| {
            area.draw_text(text, &scale.anchored(size, colour, HPos::Left), scale.at(x, y))
        };
        text(&format!("tutti perf {}", self.collective), 24, &INK, 20, 24)?;
        text(&joined([self.census.summary(), common]), 16, &MUTED, 20, 48)?;
        for (left, panel) in [(0, Panel::Time), (WIDTH / 2, Panel::Bandwidth)] {
            let half = area.clone().shrink(scale.at(left, HEADER), scale.at(WIDTH / 2, PANELS));
            self.draw_panel(&half, scale, &lines, panel)?;
        }
        let key = |index: usize| {
            let (column, row) = ((index % KEY_COLUMNS) as i32, (index / KEY_COLUMNS) as i32);
            (AXIS + column * (WIDTH - 80) / KEY_COLUMNS as i32, HEADER + PANELS + 22 + row * KEY_ROW)
        };
        for (index, line) in lines.iter().enumerate() {
            let (x, y) = key(index);
            area.draw(&PathElement::new(
                [scale.at(x, y), scale.at(x + 24, y)],
                scale.stroke(2, colour(index)),
            ))?;
            mark(scale.at(x + 12, y), index, scale).try_for_each(|circle| area.draw(&circle))?;
            text(&line.label, 16, &INK, x + 32, y)?;
        }
        if lines.iter().any(|line| !self.cliff_tops(line).is_empty()) {
            let (x, y) = key(lines.len());
            area.draw(&Circle::new(scale.at(x + 12, y), scale.of(8), scale.stroke(1, WARNING)))?;
            text("cliff", 16, &INK, x + 32, y)?;
        }
        Ok(())
    }
}
