// What can be asked, and the words for it. The service writes operations.js from its own table.

import { counted } from "./figures.js";
import described from "./operations.js";
import { BYTES, SHARE, kindOf } from "./reading.js";

// A field is typed and has a `kind`, is chosen from `options`, or else is a checkbox. `usual` is
// what the service takes for a field that is left out. A list shows it first. In a field that is
// `byAxis`, one number may stand for every axis.
function fieldOf(schema, usual, required) {
  const label = schema.title;
  if (schema.enum) return { label, required, options: [...new Set([usual ?? schema.enum[0], ...schema.enum])] };
  const kind = schema.type === "boolean" ? undefined : kindOf(schema);
  const byAxis = schema.anyOf?.some((choice) => choice.type === "integer");
  return { label, required, usual, kind, byAxis, isShape: schema.type === "array" };
}

// The type comes first, so that it stays beside the operation in the form.
function operationOf({ schema: { properties, required }, defaults, example, headline }) {
  const keys = [...new Set(["dtype", ...Object.keys(properties)])].filter((key) => key !== "op" && key in properties);
  const fields = Object.fromEntries(keys.map((key) => [key, fieldOf(properties[key], defaults[key], required.includes(key))]));
  const unusualValues = Object.entries(example).filter(([key, value]) => spell(value, fields[key]) !== spell(defaults[key], fields[key]));
  return { fields, example: Object.fromEntries(unusualValues), headline };
}

export const OPERATIONS = Object.fromEntries(Object.entries(described).map(([op, each]) => [op, operationOf(each)]));
export const LIMITS = {
  max_workspace: { label: "Max workspace", kind: BYTES, hint: "no limit", unit: " bytes" },
  max_error: { label: "Max error", kind: SHARE, hint: "the type's default" },
  exact: { label: "Exact only", usual: false },
};

// The shortest spelling of a field's value.
function spell(value, field) {
  if (!Array.isArray(value)) return `${value}`;
  const parts = value.map((part) => spell(part, field));
  if (field?.byAxis && new Set(parts).size === 1 && !parts[0].includes(",")) return parts[0];
  return parts.map((part) => (part.includes(",") ? `(${part})` : part)).join(", ");
}

// Words for each optional field whose value is not the usual one.
export function unusual(fields, values) {
  return Object.entries(fields).flatMap(([key, field]) => {
    const { label, options, required, usual, unit, isShape } = field;
    const value = values[key] ?? usual;
    if (required || spell(value, field) === spell(usual, field)) return [];
    if (options) return [value];
    if (isShape) return [`${key} ${value.join("×")}`];
    const words = label.toLowerCase();
    return [value === true ? words : `${words} ${unit ? counted(value) + unit : spell(value, field)}`];
  });
}

export function describe(problem) {
  const { fields, headline } = OPERATIONS[problem.op];
  const sizes = headline.replace(/\{(\w+)\}/g, (_, key) => [problem[key]].flat().join("×"));
  return [`${problem.op} ${sizes}`, ...unusual(fields, problem)].join(", ");
}

export const fieldsOf = (op) => (Object.hasOwn(OPERATIONS, op) ? OPERATIONS[op].fields : {});

// The address of a question. Empty fields are left out, as are boxes that are clear as usual.
export function queryOf(values) {
  const fields = fieldsOf(values.op);
  const given = Object.entries(values).filter(([key, value]) => (value === false ? fields[key]?.usual : (value ?? "") !== ""));
  return new URLSearchParams(given.map(([key, value]) => [key, spell(value, fields[key])]));
}
