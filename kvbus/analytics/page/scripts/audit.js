// Shows an audit's findings: the JSON of `kvbus report --bus --json`.

function showAudit(findings) {
  byId("audit").hidden = false;
  fill("title", "Cache audit");
  const computed = findings.computed_tokens;
  const again = sum(Object.values(findings.computed_again));
  const wasteHeadline = (cause) => {
    const { title, meaning } = DATA.wastes[cause];
    return headline(title, compact(findings.computed_again[cause]), "tokens", meaning);
  };
  fill(
    "audit-headlines",
    headline("Computed again", percent(again, computed), "", "The share of computed tokens that the fleet had computed before."),
    headline("Computed", compact(computed), "tokens", "Whole blocks of prompts and answers."),
    wasteHeadline("elsewhere"),
    wasteHeadline("evicted"),
  );
  fill("wastes", again ? causeList(findings.computed_again, DATA.wastes) : empty("No token was computed again."));

  const setAsideColumns = [
    { title: "Reason", cell: ([reason]) => DATA.setAside[reason] },
    { title: "Tokens", isNumber: true, cell: ([, tokens]) => compact(tokens) },
  ];
  fill("set-aside", table(setAsideColumns, Object.entries(findings.set_aside)));

  const workerColumns = [
    { title: "Worker", cell: (worker) => [nameOf(worker.name), detail(nameOf(worker.model))] },
    { title: "Accuracy", cell: accuracyOf },
    { title: "Computed", isNumber: true, cell: (worker) => compact(worker.computed_tokens) },
    ...Object.entries(DATA.wastes).map(([cause, { title }]) => ({
      title,
      isNumber: true,
      cell: (worker) => compact(worker.computed_again[cause]),
    })),
  ];
  const workers = named(findings.workers);
  fill("audit-workers", workers.length ? table(workerColumns, workers) : empty("The bus had no worker."));
  showNotes(findings.notes);
}
