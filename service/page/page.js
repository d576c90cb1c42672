// Everything that the service or the address gives is put in as text, never as markup.

const TYPING_PAUSE_MS = 400;
const DEMAND_EVERY_MS = 3000;
const PATIENCE_MS = 30_000;
const LONGEST_BAR = 6; // Times the fastest. Beside a very slow kernel, the leaders would all look alike.

// ---- Reading what people type. Each reader gives undefined for text that it cannot read. ----

// "4,096", "4 096", "4_096", ".001", "1e-3", or with a decimal comma, "0,001".
function readNumber(text) {
  const grouped = /^[1-9]\d{0,2}([,_' ]\d{3})+(\.\d+)?$/.test(text);
  const plain = grouped ? text.replace(/[,_' ]/g, "") : text.replace(",", ".");
  return /^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(plain) && isFinite(plain) ? Number(plain) : undefined;
}

// "4.000" is four to some and four thousand to others, so a count has no point.
function readCount(text) {
  const value = readNumber(text);
  return Number.isInteger(value) && !text.includes(".") ? value : undefined;
}

function readShare(text) {
  const value = readNumber(text.replace(/\s*%$/, ""));
  return value && text.endsWith("%") ? value / 100 : value;
}

function readBytes(text) {
  const [, digits, prefix, binary] = text.toLowerCase().match(/^(.*?)\s*(?:([kmgt])(i)?)?(?:b|bytes?)?$/);
  const unit = prefix ? (binary ? 1024 : 1000) ** ("kmgt".indexOf(prefix) + 1) : 1;
  const bytes = Math.round((prefix ? readNumber(digits) : readCount(digits)) * unit);
  return isFinite(bytes) ? bytes : undefined;
}

// "3", "1, 64, 56, 56", "1x64x56x56", "torch.Size([1, 64, 56, 56])" or "(0, 1), (0, 1)".
function readSizes(text) {
  const listed = text
    .replace(/^torch\.Size/, "").replaceAll("(", "[").replaceAll(")", "]")
    .replace(/(?<=\d)\s*[x×*\s]\s*(?=\d)/gi, ",").replace(/,\s*(?=\]|$)/g, "");
  if (/[^\d\s,[\]]/.test(listed)) return undefined;
  try {
    let sizes = JSON.parse(`[${listed}]`);
    while (sizes.length === 1) [sizes] = sizes;
    return sizes;
  } catch {
    return undefined;
  }
}

// In "1, 1,024, 14, 14" a comma marks thousands. It can only where something else parts the sizes.
function readShape(text, rank) {
  const joined = /[x×*\s]/i.test(text) ? text.replace(/(?<=\b\d{1,3}),(?=\d{3}(?!\d))/g, "") : text;
  return [text, joined].map(readSizes).find((sizes) => sizes?.length === rank);
}

const COUNT = { read: readCount, rule: "a whole number, such as 64 or 4,096" };
const PAIR = { read: readSizes, rule: "a whole number, or two such as 2, 1" };
const SHAPE = { read: (text) => readShape(text, 4), rule: "four whole numbers, such as 1, 64, 56, 56" };
const PADDING = {
  read: (text) => text.toLowerCase().match(/^\W?(same|valid)\W?$/)?.[1] ?? readSizes(text),
  rule: "a whole number, two, two pairs such as (0, 1), (0, 1), or same or valid",
};
const BYTES = { read: readBytes, rule: "a size, such as 4,096, 64 MB or 1.5 GiB" };
const SHARE = { read: readShare, rule: "a number from zero up, such as 0.001, 1e-3 or 0.1%" };

// ---- What can be asked ----

// A field is typed and has a `kind`, is chosen from `options`, or is a checkbox if its `usual`
// value is false. `usual` is what the service takes for a field that is left out.
const DTYPE = { label: "Type", options: ["float32", "float16", "bfloat16", "float64"] };
const OPERATIONS = {
  conv2d: {
    fields: {
      dtype: DTYPE,
      input: { label: "Input N, C, H, W", kind: SHAPE, required: true },
      weight: { label: "Weight K, C/g, R, S", kind: SHAPE, required: true },
      stride: { label: "Stride", kind: PAIR, usual: 1 },
      padding: { label: "Padding", kind: PADDING, usual: 0 },
      dilation: { label: "Dilation", kind: PAIR, usual: 1 },
      groups: { label: "Groups", kind: COUNT, usual: 1 },
      layout: { label: "Layout", options: ["nchw", "nhwc"] },
      max_pool: { label: "Max pool", usual: false },
    },
    example: { input: [1, 64, 56, 56], weight: [64, 64, 3, 3], padding: 1, layout: "nhwc" },
    sizes: ({ input, weight }) => `${input.join("×")} ∗ ${weight.join("×")}`,
  },
  matmul: {
    fields: {
      dtype: DTYPE,
      m: { label: "m", kind: COUNT, required: true },
      n: { label: "n", kind: COUNT, required: true },
      k: { label: "k", kind: COUNT, required: true },
      batch: { label: "Batch", kind: COUNT, usual: 1 },
      trans_a: { label: "a transposed", usual: false },
      trans_b: { label: "b transposed", usual: false },
      constant_b: { label: "b is a weight", usual: false },
    },
    example: { m: 16, n: 16, k: 16, batch: 4096 },
    sizes: ({ m, n, k }) => `${m}×${k} · ${k}×${n}`,
  },
};
const LIMITS = {
  max_workspace: { label: "Max workspace", kind: BYTES, hint: "no limit", unit: " bytes" },
  max_error: { label: "Max error", kind: SHARE, hint: "the type's default" },
  exact: { label: "Exact only", usual: false },
};

// The shortest spelling of a value: a pair of equal values is that value.
function spell(value) {
  if (!Array.isArray(value)) return `${value}`;
  const parts = value.map(spell);
  if (parts.length === 2 && parts[0] === parts[1] && !parts[0].includes(",")) return parts[0];
  return parts.map((part) => (part.includes(",") ? `(${part})` : part)).join(", ");
}

// Words for each optional field whose value is not the usual one.
function unusual(fields, values) {
  return Object.entries(fields).flatMap(([key, { label, options, required, usual, unit }]) => {
    const value = values[key] ?? usual;
    if (required || spell(value) === spell(usual)) return [];
    if (options) return [value];
    const words = label.toLowerCase();
    return [value === true ? words : `${words} ${unit ? counted(value) + unit : spell(value)}`];
  });
}

function describe(problem) {
  const { fields, sizes } = OPERATIONS[problem.op];
  return [`${problem.op} ${sizes(problem)}`, ...unusual(fields, problem)].join(", ");
}

// ---- Elements ----

const $ = (selector) => document.querySelector(selector);

function element(tag, properties, ...content) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...content);
  return made;
}

const cell = (className, ...content) => element("td", { className }, ...content);
const plain = (content) => cell("", content);
const number = (content) => cell("number", content);
const name = (content, note) => cell("name", content, note ? element("small", {}, note) : "");

const counted = (count) => count.toLocaleString("en");
const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
const times = (ratio) => (ratio == null ? "–" : `${ratio.toFixed(ratio < 100 ? 2 : 0)}×`);

function duration(ms) {
  if (ms == null) return "–";
  const [unit, size] = [["s", 1e3], ["ms", 1]].find(([, least]) => ms >= least) ?? ["µs", 1e-3];
  return `${+(ms / size).toPrecision(3)} ${unit}`;
}

// Shows a message, or hides its element if there is none.
function say(selector, message) {
  Object.assign($(selector), { textContent: message ?? "", hidden: !message });
}

// Each cell carries its column's title, which a narrow screen shows beside it. Rows that have not
// changed are left alone, so that a refresh takes away neither focus nor selection.
function fill(section, rows, otherwise = "") {
  const titles = [...$(section).querySelectorAll("th")].map((title) => title.textContent);
  const note = Object.assign(cell("faint", otherwise), { colSpan: titles.length });
  const body = element("tbody", {}, ...(rows.length ? rows : [[note]]).map((cells) => {
    if (cells.length === titles.length) cells.forEach((td, column) => (td.dataset.column = titles[column]));
    return element("tr", {}, ...cells);
  }));
  if (!body.isEqualNode($(`${section} tbody`))) $(`${section} tbody`).replaceWith(body);
}

// ---- Calling the service ----

const refusal = (message, details) => Object.assign(new Error(message), details);

async function call(path, body, key = sessionStorage.getItem("key")) {
  // A header holds bytes, and the service compares them with its keys in UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${bytes}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => {
    throw refusal("cannot reach the service: check that it is running, and press Select to try again");
  });
  const { ok, status } = response;
  if (status === 401) $("#login").hidden = false;
  const answer = await response.json().catch(() => null);
  if (ok && answer) return answer;
  const foreign = `cannot read the reply, of status ${status}: a proxy may have answered for the service`;
  throw refusal(typeof answer?.error === "string" ? answer.error : foreign, { field: answer?.field, status });
}

