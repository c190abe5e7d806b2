//! Draws the results as SVG. All its text is this program's own, so none needs escaping.

use super::Observation;

/// How every plot begins.
pub(super) const START: &str = "<!-- sealstore leakage -->";

const WIDTH: f64 = 960.0;
/// The room for the names, left of the first panel.
const LEFT: f64 = 140.0;
const PANEL: f64 = (WIDTH - LEFT) / 4.0;
const LINE: f64 = 22.0;
const CURVES_HEIGHT: f64 = 260.0;
/// The Okabe-Ito palette, whose colours people with colour blindness can tell apart.
const COLOURS: [&str; 8] =
    ["#999999", "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#000000"];

struct Svg(String);

pub(super) fn draw(rows: &[Observation]) -> String {
    let curves_top = LINE * (rows.len() + 4) as f64;
    let height = curves_top + CURVES_HEIGHT + 2.5 * LINE;
    let mut svg = Svg(format!(
        "{START}\n<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n"
    ));
    for (line, row) in (2..).zip(rows) {
        svg.text(LEFT - 10.0, LINE * f64::from(line), "end", &row.name);
    }
    svg.bars(0, "Saving, %", 1, rows.iter().map(|row| row.saving.map(|it| 100.0 * it)));
    svg.bars(1, "KL divergence, bits", 3, rows.iter().map(|row| Some(row.view.divergence())));
    svg.bars(2, "1/α at δ = 0", 0, rows.iter().map(|row| Some(row.view.crowd(0) as f64)));
    let identified = rows.iter().map(|row| Some(100.0 * row.identified_share()));
    svg.bars(3, "Chunks identified, %", 4, identified);
    svg.curves(curves_top, rows);
    svg.0 + "</svg>\n"
}

impl Svg {
    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.0 += &format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{text}</text>\n");
    }

    fn line(&mut self, colour: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        let points: Vec<_> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let points = points.join(" ");
        self.0 += &format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='1.5'/>\n"
        );
    }

    fn bars(
        &mut self,
        panel: u8,
        title: &str,
        decimals: usize,
        values: impl Iterator<Item = Option<f64>>,
    ) {
        let (x, values) = (LEFT + PANEL * f64::from(panel), values.collect::<Vec<_>>());
        let most = values.iter().flatten().fold(f64::MIN_POSITIVE, |most, &it| most.max(it));
        self.text(x, LINE, "start", title);
        for ((line, value), colour) in (2..).zip(values).zip(COLOURS) {
            let Some(value) = value else { continue };
            let (y, length) = (LINE * f64::from(line), (PANEL - 70.0) * value.max(0.0) / most);
            let top = y - 12.0;
            self.0 += &format!(
                "<rect x='{x}' y='{top}' width='{length:.1}' height='15' fill='{colour}'/>\n"
            );
            self.text(x + length + 5.0, y, "start", &format!("{value:.decimals$}"));
        }
    }

    /// Frequency by rank, both on logarithmic scales.
    fn curves(&mut self, top: f64, rows: &[Observation]) {
        let decades = |most: Option<u64>| most.unwrap_or(1).max(10).saturating_sub(1).ilog10() + 1;
        let across = decades(rows.iter().map(|row| row.view.frequencies().len() as u64).max());
        let up = decades(rows.iter().map(Observation::most_seen).max());
        let (right, bottom) = (WIDTH - 40.0, top + CURVES_HEIGHT);
        let x = |rank: f64| LEFT + (right - LEFT) * rank.log10() / f64::from(across);
        let y = |times: f64| bottom - CURVES_HEIGHT * times.log10() / f64::from(up);
        self.text(LEFT, top - LINE / 2.0, "start", "How often the host saw each item, by rank");
        for rank in (0..=across).map(|power| 10f64.powf(power.into())) {
            self.line("#e4e4e4", [(x(rank), top), (x(rank), bottom)]);
            self.text(x(rank), bottom + LINE, "middle", &rank.to_string());
        }
        for times in (0..=up).map(|power| 10f64.powf(power.into())) {
            self.line("#e4e4e4", [(LEFT, y(times)), (right, y(times))]);
            self.text(LEFT - 10.0, y(times) + 4.0, "end", &times.to_string());
        }
        for (row, colour) in rows.iter().zip(COLOURS) {
            let (frequencies, mut rank) = (row.view.frequencies().collect::<Vec<_>>(), 1.0);
            let steps = frequencies.chunk_by(PartialEq::eq).flat_map(|equal| {
                let first = rank;
                rank += equal.len() as f64;
                [first, rank - 1.0].map(|rank| (x(rank), y(equal[0] as f64)))
            });
            self.line(colour, steps);
        }
    }
}
