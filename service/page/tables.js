// The tables of what the service knows: devices, report cards and demand.

import { SOURCES } from "./choice.js";
import { element, fill, name, number, plain, say } from "./elements.js";
import { counted, percent, times } from "./figures.js";
import { offerDevices } from "./form.js";
import { describe, queryOf } from "./questions.js";
import { call } from "./service.js";

function showDevices(devices) {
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

export async function showDevicesAndCards() {
  try {
    const [{ devices }, { models }] = await Promise.all([call("v1/devices"), call("v1/models")]);
    offerDevices(devices);
    showDevices(devices);
    showCards(models, devices);
  } catch (error) {
    for (const section of ["#devices", "#cards"]) fill(section, [], error.message);
  }
}

export async function showDemand() {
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
