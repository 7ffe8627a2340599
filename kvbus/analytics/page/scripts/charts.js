// The two charts. Plotly reads some markup in its labels, so no name is ever given to it.

const MOST_POINTS = 60;

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function draw(id, hasData, describe) {
  byId(id).hidden = !hasData;
  byId(`no-${id}`).hidden = hasData;
  if (!hasData) return;
  if (!window.Plotly) {
    fill(id, empty("The chart library did not load. Reload the page to try again."));
    return;
  }
  const { traces, xaxis, ...more } = describe();
  const axis = { fixedrange: true, zeroline: false, gridcolor: colour("track"), automargin: true, ticklabelstandoff: 6 };
  const layout = {
    margin: { l: 40, r: 12, t: 8, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    xaxis: { ...axis, showgrid: false, tickangle: 0, spikethickness: -1, ...xaxis },
    yaxis: { ...axis, range: [0, 1.03], dtick: 0.25, tickformat: ".0%", hoverformat: ".1%" },
    ...more,
  };
  Plotly.react(id, traces, layout, { displayModeBar: false, responsive: true });
}

function hitRateLine(x, y, mode) {
  const line = { color: colour("accent"), width: 2 };
  return { name: "Hit rate", x, y, mode, line, fill: "tozeroy", fillcolor: colour("accent-wash") };
}

function bestLine(x, y, mode) {
  return { name: "Best possible", x, y, mode, line: { color: colour("best"), width: 2, dash: "dot" } };
}

// Joins short periods, in which a single request would swing the hit rate.
function joinedPeriods(report) {
  const periods = report.history.filter((period) => period.prompt_tokens);
  const span = periods.length ? periods.at(-1).start - periods[0].start : 0;
  const doublings = Math.max(0, Math.ceil(Math.log2(span / report.period_seconds / MOST_POINTS)));
  const seconds = report.period_seconds * 2 ** doublings;
  const joined = new Map();
  for (const period of periods) {
    const start = Math.floor(period.start / seconds) * seconds;
    const totals = joined.get(start) ?? { start, prompt: 0, cached: 0, best: 0 };
    totals.prompt += period.prompt_tokens;
    totals.cached += period.cached_tokens;
    totals.best += period.best_cached_tokens;
    joined.set(start, totals);
  }
  return [...joined.values()];
}

function drawHistory(report) {
  const periods = joinedPeriods(report);
  draw("history", periods.length > 0, () => {
    const isLong = report.end - report.start > 600;
    const elapsed = (start) => Math.max(start - report.start, 0) / (isLong ? 60 : 1);
    const x = periods.map(({ start }) => (hasDates(report) ? new Date(start * 1000) : elapsed(start)));
    const mode = periods.length < 12 ? "lines+markers" : "lines";
    const traces = [
      hitRateLine(x, periods.map((period) => period.cached / period.prompt), mode),
      bestLine(x, periods.map((period) => period.best / period.prompt), mode),
    ];
    const xaxis = { nticks: Math.round(byId("history").clientWidth / 100) };
    if (!hasDates(report)) xaxis.ticksuffix = isLong ? " min" : " s";
    else if (report.end - report.start < 86400) xaxis.tickformat = isLong ? "%H:%M" : "%H:%M:%S";
    if (periods.length === 1) xaxis.tickvals = x;
    return { traces, xaxis };
  });
}

function drawCurve(totals) {
  const points = totals.curve.filter((point) => point.prompt_tokens);
  draw("curve", points.length > 0, () => {
    const scales = points.map((point) => point.scale);
    const line = hitRateLine(scales, points.map((point) => point.hit_rate), "lines");
    line.customdata = points.map((point) => compact(point.capacity_tokens));
    line.hovertemplate = "%{y} with %{customdata} tokens<extra></extra>";
    const xaxis = { type: "log", tickvals: [0.25, 0.5, 1, 2, 4, 8], tickformat: "~g", ticksuffix: "×" };
    xaxis.title = { text: "Cache size, as a multiple of today's", font: { size: 12 }, standoff: 8 };
    const today = points.find((point) => point.scale === 1);
    if (!today) return { traces: [line], xaxis };
    // Today's mark is the real hit rate, so that a fleet which falls short of the curve shows it.
    const real = share(totals.cached_tokens, totals.prompt_tokens);
    const marker = { size: 11, color: colour("accent"), line: { color: colour("card"), width: 2 } };
    const label = {
      x: 0, // on a logarithmic axis, a label's position is the exponent
      y: real,
      text: `<b>Today</b> ${percent(real, 1)} with ${compact(today.capacity_tokens)} tokens`,
      font: { color: colour("text") },
      bgcolor: colour("card"),
      bordercolor: colour("line"),
      borderpad: 4,
      arrowhead: 0,
      arrowwidth: 1,
      arrowcolor: colour("best"),
      standoff: 6,
      ax: real > 0.3 ? 45 : -45, // the curve rises, so below it on the right and above it on the left are free
      ay: real > 0.3 ? 36 : -36,
    };
    const dot = { x: [1], y: [real], mode: "markers", marker, hoverinfo: "skip" };
    return { traces: [line, dot], xaxis, annotations: [label] };
  });
}
