// The table of runs, its plots, and picking up a newer copy of this file.

const POLL_SECONDS = 2;
const STATES = ["running", "waiting", "stopped", "not started", "failed", "damaged", "finished"];
const PLOTS = {
  loss: { title: "Training loss", axis: "epoch" },
  robust_accuracy: { title: "Validation accuracy under PGD", axis: "epoch", isShare: true },
  fgsm: { title: "Accuracy under FGSM", isShare: true },
  worst_case: { title: "Accuracy under every attack", isShare: true },
};
const $ = (selector) => document.querySelector(selector);
const percent = (share) => (100 * share).toFixed(2);
const view = { sort: null, descending: false, ticked: new Set() };
let source = $("#listed").textContent;
let listed = JSON.parse(source);

function accuracyColumn(title, key, kind) {
  function cell({ accuracy, masking }) {
    if (!accuracy[key]) return [];
    const [mean, spread] = accuracy[key];
    return [
      `${percent(mean)}%`,
      spread !== null && html("small", {}, html("span", {}, `± ${percent(spread)}`)),
      masking && key === "robust" && html("small", { class: "wrong" }, "masking"),
    ];
  }
  return { title, kind, cell, descending: true, value: (row) => row.accuracy[key]?.[0] };
}

function nameCell(row) {
  if (row.isSeed) return [row.name];
  const { name, report } = row.experiment;
  const link = report ? html("a", { href: report }, name) : name;
  const seeds = row.seeds > 1 ? ` · ${row.seeds} seeds` : "";
  const remark = row.damage || row.settings.join(" ");
  return [row.name, html("small", {}, link, seeds), html("small", { class: row.damage && "wrong" }, remark)];
}

function stateCell({ state, progress, left, measured, seeds }) {
  const label = html("span", { class: state }, state);
  if (!["running", "waiting", "stopped"].includes(state)) return [label];
  return [
    label,
    html("progress", { value: progress }),
    left && html("small", {}, html("span", {}, `${left} left`)),
    measured > 0 && html("small", {}, `${measured} of ${seeds} measured`),
  ];
}

const COLUMNS = [
  { title: "method", cell: nameCell, value: (row) => row.name },
  { title: "state", cell: stateCell, value: (row) => STATES.indexOf(row.state) - row.progress / 2 },
  { title: "ε", cell: (row) => [row.budget], value: (row) => row.budget || undefined },
  accuracyColumn("clean", "clean"),
  accuracyColumn("FGSM", "fgsm", "wide"),
  accuracyColumn("robust", "robust", "robust"),
  accuracyColumn("certified", "certified", "wide"),
];

// Numbers within text get one length, so that 0.02 comes before 0.1, and 5 before 10.
const sortable = (text) => text.replace(/\d+(\.\d+)?/g, (n) => Number(n).toFixed(9).padStart(24, "0"));

// A row without a value comes last, in either direction.
function inOrder(rows) {
  const column = COLUMNS[view.sort];
  function compare(first, second) {
    const [a, b] = [column.value(first), column.value(second)];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    const order = typeof a === "number" ? a - b : sortable(a).localeCompare(sortable(b));
    return view.descending ? -order : order;
  }
  return column ? [...rows].sort(compare) : rows;
}

function allRows() {
  return listed.experiments.flatMap((experiment) =>
    experiment.rows.map((row) => {
      const id = JSON.stringify([experiment.name, row.name]);
      const label = listed.experiments.length > 1 ? `${experiment.name}: ${row.name}` : row.name;
      const each = row.each.map((s) => ({ ...s, isSeed: true, id: id + s.name, label: `${label}, ${s.name}` }));
      return { ...row, experiment, id, label, each };
    }),
  );
}

function shownRows() {
  const words = $("#filter").value.toLowerCase().split(/\s+/);
  function matches(row) {
    const text = [row.name, row.experiment.name, row.state, row.budget, row.words].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  }
  const rows = inOrder(allRows().filter(matches));
  return $("#seeds").checked ? rows.flatMap((row) => [row, ...inOrder(row.each)]) : rows;
}

function toggle(id) {
  if (!view.ticked.delete(id)) view.ticked.add(id);
  drawPlots();
}

function sortBy(index) {
  view.descending = view.sort === index ? !view.descending : Boolean(COLUMNS[index].descending);
  view.sort = index;
  drawTable();
}

