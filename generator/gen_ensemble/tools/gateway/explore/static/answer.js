// Shows what a pipeline gave one user. Ids and cells arrive as text, and are shown as they are.

import { bar, byId, element, span } from "./dom.js";

/** The explainer puts conditions between backticks. */
const sentence = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

function cells(pairs) {
  const entries = pairs.map(([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text)));
  return element("dl", { className: "cells" }, ...entries);
}

function identity(item) {
  const kept = item.kept.map(([name, text]) => span("kept", element("small", {}, name), " ", element("bdi", {}, text)));
  return span("identity", element("bdi", { className: "id" }, item.id), ...kept);
}

function result(item, scores) {
  const lowest = Math.min(0, ...scores);
  const share = (item.score - lowest) / (Math.max(...scores) - lowest || 1);
  const score = item.score === null ? [span("quiet", "no score")] : [bar(share), span("number", item.score_text)];
  const line = [span("position", item.position), identity(item), span("score", ...score)];
  if (!item.reason) return element("li", {}, element("div", { className: "line" }, ...line));
  const summary = element("summary", { className: "line" }, ...line);
  const more = element("div", { className: "more" }, element("p", {}, ...sentence(item.reason)), cells(item.columns));
  return element("li", {}, element("details", {}, summary, more));
}

function ranking(items) {
  if (!items.length) return element("p", { className: "quiet" }, "No item was returned.");
  const scores = items.map((item) => item.score).filter((score) => score !== null);
  return element("ol", { className: "ranking" }, ...items.map((item) => result(item, scores)));
}

function fate(item) {
  const badge = span(item.position ? "badge shown" : "badge", item.fate.replace("_", " "));
  const heading = element("p", { className: "verdict" }, identity(item), badge);
  const parts = [heading, element("p", {}, ...sentence(item.reason))];
  if (item.columns.length) parts.push(element("details", {}, element("summary", {}, "Columns"), cells(item.columns)));
  return element("article", {}, ...parts);
}

/** The bars are logarithmic, since the catalogue dwarfs every other stage. */
function funnel(stages) {
  const longest = Math.log1p(Math.max(1, ...stages.map(([, count]) => count)));
  return stages.map(([name, count]) =>
    element("li", {}, span("", name), bar(Math.log1p(count) / longest), span("number", count.toLocaleString("en"))),
  );
}

export function showUser(user) {
  const paragraphs = user.notes.map((note) => element("p", { className: "note" }, ...sentence(note)));
  byId("subject").textContent = user.title;
  byId("notes").replaceChildren(...paragraphs);
  byId("results").replaceChildren(user.outputs ? cells(user.outputs) : ranking(user.results));
  byId("asked").replaceChildren(...user.asked.map(fate));
  byId("funnel").replaceChildren(...funnel(user.stages));
  byId("funnel-card").hidden = !user.stages.length;
  byId("why").hidden = !user.stages.length;
}
