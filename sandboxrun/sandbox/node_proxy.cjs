// Sends fetch through the proxy on versions of Node that do not know NODE_USE_ENV_PROXY. Loaded by NODE_OPTIONS.
"use strict";
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");
const plainFetch = globalThis.fetch;

function connect({ hostname, protocol, port, servername }, done) {
  const isSecure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  const net = require("net");
  const ready = (socket) => {
    if (!isSecure) return done(null, socket);
    const name = servername || (net.isIP(host) ? undefined : host);
    const secure = require("tls").connect({ socket, host, servername: name, ALPNProtocols: ["http/1.1"] });
    secure.once("error", done).once("secureConnect", () => done(null, secure.off("error", done)));
  };
  port ||= isSecure ? 443 : 80;
  const proxy = process.env[isSecure ? "HTTPS_PROXY" : "HTTP_PROXY"];
  if (!proxy || (process.env.NO_PROXY || "").split(",").includes(host)) {
    const socket = net.connect({ host, port, autoSelectFamily: true });
    return socket.once("error", done).once("connect", () => ready(socket.off("error", done)));
  }
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  require("http")
    .request(proxy, { method: "CONNECT", path, headers: { host: path }, agent: false })
    .once("error", done)
    .once("connect", ({ statusCode }, socket) => {
      if (statusCode === 200) return ready(socket);
      socket.destroy();
      done(new Error(`the proxy answered ${statusCode} for ${path}`));
    })
    .end();
}

// Node 22 warns at every start that its own support for the proxy is experimental.
const plainWarning = process.emitWarning;
process.emitWarning = function emitWarning(...args) {
  if (args[1]?.code !== "UNDICI-EHPA") return plainWarning.apply(this, args);
};

if (plainFetch && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  let isPrepared = false;
  globalThis.fetch = function fetch(...args) {
    if (!isPrepared) {
      isPrepared = true;
      new Headers(); // loads Node's own client, whose Agent class has no public name
      const Agent = globalThis[DISPATCHER]?.constructor;
      if (Agent?.name === "Agent") globalThis[DISPATCHER] = new Agent({ connect });
    }
    return plainFetch(...args);
  };
}
