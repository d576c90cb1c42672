// Numbers as the page shows them.

export const counted = (count) => count.toLocaleString("en");
export const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
export const times = (ratio) => (ratio == null ? "–" : `${ratio.toFixed(ratio < 100 ? 2 : 0)}×`);

export function duration(ms) {
  if (ms == null) return "–";
  const [unit, size] = [["s", 1e3], ["ms", 1]].find(([, least]) => ms >= least) ?? ["µs", 1e-3];
  return `${+(ms / size).toPrecision(3)} ${unit}`;
}
