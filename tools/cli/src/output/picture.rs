//! Turns a drawing into SVG or PNG.

use anyhow::{Result, anyhow};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::register_font;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub const INK: RGBColor = RGBColor(33, 37, 41);
pub const MUTED: RGBColor = RGBColor(98, 106, 115);
pub const WARNING: RGBColor = RGBColor(214, 31, 31);

const FAMILY: &str = "sans-serif";

/// The pixels in one unit of a drawing.
#[derive(Clone, Copy)]
pub struct Scale(i32);

impl Scale {
    pub fn of(self, units: i32) -> i32 {
        self.0 * units
    }

    pub fn at(self, x: i32, y: i32) -> (i32, i32) {
        (self.of(x), self.of(y))
    }

    pub fn font(self, size: i32, colour: &RGBColor) -> TextStyle<'static> {
        (FAMILY, self.of(size)).into_font().color(colour)
    }

    /// A font for text that is placed by its middle, or by the middle of one end.
    pub fn anchored(self, size: i32, colour: &RGBColor, side: HPos) -> TextStyle<'static> {
        self.font(size, colour).pos(Pos::new(side, VPos::Center))
    }

    pub fn stroke(self, width: i32, colour: RGBColor) -> ShapeStyle {
        colour.stroke_width(self.of(width) as u32)
    }
}

pub trait Picture {
    /// The width and the height, in units.
    fn size(&self) -> (u32, u32);

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>, scale: Scale) -> DrawResult<(), B>;
}

pub fn svg(picture: &impl Picture) -> Result<String> {
    let mut text = String::new();
    render(picture, SVGBackend::with_string(&mut text, picture.size()), Scale(1))?;
    Ok(text)
}

pub fn png(picture: &impl Picture, out: &mut Vec<u8>) -> Result<()> {
    let (width, height) = (2 * picture.size().0, 2 * picture.size().1);
    let mut pixels = vec![0; 3 * width as usize * height as usize];
    render(picture, BitMapBackend::with_buffer(&mut pixels, (width, height)), Scale(2))?;
    let mut encoder = png::Encoder::new(out, width, height);
    encoder.set_color(png::ColorType::Rgb);
    Ok(encoder.write_header()?.write_image_data(&pixels)?)
}

fn render(picture: &impl Picture, backend: impl DrawingBackend, scale: Scale) -> Result<()> {
    // The font is part of the program, because compute nodes seldom have any.
    register_font(FAMILY, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| anyhow!("the font is broken"))?;
    let area = backend.into_drawing_area();
    let drawn = area.fill(&WHITE).and_then(|()| picture.draw(&area, scale)).and_then(|()| area.present());
    drawn.map_err(|cause| anyhow!("{cause}"))
}
