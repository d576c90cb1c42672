// Reads what people type. Each reader gives undefined for text that it cannot read.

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

function readSigned(text) {
  const value = readNumber(text.replace(/^[-−+]/, ""));
  return value && /^[-−]/.test(text) ? -value : value;
}

// A kind of field has a reader, and the rule that is shown when the reader fails.
export const COUNT = { read: readCount, rule: "a whole number, such as 64 or 4,096" };
export const BYTES = { read: readBytes, rule: "a size, such as 4,096, 64 MB or 1.5 GiB" };
export const SHARE = { read: readShare, rule: "a number from zero up, such as 0.001, 1e-3 or 0.1%" };

// For a field with this JSON Schema, whose description is the rule.
export function kindOf({ type, minItems, anyOf = [], description }) {
  const words = anyOf.flatMap((choice) => choice.enum ?? []);
  const readWord = (text) => words.find((word) => word === text.toLowerCase().replace(/^\W|\W$/g, ""));
  const { read, rule } = {
    integer: COUNT,
    number: { read: readSigned, rule: "a number, such as 0.5 or -1e-3" },
    string: { read: (text) => text, rule: "text" },
    array: minItems && { read: (text) => readShape(text, minItems), rule: `${minItems} whole numbers` },
  }[type] ?? { read: (text) => readWord(text) ?? readSizes(text), rule: "whole numbers, such as 2, 1" };
  return { read, rule: description ?? rule };
}
