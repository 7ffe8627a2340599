// Shows a report: the JSON of GET /report.

function showReport(report) {
  byId("report").hidden = false;
  fill("headlines", headlinesOf(report));
  showScopes(report);
  showMisses(report);
  drawHistory(report);
  fill("changes", changesOf(report));
  fill("queue", queueOf(report.queue));
  byId("workers-about").hidden = report.source !== "router";
  fill("workers", workersOf(report));
  fill("tenants", tenantsOf(report));
  byId("models-card").hidden = Object.keys(report.models).length < 2;
  fill("models", table([nameColumn("Model"), ...TOTALS_COLUMNS], busiestFirst(report.models)));
  showNotes(report.notes);
}

function headlinesOf(report) {
  const { prompt_tokens: prompt, cached_tokens: cached } = report;
  if (!prompt) {
    const titles = ["Hit rate", "Saved by the cache", "Avoidable misses", "With twice the cache"];
    return titles.map((title) => headline(title, NOTHING, "", "No request has been counted yet."));
  }
  const avoidable = sum(avoidableCauses(report).map(([, tokens]) => tokens));
  const missed = prompt - cached;
  const predicted = report.predicted_prompt_tokens;
  const basis = predicted ? ` ${percent(predicted, prompt)} of the tokens are predicted, not reported.` : "";
  const saving = cached && missed ? `With no cache, prefill would compute ${(prompt / missed).toFixed(1)}× as many.` : "";
  return [
    headline("Hit rate", percent(cached, prompt), "", `The best possible is ${percent(report.best_cached_tokens, prompt)}.${basis}`),
    headline("Saved by the cache", compact(cached), `of ${compact(prompt)} tokens`, saving),
    headline("Avoidable misses", compact(avoidable), "tokens", missed ? `That is ${percent(avoidable, missed)} of the prompt tokens that were computed.` : ""),
    doubledCacheOf(report),
  ];
}

function avoidableCauses(totals) {
  return largestFirst(totals.misses).filter(([cause]) => cause !== "unknown" && DATA.causes[cause].remedy);
}

function doubledCacheOf(report) {
  const [half, today, twice] = [0.5, 1, 2].map((scale) => report.curve.find((point) => point.scale === scale));
  if (!(half && twice && today?.prompt_tokens)) {
    return headline("With twice the cache", NOTHING, "", "The size of the cache is not known.");
  }
  // Saturated engines evict far more than the curve's cache does, so the gain counts from the real hit rate.
  // More cache can save only what was evicted.
  const { prompt_tokens: prompt, cached_tokens: cached, misses } = report;
  const evicted = (misses.evicted ?? 0) + (misses.evicted_waiting ?? 0);
  const gain = Math.max(twice.hit_rate - today.hit_rate, Math.min(twice.hit_rate - cached / prompt, evicted / prompt));
  const points = (rate) => (100 * Math.max(rate, 0)).toFixed(1);
  const about = `Half would cost ${points(today.hit_rate - half.hit_rate)} points, and far more if that saturates the engines.`;
  return headline("With twice the cache", `+${points(gain)}`, "points, roughly", about);
}

// The reader may narrow the causes and the curve to one model, tenant or worker.
const SCOPES = { models: "Models", tenants: "Tenants", workers: "Workers" };

function showScopes(report) {
  const select = byId("scope");
  const chosen = select.value;
  const groups = Object.entries(SCOPES).map(([kind, label]) => {
    const names = Object.keys(report[kind]).sort();
    const options = names.map((name) => new Option(name, JSON.stringify([kind, name])));
    return options.length > 0 && Object.assign(element("optgroup", "", options), { label });
  });
  fill("scope", new Option("All requests", ""), groups);
  select.value = [...select.options].some((option) => option.value === chosen) ? chosen : "";
  select.hidden = !report.requests;
  select.onchange = () => showMisses(report);
}

function showMisses(report) {
  const [kind, name] = JSON.parse(byId("scope").value || "[]");
  const totals = kind ? report[kind][name] : report;
  const hasMisses = sum(Object.values(totals.misses)) > 0;
  fill("causes", hasMisses ? causeList(totals.misses, DATA.causes) : empty("No token has missed the cache yet."));
  const whose = kind && [" to ", element("bdi", "", name)];
  fill("curve-about", "The hit rate that one shared cache of each size would have given", whose, ".");
  drawCurve(totals);
}

function changesOf(report) {
  if (!report.changes.length) return empty("No conversation has rewritten its earlier text.");
  const hasModels = Object.keys(report.models).length > 1;
  const place = (change) => [
    DATA.parts[change.part] + (change.message == null ? "" : ` ${change.message}`),
    ...[change.tenant, hasModels && change.model].filter(Boolean).map((name) => detail(nameOf(name))),
  ];
  const columns = [
    { title: "Where", cell: place },
    { title: "From token", isNumber: true, cell: (change) => whole(change.offset) },
    { title: "Requests", isNumber: true, cell: (change) => whole(change.requests) },
    { title: "Tokens lost", isNumber: true, cell: (change) => compact(change.tokens) },
  ];
  return table(columns, report.changes);
}

