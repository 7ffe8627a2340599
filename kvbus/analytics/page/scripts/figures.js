// Turns numbers into words.

const NOTHING = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const compact = (number) => COMPACT.format(number);
const whole = (number) => number.toLocaleString("en");
const share = (part, total) => (total ? part / total : 0);
const percent = (part, total) => (total ? `${((100 * part) / total).toFixed(1)}%` : NOTHING);
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Number((seconds / 3600).toFixed(1))} h`;
  return `${Math.round(seconds / 86400)} days`;
}

// A replay's times, and those of many traces, count from their start and not from 1970.
const hasDates = (report) => report.start > 1e9;

function dateOf(seconds) {
  return new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}
