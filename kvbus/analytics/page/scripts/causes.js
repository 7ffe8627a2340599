// Shows tokens by cause, for the report's misses and for the audit's waste. `words` explains each cause.

function largestFirst(tokensByCause) {
  return Object.entries(tokensByCause)
    .filter(([, tokens]) => tokens > 0)
    .sort((first, second) => second[1] - first[1]);
}

function causeList(tokensByCause, words) {
  const causes = largestFirst(tokensByCause);
  const total = sum(Object.values(tokensByCause));
  const rows = causes.map(([cause, tokens]) =>
    element(
      "li",
      "",
      element("b", "", words[cause].title),
      element("span", "amount", `${compact(tokens)} tokens`, element("b", "", percent(tokens, total))),
      meter([tokens / total, cause]),
      detail(words[cause].meaning),
    ),
  );
  return [remedyFor(causes, words), element("ul", "causes", rows)];
}

function remedyFor(causes, words) {
  const [largest] = causes.find(([cause]) => words[cause].remedy) ?? [];
  if (!largest) {
    const text = "No setting or cache size would have saved these tokens.";
    return element("p", "remedy calm", element("strong", "", "Nothing to fix"), text);
  }
  const rank = largest === causes[0][0] ? "Largest cause" : "Largest cause that you can fix";
  const title = element("strong", "", `${rank}: ${words[largest].title.toLowerCase()}`);
  return element("p", "remedy", title, words[largest].remedy);
}
