// Makes one call with toxiproxy-node-client and prints its result as JSON: `node THIS URL CALL JSON_ARGUMENTS`.
import { Toxiproxy } from "toxiproxy-node-client";

const [url, call, args] = process.argv.slice(2);
const server = new Toxiproxy(url);

/** @param {Record<string, import("toxiproxy-node-client").Proxy>} proxies */
const addresses = (proxies) => Object.fromEntries(Object.values(proxies).map(({ name, listen }) => [name, listen]));

/** @type {Record<string, (...args: any[]) => Promise<unknown>>} */
const calls = {
  create: async (proxy) => (await server.createProxy(proxy)).listen,
  populate: async (proxies) => addresses(await server.populate(proxies)),
  proxies: async () => addresses(await server.getAll()),
  destroy: async (name) => (await server.get(name)).remove(),
  reset: () => server.reset(),
  async set_enabled(name, enabled) {
    const proxy = await server.get(name);
    await proxy.update({ enabled, listen: proxy.listen, upstream: proxy.upstream });
  },
  async add_toxic(name, toxic) {
    await (await server.get(name)).addToxic(toxic);
  },
  async remove_toxic(name, toxic) {
    await (await (await server.get(name)).getToxic(toxic)).remove();
  },
  async update_toxic(name, toxic, body) {
    await (await (await server.get(name)).getToxic(toxic)).update(body);
  },
  attributes: async (name, toxic) => (await (await server.get(name)).getToxic(toxic)).attributes,
};

console.log(JSON.stringify((await calls[call](...JSON.parse(args))) ?? null));
