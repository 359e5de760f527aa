//! Plots of time and bus bandwidth against size.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::record::{Curve, Point};

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];
const FONT: &str = "sans-serif";

fn size(power: &i32) -> String {
    format!("{} {}", 1 << (power % 10), ["B", "KiB", "MiB", "GiB"][*power as usize / 10])
}

pub fn draw(path: &Path, title: &str, curves: &[Curve]) -> Result<()> {
    let sheet = SVGBackend::new(path, (960, 360)).into_drawing_area();
    sheet.fill(&WHITE)?;
    let (left, right) = sheet.titled(title, (FONT, 20))?.split_horizontally(480);
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let power = |point: &Point| point.bytes.ilog2() as i32;
    let powers = points().map(power).min().unwrap_or(0)..points().map(power).max().unwrap_or(0);
    let most = |value: fn(&Point) -> f64| points().map(value).fold(0.0, f64::max) * 1.1;

    // The two charts differ in the type of their axis.
    macro_rules! chart {
        ($area:expr, $label:expr, $range:expr, $field:ident) => {
            let mut builder = ChartBuilder::on(&$area);
            builder.margin(18).x_label_area_size(24).y_label_area_size(64);
            let mut chart = builder.build_cartesian_2d(powers.clone(), $range)?;
            let mut mesh = chart.configure_mesh();
            mesh.x_labels(7)
                .x_label_formatter(&size)
                .y_label_formatter(&|value| format!("{value}"));
            mesh.y_desc($label).label_style((FONT, 14)).light_line_style(TRANSPARENT).draw()?;
            for (curve, colour) in curves.iter().zip(COLOURS) {
                let line = curve.points.iter().map(|point| (power(point), point.$field));
                let stroke = colour.stroke_width(2);
                let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke);
                chart.draw_series(LineSeries::new(line, stroke))?.label(curve.name).legend(key);
            }
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperLeft)
                .label_font((FONT, 14))
                .background_style(WHITE)
                .draw()?;
        };
    }
    chart!(left, "time (µs)", (1.0..most(|point| point.time_us)).log_scale(), time_us);
    chart!(right, "bus bandwidth (GB/s)", 0.0..most(|point| point.busbw_gb_s), busbw_gb_s);
    Ok(sheet.present()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plot_names_its_curves_and_sizes() {
        let point = |power: u32| Point {
            bytes: 1 << power,
            time_us: 9.0 + f64::from(power * power),
            busbw_gb_s: power.into(),
        };
        let curve = Curve { name: "Genever", cores: 1.0, points: (2..=30).map(point).collect() };
        let path = std::env::temp_dir().join(format!("genever-plot-{}.svg", std::process::id()));
        draw(&path, "a sweep", &[curve]).unwrap();
        let picture = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        assert!(
            ["a sweep", "Genever", "32 KiB", "1 GiB"].iter().all(|text| picture.contains(text))
        );
    }
}
