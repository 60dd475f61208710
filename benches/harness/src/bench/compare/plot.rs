//! One kind of row against its size, as SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::contest::Work;
use super::table::{Line, figure, size};

const OURS: RGBColor = RGBColor(0, 114, 178);
const THEIRS: RGBColor = RGBColor(213, 94, 0);
const FLOOR: RGBColor = RGBColor(120, 120, 120);

/// Both axes are logarithmic. There is no plot without a row that has a size.
pub(super) fn draw(title: &str, work: &Work, lines: &[&Line]) -> Result<Option<String>> {
    let points = |value: fn(&Line) -> Option<f64>| -> Vec<(f64, f64)> {
        let point = |line: &&Line| Some((*line.ours.parameters.get("bytes")? as f64, value(line)?));
        lines.iter().filter_map(point).filter(|(x, y)| x.is_normal() && y.is_normal()).collect()
    };
    let peer = lines.iter().find_map(|line| Some(line.peer.as_ref()?.name.as_str()));
    let floor = work.floor.map(|(_, label)| format!("floor: {label}"));
    let series = [
        (Some("warpwire"), OURS, points(|line| Some(line.ours.value))),
        (peer, THEIRS, points(|line| Some(line.peer.as_ref()?.value))),
        (floor.as_deref(), FLOOR, points(|line| Some(line.floor.as_ref()?.value))),
    ];
    if series[0].2.is_empty() {
        return Ok(None);
    }
    let range = |of: fn(&(f64, f64)) -> f64| {
        let all = || series.iter().flat_map(|one| &one.2).map(of);
        all().fold(f64::MAX, f64::min) / 1.3..all().fold(0.0, f64::max) * 1.3
    };
    let (sizes, values) = (range(|point| point.0), range(|point| point.1));
    let steps = (-3..9).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power)));
    let ticks = steps.filter(|tick| values.contains(tick)).collect();
    let measured = series[0].2.iter().map(|point| point.0).collect();

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (720, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(
            sizes.log_scale().with_key_points(measured),
            values.log_scale().with_key_points(ticks),
        )?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 15))
        .x_desc(format!("Size of a message; {}", lines[0].arrangement))
        .y_desc(lines[0].ours.unit.replace("us", "µs"))
        .x_label_formatter(&|&bytes| size(bytes))
        .y_label_formatter(&|&value| figure(value))
        .draw()?;
    for (label, colour, points) in series.iter().filter(|one| !one.2.is_empty()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points.iter().copied(), style).point_size(3))?
            .label(label.unwrap_or_default())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    // Times rise from the lower left, and rates flatten out at the upper right.
    let corner = match lines[0].ours.unit.ends_with("/s") {
        true => SeriesLabelPosition::LowerRight,
        false => SeriesLabelPosition::UpperLeft,
    };
    chart
        .configure_series_labels()
        .position(corner)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .border_style(FLOOR)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(Some(svg))
}
