//! The three matrices as heat maps, in which a darker cell is a faster link.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use strum::VariantArray;

use super::report::{Measure, Report};
use crate::output::{INK, MUTED, Picture, Scale, WARNING};
use crate::words::{self, rounded};

const SLOWEST: RGBColor = RGBColor(240, 247, 253);
const FASTEST: RGBColor = RGBColor(8, 81, 156);
const DIAGONAL: RGBColor = RGBColor(222, 224, 227);

/// The room left of a matrix, above it and below it.
const LEFT: i32 = 48;
const TOP: i32 = 116;
const BOTTOM: i32 = 84;
/// Up to this many ranks, each cell shows its value.
const LEGIBLE: i32 = 8;

/// The colour of a link with this share of the fastest one's speed.
fn shade(share: f64) -> RGBColor {
    let mix = |slow: u8, fast: u8| (f64::from(slow) + share * (f64::from(fast) - f64::from(slow))) as u8;
    RGBColor(mix(SLOWEST.0, FASTEST.0), mix(SLOWEST.1, FASTEST.1), mix(SLOWEST.2, FASTEST.2))
}

impl Report<'_> {
    /// The ranks, and the side of one cell.
    fn grid(&self) -> (i32, i32) {
        let ranks = self.census.ranks.len() as i32;
        (ranks, if ranks <= LEGIBLE { (288 / ranks).max(48) } else { (384 / ranks).max(3) })
    }

    fn draw_matrix<B: DrawingBackend>(
        &self,
        area: &DrawingArea<B, Shift>,
        scale: Scale,
        measure: Measure,
    ) -> DrawResult<(), B> {
        let ((ranks, cell), (name, unit)) = (self.grid(), measure.name_and_unit());
        let text = |text: &str, size, colour: &RGBColor, side, x, y| {
            area.draw_text(text, &scale.anchored(size, colour, side), scale.at(LEFT + x, TOP + y))
        };
        let rectangle = |[x, y, width, height]: [i32; 4], style| {
            area.draw(&Rectangle::new(
                [scale.at(LEFT + x, TOP + y), scale.at(LEFT + x + width, TOP + y + height)],
                style,
            ))
        };
        text(&format!("{name} ({})", unit.replace("us", "µs")), 17, &INK, HPos::Left, 0, -36)?;
        let step = (30u32.div_ceil(cell as u32)).next_power_of_two() as usize;
        for rank in (0..ranks).step_by(step) {
            text(&rank.to_string(), 15, &MUTED, HPos::Center, rank * cell + cell / 2, -11)?;
            text(&rank.to_string(), 15, &MUTED, HPos::Right, -8, rank * cell + cell / 2)?;
        }

        let fastest = self.links.iter().map(|link| measure.as_speed(measure.of(link))).fold(0.0, f64::max);
        let side = if cell > 8 { cell - 1 } else { cell };
        let square = |from: usize, to: usize| [to as i32 * cell, from as i32 * cell, side, side];
        (0..ranks as usize).try_for_each(|rank| rectangle(square(rank, rank), DIAGONAL.filled()))?;
        for link in &self.links {
            let (place, share) = (square(link.from, link.to), measure.as_speed(measure.of(link)) / fastest);
            rectangle(place, shade(share).filled())?;
            if ranks <= LEGIBLE {
                let (x, y, ink) =
                    (place[0] + side / 2, place[1] + side / 2, if share > 0.55 { WHITE } else { INK });
                text(
                    &rounded(measure.of(link)),
                    if cell > 60 { 16 } else { 13 },
                    &ink,
                    HPos::Center,
                    x,
                    y - 6,
                )?;
                text(link.transport.trim_start_matches("tl/"), 12, &ink, HPos::Center, x, y + 10)?;
            }
        }
        for link in self.links.iter().filter(|link| link.is_slow(measure)) {
            // Edge by edge, because a rectangle's outline has no width in SVG, and a closed path has gaps in PNG.
            let [x, y, ..] = square(link.from, link.to);
            let corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)];
            let frame = corners.map(|(right, down)| scale.at(LEFT + x + right * side, TOP + y + down * side));
            let pen = scale.stroke(if cell > 8 { 2 } else { 1 }, WARNING);
            frame.windows(2).try_for_each(|edge| area.draw(&PathElement::new(edge, pen)))?;
        }

        let (width, y) = (ranks * cell - 1, ranks * cell + 12);
        for x in 0..width / 4 {
            rectangle(
                [4 * x, y, 8.min(width - 4 * x), 8],
                shade(f64::from(4 * x) / f64::from(width)).filled(),
            )?;
        }
        for (share, side, x) in
            [(0.0, HPos::Left, 0), (0.5, HPos::Center, width / 2), (1.0, HPos::Right, width)]
        {
            text(
                &rounded(measure.as_speed(share * fastest)).replace("inf", "∞"),
                14,
                &MUTED,
                side,
                x,
                y + 20,
            )?;
        }
        Ok(())
    }
}

impl Picture for Report<'_> {
    fn size(&self) -> (u32, u32) {
        let (ranks, cell) = self.grid();
        ((3 * (LEFT + ranks * cell) + 24) as u32, (TOP + ranks * cell + BOTTOM) as u32)
    }

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>, scale: Scale) -> DrawResult<(), B> {
        let ((ranks, cell), height) = (self.grid(), self.size().1 as i32);
        let text = |text: &str, size, colour, y| {
            area.draw_text(text, &scale.anchored(size, colour, HPos::Left), scale.at(20, y))
        };
        text("tutti p2p", 24, &INK, 24)?;
        let size = words::size_text(self.config.bytes as f64);
        text(&format!("{}, transfers of {size}", self.census.summary()), 16, &MUTED, 48)?;
        let key = "Rows send and columns receive. Darker is faster. A red frame marks a link much slower than its like.";
        text(key, 15, &MUTED, height - 20)?;
        for (index, &measure) in (0..).zip(Measure::VARIANTS) {
            let width = LEFT + ranks * cell;
            self.draw_matrix(
                &area.clone().shrink(scale.at(index * width, 0), scale.at(width + 8, height)),
                scale,
                measure,
            )?;
        }
        Ok(())
    }
}
