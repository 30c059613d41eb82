// The charts of how clients differ: in accuracy, and in the labels that they hold.

const QUANTILES = ["worst", "10th percentile", "median", "90th percentile", "best"];

// A box plot for each group, made of a thin bar, a thick bar and a tick.
function spreadCard(view) {
  return chartCard(byId("clients"), "bar", "Accuracy across clients", () => {
    const groups = view.shown().filter(group => group.spread);
    const quantile = at => groups.map(group => 100 * group.spread.quantiles[at]);
    const colours = opacity => groups.map(group => view.colourOf(group, opacity));
    const bar = (from, to, barThickness, opacity) => ({
      data: quantile(from).map((low, at) => [low, quantile(to)[at]]), barThickness, grouped: false, backgroundColor: colours(opacity),
    });
    const median = {
      type: "line", data: quantile(2), showLine: false, pointStyle: "line", rotation: 90,
      pointRadius: 9, pointHoverRadius: 9, pointBorderWidth: 3, pointHoverBorderWidth: 3, pointBorderColor: colours(1),
    };
    const label = item => groups[item.dataIndex].spread.quantiles.map((value, at) => `${QUANTILES[at]}: ${amount(value, "percent")}`);
    return {
      height: Math.max(320, 40 + 22 * groups.length),
      remark: `worst, 10th to 90th percentile with the median, and best, of ${[...new Set(groups.map(group => group.spread.over))].join(" or ")}`,
      rows: () => [["series", ...QUANTILES, "of"], ...groups.map(({ name, spread }) => [name, ...spread.quantiles, spread.over])],
      data: { labels: groups.map(group => group.name), datasets: [bar(0, 4, 2, 1), bar(1, 3, 14, 0.35), median] },
      options: {
        indexAxis: "y",
        interaction: { mode: "index", axis: "y", intersect: false },
        scales: {
          x: { beginAtZero: false, ticks: ticksIn("%") },
          y: { grid: { display: false }, ticks: { callback: at => shorten(groups[at].name, 24) } },
        },
        plugins: { legend: false, tooltip: { displayColors: false, filter: item => !item.datasetIndex, callbacks: { label } } },
      },
    };
  });
}

// A bar for each client, stacked by class.
function labelCard({ title, clients, classes, counts, seed }) {
  const sizes = counts.map(row => row.reduce((sum, count) => sum + count, 0));
  const shade = at => (classes.length <= COLOURS ? colour(`series-${at}`) : `hsl(${(330 * at) / classes.length}, 55%, ${at % 2 ? 68 : 46}%)`);
  const callbacks = {
    label: ({ dataset, raw, dataIndex }) => `${dataset.label}: ${raw} (${amount(raw / sizes[dataIndex], "percent")})`,
    footer: ([item]) => `${sizes[item.dataIndex]} examples`,
  };
  return chartCard(byId("labels"), "bar", title, () => ({
    height: 320,
    remark: `seed ${seed}`,
    rows: () => [["client", ...classes.map(name => `class ${name}`)], ...clients.map((client, at) => [client, ...counts[at]])],
    data: {
      labels: clients,
      datasets: classes.map((name, at) => ({ label: `class ${name}`, data: counts.map(row => row[at]), backgroundColor: shade(at) })),
    },
    options: {
      datasets: { bar: { categoryPercentage: 1 } },
      scales: {
        x: { stacked: true, grid: { display: false }, ticks: { maxRotation: 0, callback: at => shorten(clients[at], 14) } },
        y: { stacked: true, title: { display: true, text: "Examples" }, ticks: { precision: 0 } },
      },
      plugins: { legend: { display: classes.length <= 20, labels: { boxWidth: 12, boxHeight: 12 } }, tooltip: { callbacks } },
    },
  }));
}
