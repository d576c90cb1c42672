// Builds elements. What the service or the address gives is put in as text, never as markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...content) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...content);
  return made;
}

export const cell = (className, ...content) => element("td", { className }, ...content);
export const plain = (content) => cell("", content);
export const number = (content) => cell("number", content);
export const name = (content, note) => cell("name", content, note ? element("small", {}, note) : "");

// Shows a message, or hides its element if there is none.
export function say(selector, message) {
  Object.assign($(selector), { textContent: message ?? "", hidden: !message });
}

// Each cell carries its column's title, which a narrow screen shows beside it. Rows that have not
// changed are left alone, so that a refresh takes away neither focus nor selection.
export function fill(section, rows, otherwise = "") {
  const titles = [...$(section).querySelectorAll("th")].map((title) => title.textContent);
  const note = Object.assign(cell("faint", otherwise), { colSpan: titles.length });
  const body = element("tbody", {}, ...(rows.length ? rows : [[note]]).map((cells) => {
    if (cells.length === titles.length) cells.forEach((td, column) => (td.dataset.column = titles[column]));
    return element("tr", {}, ...cells);
  }));
  if (!body.isEqualNode($(`${section} tbody`))) $(`${section} tbody`).replaceWith(body);
}
