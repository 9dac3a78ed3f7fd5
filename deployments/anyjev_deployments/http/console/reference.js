// The cluster's own OpenAPI document, as a page.
import { byId, element, folded, note } from "./dom.js";

const { paths, components } = await (await fetch("openapi.json")).json();
const resolved = (schema) => (schema.$ref ? components.schemas[schema.$ref.split("/").pop()] : schema);
const formsOf = (schema) => schema.anyOf ?? schema.oneOf;
const valuesOf = (schema) =>
  [schema.items, schema.additionalProperties].find((part) => part && Object.keys(part).length);

function typeName(given) {
  const schema = resolved(given), values = valuesOf(schema);
  if (formsOf(schema)) return formsOf(schema).map(typeName).join(" or ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((v) => JSON.stringify(v)).join(" or ");
  if (schema.properties) return schema.title;
  if (values) return `${schema.items ? "array" : "object"} of (${typeName(values)})`;
  return schema.type ?? "anything";
}

// A record is drawn only once it is opened, since one may hold itself.
function records(given) {
  const schema = resolved(given);
  if (schema.properties) return [folded(schema.title, () => fields(schema))];
  return (formsOf(schema) ?? [valuesOf(schema)].filter(Boolean)).flatMap(records);
}

function fields({ description, properties, required = [] }) {
  const items = Object.entries(properties).map(([name, schema]) =>
    element("li", {}, element("code", {}, name), required.includes(name) || "const" in schema ? ": " : " (optional): ", typeName(schema),
      ...records(schema)));
  return [description && note(description), element("ul", {}, ...items)];
}

function route(path, method, { description, parameters = [], requestBody, responses }) {
  const body = (title, { content } = {}) =>
    content ? [element("h3", {}, title), ...fields(resolved(content["application/json"].schema))] : [];
  const errors = Object.entries(responses).filter(([status]) => status >= 400);
  const success = Object.keys(responses)[0];
  return element("article", {}, element("h3", {}, `${method.toUpperCase()} ${path}`), description,
    folded("Request, response and errors", () => [
      ...parameters.map((parameter) => note(`${parameter.name} goes in the ${parameter.in}.`)),
      ...body("Request", requestBody), ...body(`Response ${success}`, responses[success]),
      errors.length > 0 && element("h3", {}, "Errors"),
      element("ul", {}, ...errors.map(([status, error]) => element("li", {}, `${status}: ${error.description}`))),
    ]));
}

byId("routes").append(...Object.entries(paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => route(path, method, operation))));
