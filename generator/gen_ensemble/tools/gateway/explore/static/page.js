// Asks the gateway, and hands its answers to the parts of the page.

import { showUser } from "./answer.js";
import { showDiagrams } from "./diagram.js";
import { byId, element } from "./dom.js";
import { showForm } from "./request.js";

const MOST_ASKED = 10;
let pipeline;
let requestBody;
// The rows whose results are on show. A question about an item is about those, whatever has been typed since.
let shownBody;
let askedItems = [];
let latest;

async function call(path, options) {
  const response = await fetch(path, { ...options, signal: latest.signal }).catch(() => {
    throw new Error("The gateway does not answer. Check that it is still running.");
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok || !answer) throw new Error(problem(answer) ?? `The gateway answered ${response.status}.`);
  return answer;
}

function problem(answer) {
  const lines = answer?.detail?.map(({ loc, msg }) => {
    const place = loc.slice(1).map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("");
    const cause = msg.charAt(0).toUpperCase() + msg.slice(1);
    return place ? `${place.replace(/^\./, "")}: ${cause}` : cause;
  });
  return lines?.join("\n");
}

function hideAnswer() {
  byId("answer").hidden = true;
  byId("funnel-card").hidden = true;
}

/** Makes a handler that cancels the one before it, so that a slow answer never replaces a newer one. */
const handler = (action) => async (event) => {
  event?.preventDefault();
  latest?.abort();
  const own = (latest = new AbortController());
  document.body.classList.add("busy");
  byId("error").textContent = "";
  try {
    await action();
  } catch (error) {
    if (own.signal.aborted) return;
    byId("error").textContent = error.message;
    hideAnswer();
  }
  document.body.classList.remove("busy");
};

const address = (name) => `pipelines/${encodeURIComponent(name)}`;

async function describe(name) {
  pipeline = await call(address(name));
  document.title = `${name} · gen-ensemble`;
  byId("build").textContent = pipeline.origin;
  byId("item-label").textContent = pipeline.item;
  byId("known-items").replaceChildren(...pipeline.known_items.map((value) => element("option", { value })));
  showDiagrams(pipeline.diagrams);
}

async function run(body) {
  const query = new URLSearchParams(askedItems.map((item) => ["item", item]));
  const headers = { "Content-Type": "application/json" };
  const answer = await call(`${address(pipeline.name)}?${query}`, { method: "POST", headers, body });
  if (answer.origin !== pipeline.origin) {
    const fields = JSON.stringify(pipeline.fields);
    await describe(pipeline.name);
    if (JSON.stringify(pipeline.fields) !== fields) requestBody = showForm(pipeline);
  }
  const choice = byId("user");
  const chosen = body === shownBody ? choice.selectedIndex : 0;
  shownBody = body;
  choice.replaceChildren(...answer.users.map((user) => element("option", {}, user.title)));
  choice.selectedIndex = Math.min(chosen, answer.users.length - 1);
  choice.hidden = answer.users.length === 1;
  byId("subject").hidden = !choice.hidden;
  choice.onchange = () => showUser(answer.users[choice.selectedIndex]);
  choice.onchange();
  byId("answer").hidden = false;
  byId("status").textContent = `Showing results for ${answer.users[choice.selectedIndex].title}.`;
}

async function open() {
  askedItems = [];
  hideAnswer();
  // Until the new form is there, the old one would send its rows to the pipeline before.
  byId("request").inert = true;
  await describe(byId("pipeline").value);
  requestBody = showForm(pipeline);
  byId("request").inert = false;
  if (pipeline.samples.length) await run(requestBody());
}

async function ask() {
  askedItems = [...new Set([byId("item").value, ...askedItems])].slice(0, MOST_ASKED);
  byId("item").select();
  await run(shownBody);
}

async function start() {
  const names = await call("pipelines");
  byId("pipeline").replaceChildren(...names.map((value) => element("option", { value }, value)));
  await open();
}

byId("pipeline").onchange = handler(open);
byId("request").onsubmit = handler(() => run(requestBody()));
byId("ask").onsubmit = handler(ask);
handler(start)();
