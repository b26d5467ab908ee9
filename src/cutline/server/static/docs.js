// Renders the API reference page from the OpenAPI description.
import { createTable, h } from "./dom.js";

const { paths, components } = await (await fetch("/openapi.json")).json();
const resolveSchema = (schema) => (schema?.$ref ? components.schemas[schema.$ref.split("/").at(-1)] : schema);
const renderInlineCode = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function formatType(schemaOrReference) {
  const schema = resolveSchema(schemaOrReference);
  if (schema.anyOf)
    return schema.anyOf
      .filter((variant) => variant.type !== "null")
      .map(formatType)
      .join(" or ");
  if (schema.enum) return schema.enum.join(", ");
  if (schema.properties) return `{${Object.keys(schema.properties).join(", ")}}`;
  if (schema.additionalProperties?.constructor === Object) return `id → ${formatType(schema.additionalProperties)}`;
  return schema.items ? `list of ${formatType(schema.items)}` : schema.type;
}

function renderFieldTable(title, entries) {
  const rows = entries.map(([name, schema]) => [
    h("code", name),
    formatType(schema),
    renderInlineCode(schema.description),
  ]);
  return rows.length > 0 && createTable(title, [title, "Type", "Meaning"], rows);
}

const getJsonProperties = (body) =>
  Object.entries(resolveSchema(body?.content?.["application/json"]?.schema)?.properties ?? {});

for (const [path, methods] of Object.entries(paths)) {
  for (const [method, { description, parameters = [], requestBody, responses }] of Object.entries(methods)) {
    const errorResponses = Object.entries(responses).filter(([status]) => status !== "200");
    document.querySelector(".column").append(
      h(
        "section.panel",
        h("h2", h("code", `${method.toUpperCase()} ${path}`)),
        h("p", renderInlineCode(description)),
        renderFieldTable(
          "Parameter",
          parameters.map(({ name, schema }) => [name, schema]),
        ),
        renderFieldTable("Body", getJsonProperties(requestBody)),
        renderFieldTable("Response", getJsonProperties(responses[200])),
        h(
          "p.muted",
          renderInlineCode(errorResponses.map(([status, response]) => `${status}: ${response.description}.`).join(" ")),
        ),
      ),
    );
  }
}
