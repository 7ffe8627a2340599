// Shows the figures that were saved in the page, or else polls the router that served it.

const POLL_MS = 2000;
const PATIENCE_MS = 15000;
const TOKEN_KEY = `kvbus token for ${location.pathname}`;

function showStatus(tone, label, figures) {
  const parts = [];
  if (figures?.source === "bus") {
    parts.push(`${duration(figures.seconds)} of events`);
  } else if (figures) {
    parts.push(`${counted(figures.requests, "request")} in ${duration(Math.max(figures.end - figures.start, 0))}`);
    if (hasDates(figures)) parts.push(`since ${dateOf(figures.start)}`);
    if (figures.routers > 1) parts.push(counted(figures.routers, "router"));
  }
  fill("status", badge(tone, label), parts.join(" · "));
}

function showSaved(figures) {
  const labels = { router: "Saved", trace: "From a trace", replay: "Simulated", bus: "From the bus" };
  showStatus("", labels[figures.source], figures);
  (figures.source === "bus" ? showAudit : showReport)(figures);
}

function showProblem(text) {
  fill("problem", text);
  byId("problem").hidden = !text;
  byId("report").classList.toggle("stale", Boolean(text));
}

// A browser that is set to store nothing refuses sessionStorage. The token then lasts until the page is reloaded.
function tabStorage() {
  try {
    return sessionStorage;
  } catch {
    return {};
  }
}

function askForToken(storage) {
  byId("wrong-token").hidden = !storage[TOKEN_KEY];
  delete storage[TOKEN_KEY];
  byId("report").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
  fill("notes");
  showProblem("");
  showStatus("", "Locked");
  return new Promise((resolve) => {
    byId("sign-in").onsubmit = (event) => {
      event.preventDefault();
      storage[TOKEN_KEY] = byId("token").value.trim();
      byId("token").value = "";
      resolve();
    };
  });
}

function fetchReport(token) {
  // A header's characters stand for bytes, and the router has the token in UTF-8.
  const headers = token ? { "X-Kvbus-Token": String.fromCharCode(...new TextEncoder().encode(token)) } : {};
  return fetch("report", { headers, cache: "no-store", redirect: "error", signal: AbortSignal.timeout(PATIENCE_MS) });
}

async function whyRefused(response) {
  const refusal = await response.json().catch(() => null);
  const cause = refusal?.error?.message ?? refusal?.error;
  return `The report was refused with status ${response.status}${typeof cause === "string" ? `: ${cause}` : ""}.`;
}

// Returns the report, or else what is wrong.
async function poll(storage) {
  try {
    let response;
    while ((response = await fetchReport(storage[TOKEN_KEY])).status === 401) await askForToken(storage);
    return response.ok ? { report: await response.json() } : { problem: await whyRefused(response) };
  } catch {
    return { problem: "The router does not answer." };
  }
}

async function followRouter() {
  const storage = tabStorage();
  let latest;
  while (true) {
    if (!document.hidden || !latest) {
      const { report, problem } = await poll(storage);
      latest = report ?? latest;
      byId("sign-in").hidden = true;
      showProblem(problem ? `${problem} The page keeps trying.` : "");
      showStatus(problem ? "bad" : "good", problem ? "Offline" : "Live", latest);
      if (report) showReport(report);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

if (DATA.saved) {
  showSaved(DATA.saved);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => showSaved(DATA.saved);
} else {
  followRouter();
}
