// Takes CERT KEY and a port each for HTTP/1, h2c and TLS. recording_servers.py describes its files.
import { createHash } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import { buffer } from "node:stream/consumers";

/**
 * @param {http.IncomingMessage | http2.Http2ServerRequest} request
 * @param {any} response
 */
async function serve(request, response) {
  const { method, url = "", headers, rawHeaders, socket } = request;
  const digest = createHash("sha256")
    .update(await buffer(request))
    .digest("hex");
  const lines = rawHeaders.flatMap((name, i) => (i % 2 ? [] : `${name}: ${rawHeaders[i + 1]}`));
  // Behind nginx, the connection to record is the one that nginx accepted.
  const peer = String(headers["x-peer"] ?? `${socket.remotePort} HTTP/${request.httpVersion}`).split(" ");
  const record = [...peer, method, url, digest, ...lines.filter((line) => !/^(x-peer|:method|:path):/.test(line))];
  appendFileSync("record", `${record.join("\t")}\n`, "latin1");

  const answer = url.split(/[/?]/)[1];
  const [status, ...head] = readFileSync(`answers/${answer}.head`, "latin1").split("\n");
  const scheme = headers["x-forwarded-proto"] ?? ("encrypted" in socket ? "https" : "http");
  const origin = `${scheme}://${headers.host ?? headers[":authority"]}`;
  response.statusCode = parseInt(status);
  for (const line of head) {
    response.appendHeader(...line.replace("ORIGIN", origin).split(": "));
  }
  const body = readFileSync(`answers/${answer}.body`);
  if (answer === "crash") {
    response.write(body, () => response.destroy(new Error("the application crashed")));
  } else {
    if (body.length && method !== "HEAD") response.write(body);
    response.end();
  }
}

const [cert, key, ...ports] = process.argv.slice(2);
const identity = { cert: readFileSync(cert), key: readFileSync(key) };
[
  http.createServer({ keepAliveTimeout: 60_000 }, serve),
  http2.createServer(serve),
  http2.createSecureServer({ ...identity, allowHTTP1: true }, serve),
].forEach((server, i) => server.listen(Number(ports[i]), "127.0.0.1"));
