import { answerCard } from "./answers.js";
import { call, KeyError } from "./api.js";
import { byId, count, warning } from "./dom.js";
import { Editor, example } from "./editor.js";
import { drawKnown, listKnown } from "./known.js";
import { body, curl, python } from "./snippets.js";

// What is typed lasts as long as the tab, and no longer: a state or a key may be secret.
const SAVED = `anyjev-console-1 ${document.baseURI}`;
const work = {
  state: "My new kettle arrived with a cracked lid and it leaks. I am furious. I want my money back.",
  model: "jev-latest",
  key: "",
  ...example(),
};

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {} // It is turned off, or full. The page works without it.
}

const save = () => withStorage((storage) => storage.setItem(SAVED, JSON.stringify(work)));
withStorage((storage) => Object.assign(work, JSON.parse(storage.getItem(SAVED))));
byId("model").append(new Option(work.model));
for (const name of ["state", "model", "key"]) {
  Object.assign(byId(name), { value: work[name], oninput: ({ target }) => (work[name] = target.value) });
}
document.addEventListener("input", save);
const editor = new Editor(work, save);
const request = () => ({ model: work.model, state: work.state, questions: editor.text });

function complain(...messages) {
  byId("problems").replaceChildren(...messages.map(warning));
  if (messages.length) byId("problems").scrollIntoView({ block: "nearest" });
}

function onClick(id, act) {
  byId(id).onclick = async () => {
    complain();
    try {
      await act();
    } catch (error) {
      complain(error.message);
    }
  };
}

let asking;
async function decide(event) {
  event.preventDefault();
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const started = performance.now();
  complain();
  byId("status").textContent = "Reading …";
  try {
    const asked = request(), questions = JSON.parse(asked.questions);
    const { answers, x_anyjev: more } = await call("v1/systemone", { method: "POST", body: body(asked), signal });
    if (signal.aborted) return;
    const cards = Object.entries(answers).map(([id, answer]) => answerCard(id, answer, questions[id]));
    byId("answers").replaceChildren(...more.warnings.map(warning), ...cards);
    byId("answers").firstChild.scrollIntoView({ block: "nearest" });
    const seconds = ((performance.now() - started) / 1000).toFixed(2);
    byId("status").textContent = `${seconds} s, ${count(more.computed_tokens, "token")} computed`;
  } catch (error) {
    if (signal.aborted) return;
    byId("answers").replaceChildren();
    byId("status").textContent = "";
    complain(error.message);
  }
  listKnown();
}

async function copy(write) {
  const text = write(request(), Boolean(work.key.trim()));
  Object.assign(byId("snippet"), { textContent: text, hidden: false });
  try {
    await navigator.clipboard.writeText(text);
    byId("copied").textContent = "Copied.";
  } catch { // Plain HTTP from another machine has no clipboard.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copied").textContent = document.execCommand("copy") ? "Copied." : "It is selected, for you to copy.";
  }
}

async function connect() {
  const key = work.key;
  let problem = "";
  listKnown();
  try {
    const names = (await call("v1/models")).models.map(({ name }) => name);
    if (!names.includes(work.model)) work.model = names[0];
    byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === work.model)));
  } catch (error) {
    if (error instanceof KeyError) problem = error.message; // The list of questions shows any other.
  }
  if (key === work.key) byId("key-problem").textContent = problem;
}

onClick("as-form", () => editor.showForm());
onClick("as-json", () => editor.showJson());
onClick("curl", () => copy(curl));
onClick("python", () => copy(python));
byId("ask").onsubmit = decide;
byId("refresh").onclick = listKnown;
byId("find").oninput = drawKnown;
byId("key").onchange = connect;
connect();
