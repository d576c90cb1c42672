// Everything that the service sends is put in as text, never as markup.

const LEADERS = 8; // Then comes the best of each family that has not been shown.
const $ = (selector) => document.querySelector(selector);
const form = $("#question");
const fields = form.elements;
let latest = 0;
let families = new Map();

async function call(path, body) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
  });
  $("#login").hidden = response.status !== 401;
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { field: answer.field });
  return answer;
}

function element(tag, className, ...content) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...content);
  return made;
}

const cell = (content) => element("td", "", content);
const name = (content) => element("td", "name", content);
const number = (content) => element("td", "number", content);
const percent = (share) => (typeof share === "number" ? `${(100 * share).toFixed(1)}%` : "–");
const times = (ratio) => (typeof ratio === "number" ? `${ratio.toFixed(2)}×` : "–");

function duration(ms) {
  if (ms == null) return "–";
  return ms < 1 ? `${+(1000 * ms).toPrecision(3)} µs` : `${+ms.toPrecision(3)} ms`;
}

function fill(section, rows, otherwise = "") {
  const note = Object.assign(element("td", "faint", otherwise), { colSpan: 9 });
  const shown = rows.length ? rows : [[note]];
  $(`${section} tbody`).replaceChildren(...shown.map((cells) => element("tr", "", ...cells)));
}

// "3", "1, 64, 56, 56", "1x64x56x56", "(0, 1), (0, 1)" or "same". What is none of these goes to
// the service as it is, to be refused with the rule.
function parse(text) {
  const listed = text.replace(/[(]/g, "[").replace(/[)]/g, "]").replace(/(?<=\d)\s*[x×\s]\s*(?=\d)/g, ",");
  try {
    const values = JSON.parse(`[${listed}]`);
    return values.length === 1 ? values[0] : values;
  } catch {
    return text;
  }
}

function question() {
  const read = (input) => {
    if (input.type === "checkbox") return input.checked;
    return input.value.trim() ? parse(input.value.trim()) : undefined;
  };
  const problem = { op: fields.op.value, dtype: fields.dtype.value };
  for (const input of fields[problem.op].elements) problem[input.name] = read(input);
  const limits = ["max_workspace", "max_error", "exact"].map((key) => [key, read(fields[key])]);
  return { problem, device: fields.device.value || null, explain: true, ...Object.fromEntries(limits) };
}

function reason(choice) {
  const owner = choice.borrowed_from ?? choice.device;
  const sentences = [{
    pinned: `Pinned for this problem on ${choice.device}.`,
    measured: `Measured: the fastest allowed kernel that was timed on this problem on ${choice.device}.`,
    model: `Predicted by the model of ${owner}.`,
    heuristic: "Estimated from the kernels' own cost formulas: no timing or model covers this problem.",
  }[choice.source]];
  if (choice.borrowed_from) sentences.push(`${choice.device} has no model of its own yet.`);
  if (choice.confidence != null) {
    sentences.push(`The chance that it is within 5% of the fastest is ${percent(choice.confidence)}.`);
  }
  if (choice.out_of_distribution) sentences.push("The problem lies outside what the model has seen.");
  return sentences.join(" ");
}

function showChoice(choice) {
  const shown = new Set();
  const ranked = [choice, ...choice.alternatives].filter(({ kernel }, place) => {
    const family = families.get(kernel) ?? kernel;
    return (place < LEADERS || !shown.has(family)) && shown.add(family);
  });
  const slowest = Math.max(...ranked.map((entry) => entry.predicted_ms ?? 0));
  $("#kernel").textContent = choice.kernel;
  $("#reason").textContent = reason(choice);
  fill("#ranking", ranked.map(({ kernel, predicted_ms: ms }) => {
    const bar = element("div", "bar");
    bar.style.width = `${(100 * (ms ?? 0)) / slowest}%`;
    const ratio = ms && choice.predicted_ms ? ms / choice.predicted_ms : null;
    return [name(kernel), cell(bar), number(duration(ms)), element("td", "number faint", times(ratio))];
  }));
  const excluded = Object.entries(choice.excluded ?? {});
  $("#excluded").hidden = !excluded.length;
  $("#excluded summary").textContent = `Ruled out: ${excluded.length}`;
  fill("#excluded", excluded.map(([kernel, why]) => [name(kernel), cell(why)]));
}

