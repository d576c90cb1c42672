// The form, and the address that mirrors it.

import { $, element } from "./elements.js";
import { LIMITS, OPERATIONS, fieldsOf, queryOf } from "./questions.js";
import { refusal } from "./service.js";

export const form = $("#question");
const inputs = form.elements;
export let defaultDevice = "";
// One edit makes one entry in the history, however often the typing pauses.
let editing = false;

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

const exampleOf = (op) => queryOf({ op, ...OPERATIONS[op]?.example });

function showProblem(query) {
  enter(inputs.op, query.get("op"));
  const fields = fieldsOf(inputs.op.value);
  $("#problem").replaceChildren(...Object.entries(fields).map(control));
  for (const input of $("#problem").elements) {
    enter(input, query.get(input.name) ?? (fields[input.name].usual === true ? "true" : ""));
  }
}

export const showExample = (op) => showProblem(exampleOf(op));

export function showAddress() {
  editing = false;
  const query = new URLSearchParams(location.search);
  showProblem(query.has("op") ? query : new URLSearchParams([...query, ...exampleOf(inputs.op.options[0].value)]));
  for (const input of $("#limits").elements) enter(input, query.get(input.name) ?? "");
  enter(inputs.device, query.get("device") ?? defaultDevice);
}

export function updateAddress(finished) {
  const named = [...inputs].filter((input) => input.name);
  const query = `?${queryOf(Object.fromEntries(named.map((i) => [i.name, i.type === "checkbox" ? i.checked : i.value])))}`;
  const changed = query !== location.search;
  if (changed) history[editing ? "replaceState" : "pushState"](null, "", query);
  editing = !finished && (editing || changed);
}

function readFields(fields) {
  return Object.fromEntries(Object.entries(fields).map(([field, { label, kind, options, required }]) => {
    const input = inputs.namedItem(field);
    if (!kind) return [field, options ? input.value : input.checked];
    const text = input.value.normalize("NFKC").replace(/\s+/g, " ").trim();
    const value = text ? kind.read(text) : undefined;
    if (value === undefined && (text || required)) {
      const what = text ? `read “${text.slice(0, 60)}” as` : "select without";
      throw refusal(`cannot ${what} ${label}: it must be ${kind.rule}`, { field });
    }
    return [field, value];
  }));
}

export function readQuestion() {
  const op = inputs.op.value;
  return { problem: { op, ...readFields(fieldsOf(op)) }, device: inputs.device.value || null, ...readFields(LIMITS) };
}

export function offerDevices(devices) {
  defaultDevice = devices.find((device) => device.default)?.name ?? "";
  const chosen = inputs.device.value || defaultDevice;
  inputs.device.replaceChildren(...devices.map((device) => new Option(device.name, device.name)));
  enter(inputs.device, chosen);
}

export function markInvalid(field) {
  for (const input of inputs) input.ariaInvalid = input.name && input.name === field ? "true" : null;
}

export function buildForm() {
  inputs.op.replaceChildren(...Object.keys(OPERATIONS).map((op) => new Option(op)));
  $("#limits").replaceChildren(...Object.entries(LIMITS).map(control));
  showAddress();
}
