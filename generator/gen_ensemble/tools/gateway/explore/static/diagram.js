// Draws a graph whose rows the gateway has chosen. The browser wraps the boxes' text, and the lines follow the boxes.

import { byId, element, span } from "./dom.js";

const ARROW = 4;
let observer;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function box(node) {
  if (node.kind === "bend") return element("div", { className: "bend" }, node.text ? span("", node.text) : "");
  const targets = node.targets.length ? span("unseen", `Leads to ${node.targets.join(", ")}.`) : "";
  return element("div", { className: `node ${node.kind}` }, element("b", {}, node.title), span("", node.text), targets);
}

const middle = (placed) => placed.offsetLeft + placed.offsetWidth / 2;
const bottom = (placed) => placed.offsetTop + placed.offsetHeight;

/** The path leaves the first box, runs through the bends, and ends in an arrow at the last box. */
function line([first, ...rest], isDashed) {
  let path = `M${middle(first)} ${bottom(first)}`;
  let previous = first;
  for (const next of rest) {
    const halfway = (bottom(previous) + next.offsetTop) / 2;
    path += `C${middle(previous)} ${halfway} ${middle(next)} ${halfway} ${middle(next)} ${next.offsetTop - ARROW}`;
    path += `V${next === rest.at(-1) ? next.offsetTop - 1 : bottom(next)}`;
    previous = next;
  }
  const arrow = `M${middle(previous) - ARROW} ${previous.offsetTop - ARROW - 1}l${ARROW} ${ARROW}l${ARROW} ${-ARROW}`;
  return [shape("path", { d: path, class: isDashed ? "dashed" : "" }), shape("path", { d: arrow })];
}

function figure(diagram) {
  const boxes = diagram.nodes.map(box);
  const rows = diagram.rows.map((row) => element("div", { className: "row" }, ...row.map((index) => boxes[index])));
  const lines = shape("svg", { "aria-hidden": "true" });
  const graph = element("div", { className: "graph" }, lines, ...rows);
  const draw = () =>
    lines.replaceChildren(...diagram.edges.flatMap((edge) => line(edge.path.map((index) => boxes[index]), edge.dashed)));
  const summary = element("summary", {}, element("h2", {}, diagram.title));
  const card = element("details", { className: "card" }, summary, element("div", { className: "scrolls" }, graph));
  return { card, graph, draw };
}

export function showDiagrams(diagrams) {
  const figures = diagrams.map(figure);
  figures[0].card.open = true;
  byId("diagrams").replaceChildren(...figures.map(({ card }) => card));
  observer?.disconnect();
  observer = new ResizeObserver(() => figures.forEach(({ draw }) => draw()));
  figures.forEach(({ graph }) => observer.observe(graph));
}
