// Numbers with their units, as a reader sees them.

const UNITS = {
  percent: [["%", 0.01]],
  bytes: [[" TB", 1e12], [" GB", 1e9], [" MB", 1e6], [" kB", 1e3], [" B", 1]],
  seconds: [[" h", 3600], [" min", 60], [" s", 1]],
  "": [["", 1]],
};
const unitFor = (unit, size) => UNITS[unit].find(([, scale]) => Math.abs(size) >= 2 * scale) ?? UNITS[unit].at(-1);

function number(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-4) ? rounded.toExponential() : `${rounded}`;
}

function amount(value, unit, deviation = null) {
  const [suffix, scale] = unitFor(unit, value);
  const write = size => (unit === "percent" ? (size / scale).toFixed(2) : number(size / scale));
  return write(value) + (deviation === null ? "" : ` ± ${write(deviation)}`) + suffix;
}

const ticksIn = suffix => (suffix ? { callback: value => number(value, 6) + suffix } : {});
const shorten = (name, room) => ([...name].length > room ? `${[...name].slice(0, room - 1).join("")}…` : name);