async function ask() {
  const turn = ++latest;
  const outcome = await call("v1/select", question()).catch((error) => error);
  if (turn !== latest) return;
  const failed = outcome instanceof Error;
  for (const input of fields) input.ariaInvalid = failed && input.name === outcome.field ? "true" : null;
  $("#choice").hidden = failed;
  $("#error").hidden = !failed;
  if (failed) $("#error").textContent = outcome.message;
  else showChoice(outcome);
}

function showOperation() {
  for (const fieldset of form.querySelectorAll("fieldset")) {
    fieldset.hidden = fieldset.disabled = fieldset.name !== fields.op.value;
  }
}

// The shortest spelling of a field: a pair of equal values is that value.
function spell(value) {
  if (!Array.isArray(value)) return `${value}`;
  const parts = value.map(spell);
  if (parts.length === 2 && parts[0] === parts[1] && !parts[0].includes(",")) return parts[0];
  return parts.map((part) => (part.includes(",") ? `(${part})` : part)).join(", ");
}

function describe({ op, input, weight, m, n, k, dtype, layout, ...rest }) {
  const sizes = op === "conv2d" ? `${input.join("×")} ∗ ${weight.join("×")}` : `${m}×${k} · ${k}×${n}`;
  const unusual = Object.entries(rest)
    .filter(([key, value]) => value !== false && spell(value) !== (key === "padding" ? "0" : "1"))
    .map(([key, value]) => (value === true ? key : `${key} ${spell(value)}`));
  return [`${op} ${sizes}`, ...unusual, dtype, layout].filter(Boolean).join(", ");
}

function tryOut(device, problem) {
  for (const [key, value] of Object.entries({ ...problem, device })) {
    if (fields[key].type === "checkbox") fields[key].checked = value;
    else fields[key].value = spell(value);
  }
  showOperation();
  form.scrollIntoView();
  ask();
}

async function showDevices() {
  const [{ devices }, { kernels }] = await Promise.all([call("v1/devices"), call("v1/kernels")]);
  families = new Map(kernels.map((kernel) => [kernel.name, kernel.family]));
  const chosen = fields.device.value || devices.find((device) => device.default)?.name;
  fields.device.replaceChildren(...devices.map((d) => new Option(d.name, d.name, false, d.name === chosen)));
  fill("#devices", devices.map((d) => [
    name(d.name), cell(d.backend || "imported"), cell(d.isa || "–"), number(d.threads || "–"),
    cell(d.default ? "this machine" : ""),
  ]));
}

async function showCards() {
  const { models } = await call("v1/models");
  fill("#cards", models.map(({ device, card }) => [
    name(device), number(card.tested?.toLocaleString() ?? "–"),
    ...["mean", "p10", "worst", "top1_accuracy", "best_single_score"].map((key) => number(percent(card[key]))),
    number(times(card.vendor_speedup)),
  ]), "No device has a model yet: run kernelpick tune.");
}

async function showDemand() {
  const { problems } = await call("v1/demand?limit=15");
  fill("#demand", problems.map(({ requests, device, problem, kernel, source }) => {
    const link = element("button", "", describe(problem));
    link.onclick = () => tryOut(device, problem);
    return [number(requests.toLocaleString()), cell(link), name(device), name(kernel ?? "–"), cell(source ?? "–")];
  }), "Nothing has been asked yet.");
}

async function load() {
  const sections = { "#devices": showDevices, "#cards": showCards, "#demand": showDemand };
  await Promise.all(Object.entries(sections).map(
    ([section, show]) => show().catch((error) => fill(section, [], error.message)),
  ));
  await ask();
}

fields.op.onchange = () => {
  showOperation();
  ask();
};
form.onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.elements.key.value.trim());
  load();
};
showOperation();
load();
