// The status page, which asks the server for its state every second.
// Ids and messages come from devices, so they only ever become text nodes.
"use strict";

const SOURCES = ["train", "test", "holdout"];
const part = (id) => document.getElementById(id);

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${+(count / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

let curve = [];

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
    const onClick = (_, { text }) => { hidden.delete(text) || hidden.add(text); draw(); };
    return {
      height: 260,
      remark: datasets.map(({ label, data }) => `${label} ${data.at(-1).y.toPrecision(4)}`).join(", "),
      data: { datasets },
      options: {
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: { x: { type: "linear", min: 0, title: { display: true, text: "Rounds" }, ticks: { precision: 0 } }, y: {} },
        plugins: { legend: { onClick }, tooltip: { callbacks: { title: ([item]) => `Round ${item.raw.x}` } } },
      },
    };
  });
  return draw;
}
const charts = ["Accuracy", "Loss"].map(metricCard);

function fill(id, rows) {
  const cells = (row) => row.map((cell) => html("td", {}, cell));
  const none = html("tr", {}, html("td", { colspan: 3 }, "None"));
  part(id).replaceChildren(...(rows.length ? rows.map((row) => html("tr", {}, ...cells(row))) : [none]));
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
    html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  if (JSON.stringify(facts.curve) !== JSON.stringify(curve)) {
    curve = facts.curve;
    charts.forEach((draw) => draw());
  }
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
