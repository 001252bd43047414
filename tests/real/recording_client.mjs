// Takes MODE ORIGIN CA, and makes calls with Node's http or http2. recording_clients.py describes its files.
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import https from "node:https";
import { buffer } from "node:stream/consumers";

const [mode, origin, caFile] = process.argv.slice(2);
const ca = readFileSync(caFile);
const session = mode === "http2" ? http2.connect(origin, { ca }) : null;
const http1 = origin.startsWith("https") ? https : http;
const agent = new http1.Agent({ keepAlive: true, maxSockets: 1, ca });

/** @param {string[]} call */
async function exchange([name, method, path, framing, ...lines]) {
  const body = readFileSync(`${name}.sent`);
  /** @type {Record<string, string[]>} */
  const headers = {};
  for (const [key, value] of lines.map((line) => line.split(": "))) (headers[key] ??= []).push(value);
  if (framing === "length" || framing === "expect") headers["Content-Length"] = [`${body.length}`];
  if (framing === "expect") headers["Expect"] = ["100-continue"];
  const request = session
    ? session.request({ ":method": method, ":path": path, ...headers }, { endStream: framing === "none" })
    : http1.request(origin, { method, path, headers, agent });
  if (framing !== "none") request.write(body);
  request.end();

  const [response, , raw = response.rawHeaders] = await once(request, "response");
  writeFileSync(`${name}.body`, await buffer(session ? request : response));
  const status = session
    ? `HTTP/2 ${response[":status"]}`
    : `HTTP/${response.httpVersion} ${response.statusCode} ${response.statusMessage}`;
  return [status, .../** @type {string[]} */ (raw).flatMap((key, i) => (i % 2 ? [] : `${key}: ${raw[i + 1]}`))];
}

for (const line of readFileSync("calls", "latin1").split("\n")) {
  const call = line.split("\t");
  const head = await exchange(call).catch((error) => [`error ${error.code} ${error.message}`]);
  writeFileSync(`${call[0]}.head`, head.join("\n"), "latin1");
}
session?.close();
agent.destroy();
