// Calls the service, with the key that this tab keeps.

import { $ } from "./elements.js";

const PATIENCE_MS = 30_000;

export const refusal = (message, details) => Object.assign(new Error(message), details);

export async function call(path, body, key = sessionStorage.getItem("key")) {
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
export async function logIn(typed) {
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