// A key that was copied from a document often brings its quotes along, and is then tried without.
async function logIn(typed) {
  for (const key of new Set([typed, typed.replace(/^["'`‘-‟«»\s]+|["'`‘-‟«»\s]+$/g, "")])) {
    try {
      await call("v1/devices", undefined, key);
      return sessionStorage.setItem("key", key);
    } catch (error) {
      if (error.status !== 401) throw error;
    }
  }
  throw refusal("the service does not know this key: check it, and try again");
}

// ---- The form, and the address that mirrors it ----

const form = $("#question");
const inputs = form.elements;
let defaultDevice = "";

function control([key, { label, kind, options, usual, hint }]) {
  if (options) return element("label", {}, label, element("select", { name: key }, ...options.map((o) => new Option(o))));
  if (kind) return element("label", {}, label, element("input", { name: key, placeholder: hint ?? usual ?? "" }));
  return element("label", { className: "check" }, element("input", { name: key, type: "checkbox" }), label);
}

// A value that a list lacks is added to it, so that it is refused and not replaced in silence.
function enter(input, text) {
  if (input.type === "checkbox") return void (input.checked = !["", "false", "0"].includes(text));
  if (input.options && text && ![...input.options].some((o) => o.value === text)) input.add(new Option(text, text));
  input.value = text || (input.options?.[0]?.value ?? "");
}

function queryOf(values) {
  const given = Object.entries(values).filter(([, value]) => value !== false && value !== "");
  return new URLSearchParams(given.map(([key, value]) => [key, spell(value)]));
}

const fieldsOf = (op) => (Object.hasOwn(OPERATIONS, op) ? OPERATIONS[op].fields : {});
const exampleOf = (op) => queryOf({ op, ...OPERATIONS[op]?.example });

function showProblem(query) {
  enter(inputs.op, query.get("op"));
  $("#problem").replaceChildren(...Object.entries(fieldsOf(inputs.op.value)).map(control));
  for (const input of $("#problem").elements) enter(input, query.get(input.name) ?? "");
}

function showAddress() {
  const query = new URLSearchParams(location.search);
  showProblem(query.has("op") ? query : new URLSearchParams([...query, ...exampleOf(inputs.op.options[0].value)]));
  for (const input of $("#limits").elements) enter(input, query.get(input.name) ?? "");
  enter(inputs.device, query.get("device") ?? defaultDevice);
}

// One edit makes one entry in the history, however often the typing pauses.
let editing = false;

function updateAddress(finished) {
  const named = [...inputs].filter((input) => input.name);
  const query = `?${queryOf(Object.fromEntries(named.map((i) => [i.name, i.type === "checkbox" ? i.checked : i.value])))}`;
  const changed = query !== location.search;
  if (changed) history[editing ? "replaceState" : "pushState"](null, "", query);
  editing = !finished && (editing || changed);
}

function readFields(fields) {
  return Object.fromEntries(Object.entries(fields).map(([field, { label, kind, options, required }]) => {
    if (!kind) return [field, options ? inputs[field].value : inputs[field].checked];
    const text = inputs[field].value.normalize("NFKC").replace(/\s+/g, " ").trim();
    const value = text ? kind.read(text) : undefined;
    if (value === undefined && (text || required)) {
      const what = text ? `read “${text.slice(0, 60)}” as` : "select without";
      throw refusal(`cannot ${what} ${label}: it must be ${kind.rule}`, { field });
    }
    return [field, value];
  }));
}

function readQuestion() {
  const op = inputs.op.value;
  return { problem: { op, ...readFields(fieldsOf(op)) }, device: inputs.device.value || null, ...readFields(LIMITS) };
}

// ---- The answer ----

const SOURCES = { pinned: "pinned", measured: "measured", model: "predicted", heuristic: "estimated" };

function reason(choice) {
  const sentences = [{
    pinned: "Pinned for this problem.",
    measured: "Measured: the fastest allowed kernel that was timed on this problem.",
    model: choice.borrowed_from
      ? `Predicted by the model of ${choice.borrowed_from}, since this device has none of its own yet.`
      : "Predicted by this device's model.",
    heuristic: "Estimated from the kernels' own cost formulas: no timing or model covers this problem.",
  }[choice.source]];
  if (choice.confidence != null) {
    sentences.push(`The chance that it is within 5% of the fastest is ${percent(choice.confidence)}.`);
  }
  if (choice.out_of_distribution) sentences.push("The problem lies outside what the model has seen.");
  if (new Set(Object.values(choice.sources)).size > 1) {
    sentences.push("Measured times rank first, then the model's predictions, then estimates from formulas, however fast those look.");
  }
  return sentences.join(" ");
}

function showChoice(question, choice) {
  const ranked = [choice, ...choice.alternatives];
  const known = ranked.map((entry) => entry.predicted_ms).filter(Boolean);
  const fullBar = Math.min(Math.max(...known), Math.max(LONGEST_BAR * Math.min(...known), choice.predicted_ms));
  say("#asked", [`${describe(question.problem)} on ${choice.device}`, ...unusual(LIMITS, question)].join(", "));
  say("#kernel", choice.kernel);
  say("#reason", reason(choice));
  say("#ranking th", `${ranked.length} allowed ${ranked.length === 1 ? "kernel" : "kernels"}`);
  fill("#ranking", ranked.map(({ kernel, predicted_ms: ms }) => {
    const source = ms == null ? "" : choice.sources[kernel];
    const bar = element("div", { className: `bar ${source} ${ms > fullBar ? "cut" : ""}` });
    bar.style.width = `${ms ? 100 * Math.min(1, ms / fullBar) : 0}%`;
    const ratio = times(ms && choice.predicted_ms ? ms / choice.predicted_ms : null);
    return [name(kernel), plain(bar), number(duration(ms)), cell("number faint", ratio), cell(`source ${source}`, SOURCES[source] ?? "unknown")];
  }));
  const excluded = Object.entries(choice.excluded);
  $("#excluded").hidden = !excluded.length;
  say("#excluded summary", `${excluded.length} ruled out`);
  fill("#excluded", excluded.map(([kernel, why]) => [name(kernel), plain(why)]));
}

let turn = 0;
let pause;

// From the first keystroke, the answer on screen and any on its way are to another question.
function outdate() {
  clearTimeout(pause);
  $("#answer").ariaBusy = "true";
  return ++turn;
}

// The service does not count an explained select as demand, which suits a half-typed problem.
// One that `counts` is therefore also put as a plain select.
async function ask(counts = false) {
  const mine = outdate();
  let failure;
  try {
    const question = readQuestion();
    const [choice] = await Promise.all([
      call("v1/select", { ...question, explain: true }),
      counts && call("v1/select", question),
    ]);
    if (mine === turn) showChoice(question, choice);
  } catch (error) {
    failure = error;
  }
  if (mine !== turn) return;
  for (const input of inputs) input.ariaInvalid = input.name && input.name === failure?.field ? "true" : null;
  say("#error", failure?.message);
  $("#choice").hidden = Boolean(failure);
  $("#answer").ariaBusy = null;
}

// ---- What the service knows ----

function showDevices(devices) {
  defaultDevice = devices.find((device) => device.default)?.name ?? "";
  const chosen = inputs.device.value || defaultDevice;
  inputs.device.replaceChildren(...devices.map((device) => new Option(device.name, device.name)));
  enter(inputs.device, chosen);
  fill("#devices", devices.map((d) => [
    name(d.name, d.default && "this machine"), plain(d.backend || "imported"), plain(d.isa || "–"),
    number(d.threads || "–"), plain(d.model === d.name ? "its own" : d.model ? `borrowed from ${d.model}` : "none"),
  ]));
}

function showCards(models, devices) {
  const here = devices.find((device) => device.default);
  say("#untuned", here?.model && here.model !== here.name
    ? `This machine (${here.name}) has not been tuned. It borrows the model of ${here.model}, whose figures were measured on that device and may not hold here. Run “kernelpick tune” to get its own.`
    : null);
  fill("#cards", models.map(({ device, card }) => {
    // An imported device starts from other timings, less the held-out ones. Any other starts from a whole model.
    const imported = devices.some((d) => d.name === device && !d.backend);
    const caveat = !imported && card.started_from.length
      && `started from the model of ${card.started_from.join(", ")}, which may have seen the held-out problems`;
    return [
      name(device, caveat), number(counted(card.tested)),
      ...["mean", "p10", "worst", "top1_accuracy", "best_single_score"].map((key) => number(percent(card[key]))),
      number(times(card.vendor_speedup)),
    ];
  }), "No device has a model yet: run “kernelpick tune”.");
}

async function showCatalog() {
  try {
    const [{ devices }, { models }] = await Promise.all([call("v1/devices"), call("v1/models")]);
    showDevices(devices);
    showCards(models, devices);
  } catch (error) {
    for (const section of ["#devices", "#cards"]) fill(section, [], error.message);
  }
}

async function showDemand() {
  try {
    const { problems } = await call("v1/demand?limit=15");
    fill("#demand", problems.map(({ requests, device, problem, kernel, source }) => [
      plain(element("a", { href: `?${queryOf({ device, ...problem })}` }, describe(problem))),
      number(counted(requests)), name(device), name(kernel ?? "–"), plain(SOURCES[source] ?? "–"),
    ]), "Nothing has been asked yet.");
  } catch (error) {
    fill("#demand", [], error.message);
  }
}

// ---- Events ----

const load = () => Promise.all([showCatalog(), showDemand(), ask()]);

function askAfterPause(finished) {
  outdate();
  pause = setTimeout(() => {
    updateAddress(finished);
    ask(finished);
  }, TYPING_PAUSE_MS);
}

form.oninput = () => askAfterPause(false);
form.onchange = ({ target }) => {
  if (target === inputs.op) showProblem(exampleOf(target.value));
  askAfterPause(true); // A press of Select may be what ended the edit. The pause lets the two count once.
};
form.onsubmit = (event) => {
  event.preventDefault();
  updateAddress(true);
  ask(true);
  if (!defaultDevice) showCatalog(); // It could not be loaded before.
};
window.onpopstate = () => {
  editing = false;
  showAddress();
  ask();
};
$("#login").oninput = () => say("#login .error", null);
$("#login").onsubmit = async (event) => {
  event.preventDefault();
  const { key } = event.target.elements;
  try {
    await logIn(key.value.replace(/\p{C}/gu, "").trim());
  } catch (error) {
    say("#login .error", error.message);
    return key.select();
  }
  key.value = "";
  $("#login").hidden = true;
  load();
};
setInterval(() => document.hidden || !$("#login").hidden || showDemand(), DEMAND_EVERY_MS);

inputs.op.replaceChildren(...Object.keys(OPERATIONS).map((op) => new Option(op)));
$("#limits").replaceChildren(...Object.entries(LIMITS).map(control));
showAddress();
load();
