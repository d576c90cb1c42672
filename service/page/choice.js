// Shows the service's choice, with the ranking behind it.

import { $, cell, element, fill, name, number, plain, say } from "./elements.js";
import { duration, percent, times } from "./figures.js";
import { LIMITS, describe, unusual } from "./questions.js";

const LONGEST_BAR = 6; // Times the fastest. Beside a very slow kernel, the leaders would all look alike.
export const SOURCES = { pinned: "pinned", measured: "measured", model: "predicted", heuristic: "estimated" };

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

export function showChoice(question, choice) {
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
