// The chart of one metric against rounds, time or bytes.

const MOST_IN_TOOLTIP = 10;
const extent = values => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

// Selects each line's point at the pointer, nearest first. The built-in modes need lines that share their x values.
Chart.Interaction.modes.curves = (chart, { x, y }) => chart.getSortedVisibleDatasetMetas()
  .filter(meta => chart.data.datasets[meta.index].group)
  .map(meta => meta.data.map((element, index) => ({ element, index, datasetIndex: meta.index }))
    .reduce((a, b) => (Math.abs(b.element.x - x) < Math.abs(a.element.x - x) ? b : a)))
  .sort((a, b) => Math.hypot(a.element.x - x, a.element.y - y) - Math.hypot(b.element.x - x, b.element.y - y))
  .slice(0, MOST_IN_TOOLTIP);

// A group's points within the zoom, and one beyond each end, so that its line reaches the edges.
function pointsOf(group, metric, view) {
  const [xs, means, deviations] = [group.axes[view.axis.key], group.mean[metric], group.deviation[metric]];
  const [start, end] = view.zoom ?? [-Infinity, Infinity];
  return (xs && means ? means : [])
    .flatMap((mean, at) => (mean === null ? [] : [{ place: xs[at], mean, deviation: deviations?.[at] ?? null, at }]))
    .map((point, at, all) => ({
      ...point, diverged: group.diverged && at === all.length - 1, fewer: at > 0 && group.seeds[point.at] < group.seeds[all[at - 1].at],
    }))
    .filter((point, at, all) => (all[at + 1] ?? point).place >= start && (all[at - 1] ?? point).place <= end);
}

// The top of a loss chart. One loss that has blown up would flatten the others, so it may leave the chart.
function ceilingOf(series, log) {
  const median = values => values.toSorted((a, b) => a - b)[Math.floor((values.length - 1) / 2)];
  const curves = series.map(({ points }) => points.map(point => point.mean));
  const limit = (log ? 1000 : 10) * median(curves.map(means => Math.max(means[0], median(means))));
  const all = curves.flat();
  return limit > 0 && all.some(mean => mean > limit) ? 1.1 * extent(all.filter(mean => mean <= limit))[1] : Infinity;
}

function describePoint({ dataset: { group }, raw: { mean, deviation, place, at } }, unit, axis) {
  const words = [`round ${group.axes.round[at]}`];
  if (axis.key !== "round") words.push(amount(place, axis.unit));
  if (group.seeds[at] < group.seeds[0]) words.push(`${group.seeds[at]} of ${group.seeds[0]} seeds`);
  return `${shorten(group.name, 32)}: ${amount(mean, unit, deviation)} (${words.join(", ")})`;
}

function curveCard({ key, section, title, unit, loss, levels }, metric, view) {
  return chartCard(byId(section), "line", title, () => {
    const series = view.shown().map(group => ({ group, points: pointsOf(group, metric, view) })).filter(s => s.points.length);
    const all = series.flatMap(({ points }) => points);
    const [low, high] = extent(all.map(point => point.mean));
    const [start, end] = view.zoom ?? [0, extent(all.map(point => point.place))[1]];
    // Values are given in the unit that is shown, so that the ticks are round in that unit.
    const [[xSuffix, xSize], [ySuffix, ySize]] = [unitFor(view.axis.unit, end), unitFor(unit, high)];
    const log = view.log && loss && low > 0;
    const ceiling = loss ? ceilingOf(series, log) : Infinity;
    const [least, most] = [log ? low : low >= 0 ? 0 : -Infinity, unit === "percent" ? 1 : Infinity];

    const datasets = series.flatMap(({ group, points }) => {
      const at = (point, value) => ({ ...point, x: point.place / xSize, y: value / ySize });
      const edge = side => points.filter(point => point.deviation !== null && point.mean <= ceiling)
        .map(point => at(point, Math.max(least, Math.min(point.mean + side * point.deviation, most))));
      const [ink, band] = [view.colourOf(group), { borderWidth: 0, pointRadius: 0, order: 1 }];
      const line = {
        group, label: group.name, data: points.map(point => at(point, point.mean)),
        borderColor: ink, backgroundColor: ink, borderDash: group.dash, pointBorderWidth: 2,
        pointStyle: points.map(point => (point.diverged ? "crossRot" : point.fewer ? "triangle" : "circle")),
        pointRadius: points.map(point => (point.diverged ? 7 : point.fewer ? 5 : points.length <= 12 ? 2 : 0)),
      };
      if (!(view.bands || group === view.highlighted) || !edge(1).length) return [line];
      return [line, { ...band, data: edge(1), fill: "+1", backgroundColor: view.colourOf(group, 0.16) }, { ...band, data: edge(-1) }];
    });

    datasets.push(...Object.entries(all.length ? levels : {}).map(([label, level], at) => ({
      label, data: [start, end].map(place => ({ x: place / xSize, y: level / ySize })), order: 1,
      borderColor: colour("faint"), backgroundColor: colour("faint"), borderDash: DASHES[1 + at], borderWidth: 1, pointRadius: 0,
    })));

    const zoomed = ({ chart }) => view.change({ zoom: [chart.scales.x.min * xSize, chart.scales.x.max * xSize] });
    const escaped = series.filter(({ points }) => points.some(point => point.mean > ceiling)).map(s => s.group.name);
    return {
      height: (section === "other" ? 230 : 310) + 10 * Math.min(data.groups.length, 2 * COLOURS),
      remark: !all.length ? "nothing to show" : escaped.length ? `off the scale: ${shorten(escaped.join("; "), 80)}` : "",
      reset: view.zoom && (() => view.change({ zoom: null })),
      rows: () => [
        ["series", "metric", ...new Set(["round", view.axis.key]), "mean", "deviation", "seeds"],
        ...series.flatMap(({ group, points }) => points.map(({ at, place, mean, deviation }) => [
          group.name, key, group.axes.round[at], ...(view.axis.key === "round" ? [] : [place]), mean, deviation, group.seeds[at],
        ])),
      ],
      data: { datasets },
      options: {
        interaction: { mode: "curves" },
        scales: {
          x: {
            type: "linear", min: start / xSize, max: end / xSize, title: { display: true, text: view.axis.title },
            ticks: { ...ticksIn(xSuffix), includeBounds: false, maxRotation: 0, precision: view.axis.key === "round" ? 0 : undefined },
          },
          y: {
            type: log ? "logarithmic" : "linear", ticks: { ...ticksIn(ySuffix), includeBounds: false },
            suggestedMin: low / ySize, suggestedMax: high / ySize, max: escaped.length ? ceiling : undefined,
          },
        },
        plugins: {
          legend: {
            display: data.groups.length <= 2 * COLOURS,
            labels: { filter: item => item.text !== undefined, sort: (a, b) => a.datasetIndex - b.datasetIndex },
            onClick: (_, { datasetIndex }) => datasets[datasetIndex].group && view.toggle(datasets[datasetIndex].group),
          },
          tooltip: { position: "nearest", callbacks: { title: () => "", label: item => describePoint(item, unit, view.axis) } },
          zoom: { zoom: { mode: "x", drag: { enabled: true, threshold: 8 }, pinch: { enabled: true }, onZoomComplete: zoomed } },
        },
      },
    };
  });
}
