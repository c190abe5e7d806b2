//! Prometheus's text format. Every value is read afresh for each scrape, so there is no registry.

use std::fmt::Write;

#[derive(Default)]
pub(super) struct Exposition {
    text: String,
    /// The family that samples are added to.
    name: &'static str,
}

impl Exposition {
    pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// Starts a counter if `name` ends in `_total`, and else a gauge.
    pub(super) fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(self.text, "# HELP sealstore_{name} {help}\n# TYPE sealstore_{name} {kind}").ok();
        self.name = name;
        self
    }

    pub(super) fn only(&mut self, value: impl Into<i128>) {
        self.with(&[], value);
    }

    pub(super) fn each<V: Into<i128>>(
        &mut self,
        label: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) {
        samples.into_iter().for_each(|(text, value)| self.with(&[(label, text.as_ref())], value));
    }

    pub(super) fn with(&mut self, labels: &[(&str, &str)], value: impl Into<i128>) {
        let quoted = |(label, text): &(&str, &str)| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{label}=\"{text}\"")
        };
        let labels = labels.iter().map(quoted).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        writeln!(self.text, "sealstore_{}{labels} {}", self.name, value.into()).ok();
    }
}

impl From<Exposition> for String {
    fn from(exposition: Exposition) -> Self {
        exposition.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_sample() {
        let mut out = Exposition::default();
        out.family("x_total", "Help.").each("tenant", [("a\"} 1\nb\\", 7)]);
        let sample = r#"sealstore_x_total{tenant="a\"} 1\nb\\"} 7"#;
        let expected =
            ["# HELP sealstore_x_total Help.", "# TYPE sealstore_x_total counter", sample];
        assert_eq!(String::from(out).lines().collect::<Vec<_>>(), expected);
    }
}
