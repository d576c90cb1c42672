// Starts the page, and connects its events.

import { ask, askAfterPause } from "./asking.js";
import { $, say } from "./elements.js";
import { buildForm, defaultDevice, form, showAddress, showExample, updateAddress } from "./form.js";
import { logIn } from "./service.js";
import { showDemand, showDevicesAndCards } from "./tables.js";

const DEMAND_EVERY_MS = 3000;

const load = () => Promise.all([showDevicesAndCards(), showDemand(), ask()]);

form.oninput = () => askAfterPause(false);
form.onchange = ({ target }) => {
  if (target.name === "op") showExample(target.value);
  askAfterPause(true); // A press of Select may be what ended the edit. The pause lets the two count once.
};
form.onsubmit = (event) => {
  event.preventDefault();
  updateAddress(true);
  ask(true);
  if (!defaultDevice) showDevicesAndCards(); // It could not be loaded before.
};
window.onpopstate = () => {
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

buildForm();
load();
