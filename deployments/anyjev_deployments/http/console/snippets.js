// The request as a program would send it. The key is never written out.
import { JSON_STRING } from "./editor.js";

const CONSTANTS = { null: "None", true: "True", false: "False" };
const quoted = JSON.stringify;
const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const body = ({ model, state, questions }) =>
  `{"model": ${quoted(model)}, "state": ${quoted(state)}, "questions": ${questions}}`;

export function curl(request, hasKey) {
  const key = hasKey ? ' -H "Authorization: Bearer $ANYJEV_API_KEY"' : "";
  const url = forShell(new URL("v1/systemone", document.baseURI).href);
  return `curl ${url} \\\n  -H 'Content-Type: application/json'${key} \\\n  -d ${forShell(body(request))}\n`;
}

export function python({ model, state, questions }, hasKey) {
  const literal = questions.replace(new RegExp(`${JSON_STRING.source}|null|true|false`, "g"),
    (token) => CONSTANTS[token] ?? quoted(JSON.parse(token)));
  return `from anyjev_cluster import Client

state = ${quoted(state)}
questions = ${literal}
with Client(${quoted(document.baseURI.replace(/\/$/, ""))}, model=${quoted(model)}) as client:${hasKey ? "  # reads ANYJEV_API_KEY" : ""}
    response = client.decide(state, questions)
print(response.model_dump_json(indent=2))
`;
}
