// Ids and messages come from devices, so they only ever become text nodes.
"use strict";

const SOURCES = ["train", "test", "holdout"];
const PLOT = { left: 48, right: 470, top: 10, bottom: 180 };
const part = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "polyline", "text"].includes(tag);
  const element = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${+(count / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function chart(title, curve) {
  const points = (source) => curve.map((m) => [m.round, m[`${source}_${title.toLowerCase()}`]]);
  const series = SOURCES.map((source) => [source, points(source).filter(([, y]) => y !== undefined)])
    .filter(([, found]) => found.length);
  if (!series.length) return "";
  const values = series.flatMap(([, found]) => found.map(([, y]) => y));
  const low = Math.min(...values), span = Math.max(...values) - low || Math.abs(low) || 1;
  const last = curve.at(-1).round;
  const x = (round) => PLOT.left + ((round - 1) / Math.max(1, last - 1)) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - low) / span) * (PLOT.bottom - PLOT.top);

  const drawing = make("svg", { viewBox: "0 0 480 200", role: "img", "aria-label": `${title} by round` });
  for (const value of [0, 1, 2, 3, 4].map((step) => low + (span * step) / 4)) {
    drawing.append(
      make("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      make("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, value.toPrecision(3)),
    );
  }
  drawing.append(make("text", { x: PLOT.left, y: 196 }, "round 1"));
  if (last > 1) drawing.append(make("text", { x: PLOT.right, y: 196, "text-anchor": "end" }, last));
  for (const [source, found] of series) {
    const path = [found[0], ...found].map(([round, value]) => `${x(round)},${y(value)}`); // one point shows too
    drawing.append(make("polyline", { class: source, points: path.join(" ") }));
  }
  const legend = series.map(([source, found]) =>
    make("span", { class: source }, `${source} ${found.at(-1)[1].toPrecision(4)}`));
  return make("div", {}, make("h2", {}, title, ...legend), drawing);
}

function fill(id, rows) {
  const cells = (row) => row.map((cell) => make("td", {}, cell));
  const none = make("tr", {}, make("td", { colspan: 3 }, "None"));
  part(id).replaceChildren(...(rows.length ? rows.map((row) => make("tr", {}, ...cells(row))) : [none]));
}

function show(facts) {
  document.title = `${facts.round}/${facts.rounds} ${facts.run} - fedort`;
  part("run").textContent = facts.run;
  Object.assign(part("state"), { textContent: facts.state, className: "" });
  Object.assign(part("progress"), { max: facts.rounds, value: facts.round });
  const figures = {
    "Rounds": `${facts.round} of ${facts.rounds}`,
    "Connected": facts.connected,
    "Working": `${facts.working} of ${facts.cohort}`,
    "Last round": facts.latest.seconds === undefined ? "-" : `${+facts.latest.seconds.toPrecision(3)} s`,
    "Received": bytes(facts.traffic.up),
    "Sent": bytes(facts.traffic.down),
    ...(facts.latest.epsilon === undefined ? {} : { "Privacy spent": `ε = ${+facts.latest.epsilon.toPrecision(4)}` }),
  };
  part("figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value))));
  part("charts").replaceChildren(chart("Accuracy", facts.curve), chart("Loss", facts.curve));
  part("shown").textContent = facts.devices.length < facts.connected ? `the first ${facts.devices.length}` : "";
  fill("devices", facts.devices.map((d) => [d.id, d.state, `${Math.round(d.silent_seconds)} s ago`]));
  fill("failures", facts.failures.map((f) =>
    [new Date(1000 * f.time).toLocaleTimeString(), f.client, f.message + (f.count > 1 ? ` (${f.count} times)` : "")]));
}

async function refresh() {
  try {
    show(await (await fetch("status.json")).json());
  } catch {
    Object.assign(part("state"), { textContent: "the server does not answer", className: "away" });
  }
  setTimeout(refresh, 1000);
}

refresh();
