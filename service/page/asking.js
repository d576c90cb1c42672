// Puts the form's question to the service, and drops answers that come too late.

import { showChoice } from "./choice.js";
import { $, say } from "./elements.js";
import { markInvalid, readQuestion, updateAddress } from "./form.js";
import { call } from "./service.js";

const TYPING_PAUSE_MS = 400;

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
export async function ask(counts = false) {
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
  markInvalid(failure?.field);
  say("#error", failure?.message);
  $("#choice").hidden = Boolean(failure);
  $("#answer").ariaBusy = null;
}

export function askAfterPause(finished) {
  outdate();
  pause = setTimeout(() => {
    updateAddress(finished);
    ask(finished);
  }, TYPING_PAUSE_MS);
}