function drawTable() {
  const focused = document.activeElement.id;
  const direction = view.descending ? "descending" : "ascending";
  const headings = COLUMNS.map(({ title, kind }, i) => {
    const button = html("button", { id: `sort-${title}`, onclick: () => sortBy(i) }, title);
    return html("th", { class: kind, "aria-sort": view.sort === i && direction }, button);
  });
  const rows = shownRows().map((row) => {
    const { id, label } = row;
    const checked = view.ticked.has(id);
    const box = html("input", { type: "checkbox", id, checked, "aria-label": label, onchange: () => toggle(id) });
    const cells = COLUMNS.map((column, i) => html(i ? "td" : "th", { class: column.kind }, ...column.cell(row)));
    return html("tr", { class: row.isSeed && "seed" }, html("td", {}, !row.damage && box), ...cells);
  });
  $("thead").replaceChildren(html("tr", {}, html("td", {}), ...headings));
  $("tbody").replaceChildren(...rows);
  document.getElementById(focused)?.focus({ preventScroll: true });
}

function drawPlots() {
  const methods = allRows();
  const byId = new Map(methods.flatMap((row) => [row, ...row.each]).map((row) => [row.id, row]));
  const ticked = [...view.ticked].map((id) => byId.get(id)).filter(Boolean);
  const rows = ticked.length ? ticked : methods.filter((row) => row.state === "running");
  const swatch = (i) => svg("svg", { viewBox: "0 0 28 10" }, svg("line", { x2: 28, y1: 5, y2: 5, ...styleOf(i) }));
  $("#legend").replaceChildren(...rows.map((row, i) => html("span", {}, swatch(i), row.label)));
  const figures = Object.entries(PLOTS).flatMap(([key, kind]) => {
    const lines = rows
      .map((row, i) => ({ name: row.label, axis: kind.axis ?? row.axis, points: row.curves[key], style: styleOf(i) }))
      .filter((line) => line.points);
    // Sizes in different norms do not share an axis.
    const axes = [...new Set(lines.map((line) => line.axis))];
    return axes.map((axis) => plot({ ...kind, axis }, lines.filter((line) => line.axis === axis)));
  });
  $(".plots").replaceChildren(...figures);
}

// A process that was killed cannot say so, but its files stop changing.
function statusOf({ name, progress, left, changed, epoch_seconds }) {
  const quiet = Date.now() / 1000 - changed;
  const silence = quiet > 300 + 3 * epoch_seconds ? ` No news for ${Math.round(quiet / 60)} min.` : "";
  return `${name} is running: ${Math.floor(100 * progress)}% done${left ? `, about ${left} left` : ""}.${silence}`;
}

function drawStatus() {
  const inState = (state) => listed.experiments.filter((experiment) => experiment.state === state);
  const counts = STATES.filter((s) => inState(s).length).map((s) => `${inState(s).length} ${s}`);
  const lines = [`Experiments: ${counts.join(", ") || "none yet"}.`, ...inState("running").map(statusOf)];
  if (lines.join("") !== $("#status").textContent) {
    $("#status").replaceChildren(...lines.map((line) => html("p", {}, line)));
  }
  $("#usual").textContent = listed.usual.length ? `Where a setting is not shown: ${listed.usual.join(" ")}.` : "";
}

function draw() {
  drawStatus();
  drawTable();
  drawPlots();
}

// A page opened from disk may not fetch a file, but it may load one in a frame, which then sends
// its data back. A frame that sends nothing holds the finished report.
function poll() {
  if (document.hidden) return setTimeout(poll, 1000 * POLL_SECONDS);
  const frame = html("iframe", { hidden: true, name: "defend-poll", src: `${location.pathname}?${Date.now()}` });
  let answered = false;
  window.onmessage = ({ source: sender, data }) => {
    if (sender !== frame.contentWindow) return;
    answered = true;
    if (data === source) return drawStatus();
    [source, listed] = [data, JSON.parse(data)];
    draw();
  };
  frame.onload = () =>
    setTimeout(() => {
      frame.remove();
      if (answered) poll();
      else location.reload();
    }, 1000 * POLL_SECONDS);
  document.body.append(frame);
}

if (window.name === "defend-poll") {
  parent.postMessage(source, "*");
} else {
  $("#filter").oninput = $("#seeds").onchange = drawTable;
  draw();
  setTimeout(poll, 1000 * POLL_SECONDS);
}
