// The status page, to which the server sends its state every second.
// Ids and messages come from devices, so they only ever become text nodes.
"use strict";

const SOURCES = ["train", "test", "holdout"];
const SILENCE_MS = 4000;
const WORTH_SHOWING_SECONDS = 3; // quick rounds would only make the table of those awaited flicker
const NOTICE_SECONDS = 30 * 86400;
const part = (id) => document.getElementById(id);

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${+(count / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const moment = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function duration(seconds) {
  const [unit, size] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

let curve = [];

// Chart.js widens the range of a single value, and would go beyond what an accuracy can be.
function withinZeroAndOne(scale) {
  const margin = scale.min === scale.max ? 0.05 : 0;
  Object.assign(scale, { min: Math.max(0, scale.min - margin), max: Math.min(1, scale.max + margin) });
}

// A chart of one metric by round. It is hidden until there is a value.
function metricCard(title) {
  const holder = part("charts").appendChild(html("div", { hidden: "" }));
  const hidden = new Set();
  const draw = chartCard(holder, "line", title, () => {
    const datasets = SOURCES.flatMap((label, at) => {
      const key = `${label}_${title.toLowerCase()}`, ink = colour(`series-${at}`);
      const data = curve.filter((metrics) => key in metrics).map((metrics) => ({ x: metrics.round, y: metrics[key] }));
      const style = { borderColor: ink, backgroundColor: ink, pointRadius: data.length <= 12 ? 3 : 0 };
      return data.length ? [{ label, data, hidden: hidden.has(label), ...style }] : [];
    });
    holder.hidden = !datasets.length;
    const y = title === "Accuracy" ? { afterDataLimits: withinZeroAndOne } : {};
    const onClick = (_, { text }) => { hidden.delete(text) || hidden.add(text); draw(); };
    return {
      height: 260,
      remark: datasets.map(({ label, data }) => `${label} ${data.at(-1).y.toPrecision(4)}`).join(", "),
      data: { datasets },
      options: {
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: { x: { type: "linear", min: 0, title: { display: true, text: "Rounds" }, ticks: { precision: 0 } }, y },
        plugins: { legend: { onClick }, tooltip: { callbacks: { title: ([item]) => `Round ${item.raw.x}` } } },
      },
    };
  });
  return draw;
}
const charts = ["Accuracy", "Loss"].map(metricCard);

// Make `parent`'s children match `items`. An element whose key is still there is kept, so a selection is too.
function patch(parent, items, make, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const keys = new Set(items.map((item) => item.key));
  for (const [key, child] of old) if (!keys.has(key)) child.remove();
  items.forEach((item, at) => {
    const child = old.get(item.key) ?? make(item);
    child.dataset.key = item.key;
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
    update(child, item);
  });
}

// Text that is being selected waits for a later update.
function write(element, value) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(element, true) && element.textContent;
  if (element.textContent !== String(value) && !isSelected) element.textContent = value;
}

function fill(id, rows) {
  const items = rows.length ? rows : [{ key: "", cells: ["None"] }];
  patch(part(id), items, ({ cells }) => html("tr", {}, ...cells.map(() => html("td"))), (row, { cells, trouble }) => {
    row.className = trouble ? "trouble" : "";
    cells.forEach((cell, at) => write(row.children[at], cell));
  });
}

function fillIfAny(id, rows) {
  part(id).closest("section").hidden = !rows.length;
  fill(id, rows);
}

function showState(text, health) {
  if (part("state").textContent !== text) part("state").textContent = text;
  part("state").className = health;
}

function notices(facts) {
  const isSoon = (expiry) => expiry && expiry - facts.time < NOTICE_SECONDS;
  const ending = [{ id: "the server", expiry: facts.expiry }, ...facts.devices].filter(({ expiry }) => isSoon(expiry));
  return [
    ...(facts.overloaded ? ["The server is overloaded, and tells new devices to come back later."] : []),
    ...ending.slice(0, 5).map(({ id, expiry }) => `The credential of ${id} expires on ${moment(expiry)}.`),
  ].join(" ");
}

function show(facts) {
  document.title = `${facts.round}/${facts.rounds} ${facts.run} - fedort`;
  write(part("run"), facts.run || "fedort");
  showState(facts.state, facts.health);
  write(part("notice"), notices(facts));
  part("notice").hidden = !notices(facts);
  Object.assign(part("progress"), { max: facts.rounds || 1, value: facts.round });
  const figures = {
    "Rounds": `${facts.round} of ${facts.rounds}`,
    "Connected": facts.connected,
    "Working": facts.working,
    "Cohort": facts.cohort,
    "Last round": facts.latest.seconds === undefined ? "-" : `${+facts.latest.seconds.toPrecision(3)} s`,
    "Received": bytes(facts.traffic.up),
    "Sent": bytes(facts.traffic.down),
    ...(facts.attempt > 1 ? { "Attempt": facts.attempt } : {}),
    ...(facts.restarts ? { "Restarts": facts.restarts } : {}),
    ...(typeof facts.latest.epsilon !== "number" ? {} : { "Privacy spent": `ε = ${+facts.latest.epsilon.toPrecision(4)}` }),
  };
  patch(part("figures"), Object.entries(figures).map(([key, value]) => ({ key, value })),
    ({ key }) => html("div", {}, html("dt", {}, key), html("dd")), (figure, { value }) => write(figure.lastChild, value));
  if (JSON.stringify(facts.curve) !== JSON.stringify(curve)) {
    curve = facts.curve;
    charts.forEach((draw) => draw());
  }
  fillIfAny("awaited", facts.awaited.filter((w) => w.trouble || w.seconds >= WORTH_SHOWING_SECONDS).map((w) =>
    ({ key: w.client, trouble: w.trouble, cells: [w.client, w.doing, duration(w.seconds)] })));
  write(part("shown"), facts.devices.length < facts.sites ? `${facts.devices.length} of ${facts.sites}` : "");
  fill("devices", facts.devices.map((d) => ({
    key: d.id,
    trouble: d.trouble,
    cells: [d.id, d.state, d.last_heard ? moment(d.last_heard) : "never", d.invited, d.counted, d.late, d.failed],
  })));
  fill("failures", facts.failures.map((f) => ({
    key: JSON.stringify([f.client, f.message]),
    cells: [moment(f.time), f.client, f.message + (f.count > 1 ? ` (${f.count} times)` : "")],
  })));
  fillIfAny("jobs", (facts.jobs ?? []).map((job) => ({
    key: job.name,
    trouble: job.error,
    cells: [job.name, job.state + (job.error && `: ${job.error}`), moment(job.changed)],
  })));
}

let source, contact, opened;
let hasEnded = false; // the server has said its last, so its silence is no news

function listen() {
  source?.close();
  opened = performance.now();
  source = new EventSource("events");
  source.onmessage = ({ data }) => {
    const facts = JSON.parse(data);
    contact = { at: performance.now(), time: facts.time };
    hasEnded = Boolean(facts.is_last);
    show(facts);
    markContact(hasEnded && `The server stopped at ${moment(facts.time)}.`, false);
    part("contact").hidden ||= facts.health === "complete";
  };
}

function markContact(text, isStale) {
  Object.assign(part("contact"), { hidden: !text }, text && text !== part("contact").textContent ? { textContent: text } : {});
  document.body.classList.toggle("stale", isStale);
}

// A frozen server or a cut link gives no error, only silence.
function watch() {
  const silence = performance.now() - (contact?.at ?? 0);
  if (silence < SILENCE_MS) return;
  if (!hasEnded) {
    showState("the server does not answer", "away");
    markContact(contact && `Last contact: ${moment(contact.time)}. What is shown below is from then.`, true);
  }
  if (performance.now() - opened > SILENCE_MS) listen();
}

listen();
setInterval(watch, 500);
