// The questions, as a form or as JSON. Both give their text with any repeats in it, for the cluster to name.
import { button, byId, element } from "./dom.js";

export const TYPES = { choice: "Choice", noul: "Yes or no", score: "Score" };
export const JSON_STRING = /"(?:[^"\\]|\\.)*"/;

const quoted = JSON.stringify;
const blankRow = () => ({ name: "", text: "" });
const indented = (text) => text.replaceAll("\n", "\n  ");
const object = (pairs) =>
  pairs.length ? `{\n  ${indented(pairs.map(([key, text]) => `${quoted(key)}: ${text}`).join(",\n"))}\n}` : "{}";

function draft(id, type = "choice", instructions = "", names = ["", ""]) {
  return { id, type, instructions, rows: names.map((name) => ({ name, text: "" })), sides: { true: "", false: "" } };
}

export const example = () => ({
  json: null, // the text, while that is the view
  drafts: [
    draft("team", "choice", "Which team should handle this message?",
      ["returns and refunds", "password help", "job applications"]),
    draft("damaged", "noul", "Is the product damaged?"),
    draft("mood", "score", "How does the customer feel?", ["happy", "neutral", "angry"]),
  ],
});

function written({ type, instructions, rows, sides }) {
  const described = Object.entries(sides).filter(([, text]) => text);
  const criteria = {
    choice: object(rows.filter((row) => row.name || row.text).map((row) => [row.name, quoted(row.text || null)])),
    score: `[${rows.filter((row) => row.name).map((row) => quoted(row.name)).join(", ")}]`,
    noul: described.length && object(described.map(([side, text]) => [side, quoted(text)])),
  }[type];
  return object([["type", quoted(type)], ["instructions", quoted(instructions)], ["criteria", criteria]]
    .filter(([, text]) => text));
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`The questions are not JSON: ${error.message}`);
  }
}

// Refuses what the form would lose.
function draftsOf(json) {
  parsed(json);
  let keys = 0; // Numbered, they keep their order and their repeats.
  const numbered = json.replace(new RegExp(`${JSON_STRING.source}(\\s*:)?`, "g"),
    (token, colon) => (colon ? `"${keys++}:${token.slice(1)}` : token));
  const refuse = (what) => { throw new Error(`The form cannot show ${what}. Change it here, or stay with JSON.`); };
  const pairs = (value, what) => (value?.constructor === Object ? Object.entries(value) : refuse(what))
    .map(([key, item]) => [key.slice(key.indexOf(":") + 1), item]);
  const only = (entries, allowed, where) => {
    const odd = entries.find(([key], place) => !allowed.includes(key) || entries.findIndex(([k]) => k === key) < place);
    return odd ? refuse(`the key “${odd[0]}” of ${where}`) : Object.fromEntries(entries);
  };
  return pairs(JSON.parse(numbered), "questions that are not in an object").map(([id, given]) => {
    const where = `question “${id}”`, what = `the criteria of ${where}`;
    const text = (value) => (typeof (value ?? "") === "string" ? value ?? "" : refuse(`structured text in ${where}`));
    const name = (value) => (/^[^\r\n]+$/.test(text(value)) ? value : refuse(`an empty or broken name in ${where}`));
    const { type, instructions, criteria } = only(pairs(given, where), ["type", "instructions", "criteria"], where);
    if (!Object.keys(TYPES).includes(type)) refuse(`the type of ${where}`);
    const made = draft(id && name(id), type, text(instructions));
    if (type === "choice") made.rows = pairs(criteria ?? {}, what).map(([k, v]) => ({ name: name(k), text: text(v) }));
    if (type === "score") {
      made.rows = (Array.isArray(criteria) ? criteria : refuse(what)).map((level) => ({ name: name(level), text: "" }));
    }
    if (type === "noul") {
      const sides = only(pairs(criteria ?? {}, what), ["true", "false"], where);
      made.sides = { true: text(sides.true), false: text(sides.false) };
    }
    return made;
  });
}

