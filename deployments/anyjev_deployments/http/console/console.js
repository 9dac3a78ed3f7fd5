// Text from the cluster or the person only ever goes into text nodes.
const byId = (id) => document.getElementById(id);
const LOW_MASS = 0.5;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const asText = (content) => (typeof content === "string" ? content : JSON.stringify(content));
const percent = (share) => `${(100 * share).toFixed(1)}%`;

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await response.json().catch(() => ({ detail: { message: `HTTP ${response.status}` } }));
  if (response.ok) return body;
  if (response.status === 401) throw new Error("Enter a valid API key at the top of the page.");
  const problems = Array.isArray(body.detail) && body.detail.map((p) => `${p.loc.slice(1).join(".")}: ${p.msg}`);
  throw new Error(problems ? problems.join("; ") : body.detail.message);
}

function shares(answer) {
  if (answer.type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  const entries = Object.entries(answer.probabilities);
  if (answer.type === "choice") return entries.sort((a, b) => b[1] - a[1]);
  return entries.map(([level, share]) => [asText(answer.legend[level]), share]);
}

function answerCard([id, answer]) {
  const how = answer.x_anyjev;
  const verdict = answer.choice ?? answer.score?.toFixed(2) ?? ((how.flag ?? answer.noul > 0.5) ? "yes" : "no");
  const facts = [
    `${how.rotations_read} of ${how.rotations_total} rotations`,
    `answer mass ${how.answer_mass.toFixed(2)}`,
    how.profile === null ? "not calibrated" : `profile ${how.profile}`,
    how.disagreement_bound && `bound ${percent(how.disagreement_bound)}`,
    how.accept !== null && (how.accept ? "accepted" : "not accepted"),
  ];
  const warnings = [
    how.answer_mass < LOW_MASS && "The model mostly wanted to say something else. Do not trust this answer.",
    how.degraded && "The profile store did not answer.",
  ];
  const bars = shares(answer).map(([name, value]) =>
    element("div", { className: "option" }, element("span", {}, name),
      element("progress", { value, ariaLabel: name }), element("span", {}, percent(value))));
  return element("article", {}, element("h3", {}, `${id}: ${verdict}`), ...bars,
    element("p", { className: "note" }, facts.filter(Boolean).join(" · ")),
    ...warnings.filter(Boolean).map((text) => element("p", { className: "warning" }, text)));
}

let asking;
async function decide(event) {
  event.preventDefault();
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const started = performance.now();
  byId("status").textContent = "Reading …";
  try {
    const questions = JSON.parse(byId("questions").value);
    const body = JSON.stringify({ model: byId("model").value, state: byId("state").value, questions });
    const { answers, x_anyjev: cost } = await call("v1/systemone", { method: "POST", body, signal });
    if (signal.aborted) return;
    byId("answers").replaceChildren(...Object.entries(answers).map(answerCard));
    const seconds = ((performance.now() - started) / 1000).toFixed(2);
    byId("status").textContent = `${seconds} s, ${cost.computed_tokens} tokens computed`;
  } catch (error) {
    if (signal.aborted) return;
    const message = error instanceof SyntaxError ? `The questions are not JSON: ${error.message}` : error.message;
    byId("answers").replaceChildren(element("p", { className: "warning" }, message));
    byId("status").textContent = "";
  }
  listKnown();
}

function knownRow({ key, question, stage, version, profile, activity, error, ...entry }) {
  const notes = [
    stage === "revoked" ? "suspended" : stage,
    entry.samples_needed && `${entry.samples} of ${entry.samples_needed} states`,
    entry.frozen && "frozen",
    entry.served === false && "not served",
  ];
  const audits = [
    activity?.audits && `${activity.disagreements} of ${activity.audits} differ`,
    activity?.revocations && `suspended ${activity.revocations}×`,
  ];
  const cells = [
    error ?? (question ? asText(question.instructions ?? question.criteria).slice(0, 160) : key),
    notes.filter(Boolean).join(", "),
    version,
    profile?.certificate && percent(profile.certificate.epsilon),
    activity?.decisions,
    activity?.decisions && (activity.rotations_read / activity.decisions).toFixed(1),
    audits.filter(Boolean).join(", "),
  ];
  return element("tr", { title: key }, ...cells.map((cell) => element("td", {}, String(cell || "–"))));
}

async function listKnown() {
  const entries = [];
  let note = "A question appears here once it has been asked twice, or calibrated.";
  try {
    for (let after = ""; after !== null; ) {
      const page = await call(`v1/profiles?after=${after}`);
      entries.push(...page.profiles);
      after = page.next;
    }
  } catch (error) {
    note = error.message;
  }
  entries.sort((a, b) => (b.activity?.decisions ?? 0) - (a.activity?.decisions ?? 0));
  byId("known").replaceChildren(...entries.map(knownRow));
  byId("known-note").textContent = note;
}

async function connect() {
  listKnown();
  const { models } = await call("v1/models").catch(() => ({})); // The list of questions shows the reason.
  if (!models) return;
  const chosen = byId("model").value;
  byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
}

byId("ask").addEventListener("submit", decide);
byId("refresh").addEventListener("click", listKnown);
byId("key").addEventListener("change", connect);
connect();
