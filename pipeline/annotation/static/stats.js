// `children` that are strings become text nodes, so untrusted text is never parsed as HTML.
export function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const COLUMN_TITLES = ["Labeler", "Labels", "Skips", "Median seconds", "Agreement", "Prefers first position"];

const formatPercent = (fraction) => (fraction === null ? "" : `${Math.round(100 * fraction)}%`);

function renderLabelerRow(labeler) {
  const name = labeler.model_labelled ? `${labeler.name} (model-labelled)` : labeler.name;
  const agreement = labeler.shared_pairs ? `${formatPercent(labeler.agreement)} of ${labeler.shared_pairs} pairs` : "";
  const values = [name, labeler.labels, labeler.skipped, labeler.median_seconds?.toFixed(1) ?? "", agreement];
  const biasCell = createElement("td", labeler.side_bias ? "position-bias" : "", formatPercent(labeler.prefers_first));
  if (labeler.side_bias) biasCell.append(" (position bias)");
  return createElement("tr", "", ...values.map((value) => createElement("td", "", value)), biasCell);
}

// Returns the elements that display a `LabelStatistics` (agreement.py).
export function renderStatistics(statistics) {
  const agreement =
    statistics.alpha === null
      ? "Too few tasks have two labelers to measure inter-annotator agreement."
      : `Krippendorff's alpha is ${statistics.alpha.toFixed(2)}, on ${statistics.shared_tasks} shared tasks.`;
  const counts =
    `${statistics.labels} labels: ${statistics.model_labelled} model-labelled, ${statistics.all_bad} all bad, ` +
    `${statistics.written} with a written response. ${statistics.skipped} skips.`;
  const headerRow = createElement("tr", "", ...COLUMN_TITLES.map((title) => createElement("th", "", title)));
  return [
    createElement("h2", "", "Statistics"),
    createElement("p", "", `${counts} ${agreement}`),
    createElement("table", "", headerRow, ...statistics.labellers.map(renderLabelerRow)),
  ];
}