export class Editor {
  constructor(work, changed) {
    Object.assign(this, { work, changed });
    byId("json").oninput = ({ target }) => (work.json = target.value);
    byId("add").onclick = () => {
      work.drafts.push(draft(this.freeId()));
      this.draw();
      byId("cards").lastChild.querySelector("textarea").focus();
    };
    this.draw();
  }

  get text() {
    const { json, drafts } = this.work;
    if (json === null) return object(drafts.map((one) => [one.id, written(one)]));
    parsed(json);
    return json.trim();
  }

  showJson() {
    this.work.json ??= this.text;
    this.draw();
  }

  showForm() {
    if (this.work.json !== null) Object.assign(this.work, { drafts: draftsOf(this.work.json), json: null });
    this.draw();
  }

  freeId() {
    for (let number = this.work.drafts.length + 1; ; number++) {
      if (!this.work.drafts.some(({ id }) => id === `q${number}`)) return `q${number}`;
    }
  }

  draw() {
    const { json, drafts } = this.work, isForm = json === null;
    Object.assign(byId("json"), { hidden: isForm, value: json ?? "" });
    byId("form-view").hidden = !isForm;
    byId("as-form").ariaPressed = isForm;
    byId("as-json").ariaPressed = !isForm;
    byId("cards").replaceChildren(...drafts.map((one) => this.card(one)));
    this.changed();
  }

  card(question) {
    const { drafts } = this.work, { type, rows, sides } = question;
    const field = (tag, record, name, ariaLabel, more) => element(tag, {
      value: record[name], ariaLabel, placeholder: ariaLabel, oninput: ({ target }) => (record[name] = target.value),
      ...(tag === "textarea" && { rows: 1 }), ...more,
    });
    const redraw = (selector, place = 0) => {
      this.draw();
      byId("cards").children[drafts.indexOf(question)]?.querySelectorAll(selector)[place]?.focus();
    };
    const remove = (list, item, ariaLabel) => button("×", () => {
      list.splice(list.indexOf(item), 1);
      redraw(".more");
    }, { ariaLabel, title: ariaLabel, className: "remove" });
    const insert = (place, names) => {
      rows.splice(place, 0, ...names.map((name) => ({ ...blankRow(), name })));
      redraw(".item input", place + names.length); // The first is the id.
    };
    const noun = type === "score" ? "Level" : "Option";
    const item = (row, place) => element("div", { className: "item" },
      field("input", row, "name", `${noun} ${place + 1}`, {
        onpaste: (event) => { // A list becomes a row for each line.
          const lines = event.clipboardData.getData("text").split("\n").map((line) => line.trim()).filter(Boolean);
          if (lines.length < 2) return;
          event.preventDefault();
          if (!row.name && !row.text) rows.splice(place, 1);
          insert(rows.includes(row) ? place + 1 : place, lines);
        },
      }),
      type === "choice" && field("textarea", row, "text", `Description ${place + 1}`, { placeholder: "description" }),
      remove(rows, row, `Remove ${noun.toLowerCase()} ${place + 1}`));
    const side = (name, word) =>
      field("textarea", sides, name, `${word} means`, { placeholder: `${word} means …` });
    const chooser = element("select", {
      ariaLabel: "Type",
      onchange: ({ target }) => {
        question.type = target.value;
        redraw("select");
      },
    }, ...Object.entries(TYPES).map(([value, name]) => new Option(name, value, false, value === type)));
    const criteria = type === "noul"
      ? [element("div", { className: "item" }, side("true", "Yes"), side("false", "No"))]
      : [...rows.map(item), button(type === "score" ? "Add a higher level" : "Add an option",
        () => insert(rows.length, [""]), { className: "more" })];
    return element("fieldset", {},
      element("div", { className: "item" }, field("input", question, "id", "Id"), chooser,
        remove(drafts, question, "Remove this question")),
      field("textarea", question, "instructions", "Instructions", { placeholder: "Instructions: what is to be decided?" }),
      ...criteria);
  }
}
