"use strict";
// Line plots in SVG. A line has `points` of [x, mean, spread] and a `style`.

const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"];
const DASHES = ["none", "7 4", "2 3", "8 3 2 3"];

// Strings become text nodes, so a user's names are never read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value || value === 0) node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const styleOf = (index) => ({
  stroke: COLOURS[index % COLOURS.length],
  "stroke-dasharray": DASHES[Math.floor(index / COLOURS.length) % DASHES.length],
  "stroke-width": 2,
});

// Round values that cover `low` to `high` in about five steps.
function ticks(low, high, leastStep = 0) {
  const rough = (high - low || Math.abs(high) || 1) / 5;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(leastStep, [1, 2, 5, 10].find((m) => m * decade >= 0.99 * rough) * decade);
  const first = Math.floor(low / step + 1e-9);
  const count = Math.max(1, Math.ceil(high / step - 1e-9) - first);
  return Array.from({ length: count + 1 }, (_, i) => Number(((first + i) * step).toPrecision(10)));
}

function plot({ title, axis, isShare }, lines) {
  const [width, height, left, right, top, bottom] = [460, 290, 52, 445, 10, 245];
  const points = lines.flatMap((line) => line.points);
  const least = (value) => points.reduce((found, p) => Math.min(found, value(p)), Infinity);
  const most = (value) => -least((p) => -value(p));
  const xs = ticks(least((p) => p[0]), most((p) => p[0]), axis === "epoch" ? 1 : 0);
  const ys = isShare ? ticks(0, 1) : ticks(Math.min(0, least((p) => p[1])), most((p) => p[1] + p[2]));
  const x = (v) => left + ((v - xs[0]) / (xs.at(-1) - xs[0])) * (right - left);
  const y = (v) => bottom - Math.min(1, Math.max(0, (v - ys[0]) / (ys.at(-1) - ys[0]))) * (bottom - top);
  const path = (own, side) => own.map((p) => `${x(p[0])},${y(p[1] + side * p[2])}`);
  const rule = (x1, y1, x2, y2) => svg("line", { x1, y1, x2, y2, stroke: "#e8e8e8" });
  const text = (content, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, `${content}`);
  const parts = [
    ...xs.flatMap((v) => [rule(x(v), top, x(v), bottom), text(v, x(v), bottom + 18, "middle")]),
    ...ys.flatMap((v) => [
      rule(left, y(v), right, y(v)),
      text(isShare ? `${Math.round(100 * v)}%` : v, left - 7, y(v) + 4, "end"),
    ]),
    text(axis, (left + right) / 2, height - 6, "middle"),
    ...lines.flatMap(({ name, points: own, style }) => {
      const band = [...path(own, 1), ...path(own, -1).reverse()].join(" ");
      const [lastX, lastY] = own.at(-1);
      return [
        svg("polygon", { points: band, fill: style.stroke, opacity: 0.15 }),
        svg("polyline", { points: path(own, 0).join(" "), fill: "none", ...style }, svg("title", {}, name)),
        svg("circle", { cx: x(lastX), cy: y(lastY), r: 3, fill: style.stroke }),
      ];
    }),
  ];
  const drawing = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, ...parts);
  return html("figure", {}, html("figcaption", {}, title), drawing);
}