function queueOf(queue) {
  if (!queue.requests && !queue.waiting) return empty("No request has had to wait.");
  const stats = {
    "Waiting now": whole(queue.waiting),
    "Have waited": whole(queue.requests),
    "Mean wait": meanWait(queue),
    "Longest wait": queue.requests ? duration(queue.longest_seconds) : NOTHING,
  };
  const stat = ([title, figure]) => element("div", "", element("dt", "", title), element("dd", "", figure));
  const reasons = largestFirst(queue.reasons);
  const columns = [
    { title: "Why they waited", cell: ([reason]) => DATA.waits[reason] ?? reason },
    { title: "Requests", isNumber: true, cell: ([, requests]) => whole(requests) },
  ];
  return [element("dl", "stats", Object.entries(stats).map(stat)), reasons.length > 0 && table(columns, reasons)];
}

function meanWait(waits) {
  return waits?.requests ? duration(waits.seconds / waits.requests) : NOTHING;
}

function nameColumn(title) {
  return { title, cell: (row) => nameOf(row.name) };
}

function busiestFirst(totalsByName) {
  return named(totalsByName).sort((first, second) => second.prompt_tokens - first.prompt_tokens);
}

const REQUESTS_COLUMN = { title: "Requests", isNumber: true, cell: (totals) => whole(totals.requests) };
const HIT_RATE_COLUMN = {
  title: "Hit rate",
  cell: ({ cached_tokens: cached, prompt_tokens: prompt }) => [percent(cached, prompt), meter([share(cached, prompt), "accent"])],
};
const TOTALS_COLUMNS = [
  HIT_RATE_COLUMN,
  {
    title: "Largest avoidable miss",
    cell: (totals) => {
      const [cause, tokens] = avoidableCauses(totals)[0] ?? [];
      if (!cause) return NOTHING;
      return [coloured("dot", cause), DATA.causes[cause].title, detail(`${percent(tokens, totals.prompt_tokens)} of its tokens`)];
    },
  },
  REQUESTS_COLUMN,
  { title: "Tokens saved", isNumber: true, cell: (totals) => compact(totals.cached_tokens) },
  { title: "Tokens computed", isNumber: true, cell: (totals) => compact(totals.prompt_tokens - totals.cached_tokens) },
];

function tenantsOf(report) {
  const tenants = busiestFirst(report.tenants);
  if (!tenants.length && report.source !== "router") return empty(`This ${report.source} names no tenants.`);
  if (!tenants.length) return empty("No request has had a tenant. A router takes tenants from --api-keys or --tenant-header.");
  const waits = new Map(Object.entries(report.queue.tenants));
  const waitColumn = { title: "Mean wait", isNumber: true, cell: (tenant) => meanWait(waits.get(tenant.name)) };
  return table([nameColumn("Tenant"), ...TOTALS_COLUMNS, ...(waits.size ? [waitColumn] : [])], tenants);
}

function workersOf(report) {
  const workers = named(report.workers).sort((first, second) => first.name.localeCompare(second.name, "en", { numeric: true }));
  if (!workers.length) return empty("No worker is known yet. If the engines are running, kvbus doctor says what is wrong.");
  if (report.source !== "router") return table([nameColumn("Worker"), ...TOTALS_COLUMNS], workers);
  const about = ({ model, role }) => detail(nameOf(model), role !== "aggregated" && ` · ${role}`);
  const columns = [
    { title: "Worker", cell: ({ name, status }) => [nameOf(name), status && about(status)] },
    { title: "State", cell: ({ status }) => stateOf(status) },
    { title: "Accuracy", cell: ({ status }) => (status ? accuracyOf(status) : NOTHING) },
    { title: "Load", cell: ({ status }) => (status ? loadOf(status) : NOTHING) },
    { title: "Cache in use", cell: ({ status }) => cacheUseOf(status?.engine_load) },
    HIT_RATE_COLUMN,
    REQUESTS_COLUMN,
  ];
  return table(columns, workers);
}

function stateOf(status) {
  if (!status) return badge("", "gone");
  const tone = { live: "good", connecting: "warn", syncing: "warn" }[status.state] ?? "bad";
  return [
    badge(tone, status.state),
    !status.healthy && badge("bad", "unhealthy"),
    status.drained && badge("warn", "drained"),
    status.asleep && badge("warn", "asleep"),
  ];
}

function loadOf({ load, engine_load: engine }) {
  const routed = `${counted(load.requests, "routed request")} in flight`;
  return engine ? [`${whole(engine.running)} running, ${whole(engine.waiting)} waiting`, detail(routed)] : routed;
}

function cacheUseOf(engine) {
  if (engine?.kv_used == null) return NOTHING;
  const size = engine.capacity_tokens ? ` of ${compact(engine.capacity_tokens)}` : "";
  return [`${Math.round(100 * engine.kv_used)}%${size}`, meter([engine.kv_used, engine.kv_used > 0.9 ? "evicted" : "best"])];
}
