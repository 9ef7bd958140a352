import assert from "node:assert/strict";
import { createHash, generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { after, test } from "node:test";
import { checkAccessibility, EXAMPLE, follow, openTab, press, shows, startBrowser, startServer } from "./support.js";

const browser = await startBrowser();
after(() => browser.close());
const file = (name) => join(process.env.CIDRD_CERTIFICATES, name);

async function listen(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return server.address().port;
}

async function guarded(t, name, access) {
  writeFileSync(file("root"), "the-token-of-root");
  writeFileSync(file(name), `${access}\n  - {name: root, role: admin, token: the-token-of-root}\n`);
  const tls = ["--tls-cert-file", file("localhost.crt"), "--tls-key-file", file("localhost.key")];
  const server = await startServer(t, [...tls, "--access-file", file(name)]);
  server.env = { CIDRD_CA_FILE: file("ca.crt"), CIDRD_SERVER_NAME: "localhost", CIDRD_TOKEN_FILE: file("root") };
  server.ctl("apply", "-f", EXAMPLE);
  return server;
}

test("a page of another origin can neither read nor change anything", async (t) => {
  const server = await startServer(t);
  server.ctl("apply", "-f", EXAMPLE);
  const before = server.ctl("history");
  const port = await listen(t, http.createServer((_, reply) => reply.setHeader("content-type", "text/html").end("<body>")));
  const page = await openTab(t, browser, server, { mayBreakRules: true });
  // The first differs only by its port, so a browser counts it as the same site.
  for (const origin of [`http://127.0.0.1:${port}`, `http://localhost:${port}`]) {
    await page.goto(origin);
    const read = await page.evaluate(async (url) => {
      const [release, method, body] = [`${url}/cidrd.v1.IpamService/Release`, "POST", '{"owner":"vpn"}'];
      const tries = [
        fetch(`${url}/`),
        fetch(release, { method, body, headers: { "content-type": "application/json" } }),
        fetch(release, { method, body, mode: "no-cors" }),
        fetch(release, { method, body: new Blob([body]), mode: "no-cors" }),
      ];
      return (await Promise.all(tries.map((it) => it.then((reply) => reply.text(), () => "")))).join("");
    }, server.url);
    assert.equal(read, "");
    await page.setContent(`<iframe src="${server.url}/"></iframe>`);
    assert.doesNotMatch(await page.frames()[1].content(), /fra-machines/);
    const fields = Object.entries({ pool: "lab", owner: "forged", confirm: "yes" }).map(([name, value]) => `<input name=${name} value=${value}>`);
    await page.setContent(`<form method=post action="${server.url}/spaces/default/change/reserve">${fields}<button>Go</button></form>`);
    await press(page, "Go");
    await shows(page, "no requests from pages of other origins");

    await page.goto(origin);
    await page.setContent(`<a href="${server.url}/spaces/default/change/release?owner=vpn&confirm=yes">Link</a>`);
    await follow(page, "Link");
    await shows(page, "This is what will happen");
  }
  await page.goto(server.url.replace("127.0.0.1", "rebound.test"));
  await shows(page, "does not answer to");
  assert.equal(server.ctl("history"), before);
});

test("a token signs in, stays out of reach of scripts, and its scope holds in every view", async (t) => {
  const token = "the-token-of-data";
  const server = await guarded(t, "team.yaml", `callers:
  - {name: data, role: reader, token: ${token}, spaces: [default], pools: [fra-machines, fra-storage], owner_prefix: fra/db}`);
  server.ctl("pool", "create", "secret", "10.0.0.0/8", "--space", "hidden");
  server.ctl("adopt", "twin", "10.17.0.20");
  const page = await openTab(t, browser, server);
  await page.goto("/spaces/default/pools/fra-machines");
  await checkAccessibility(page);
  for (const [typed, answer] of [["the-token-of-nobody", "not known"], [token, "PostgreSQL, primary"]]) {
    await page.getByLabel("Token").fill(typed);
    await press(page, "Sign in");
    await shows(page, answer);
  }
  const [{ httpOnly, secure, sameSite }] = await page.context().cookies();
  assert.deepEqual([httpOnly, secure, sameSite], [true, true, "Lax"]);
  const readable = await page.evaluate(() => JSON.stringify([document.cookie, localStorage, sessionStorage, location.href]));
  assert.ok(!readable.includes(token));
  assert.equal(await page.getByRole("link", { name: "Reserve" }).count(), 0);

  for (const [path, status] of [
    ["", 200],
    ["/pools/fra-machines", 200],
    ["/pools/fra-machines/allocations.csv", 200],
    ["/search?q=10.0.0.0/8", 200],
    ["/search?q=a", 200],
    ["/history", 200],
    ["/allocation?owner=fra/db-1", 200],
    ["/allocation?address=10.17.0.2", 200],
    ["/allocation?owner=fra/ingress", 403],
    ["/pools/office-wired", 403],
    ["/change/release?owner=fra/db-1", 403],
  ]) {
    const reply = await page.request.get(`/spaces/default${path}`);
    assert.equal(reply.status(), status, path);
    assert.doesNotMatch(await reply.text(), /dns-|twin|load-balancers|company|Frankfurt|fra-links|>hidden<|the-token-of/, path);
  }
  await press(page, "Sign out");
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
  assert.deepEqual(await page.context().cookies(), []);
});

test("people sign in through an OIDC provider, and only in the browser that began it", async (t) => {
  const [{ privateKey, publicKey }, asked] = [generateKeyPairSync("ec", { namedCurve: "P-256" }), new Map()];
  const encode = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");
  const provider = { nonce: null };
  const answer = async (request, reply) => {
    const { pathname, searchParams } = new URL(request.url, provider.url);
    const json = (value) => reply.end(JSON.stringify(value));
    if (pathname === "/keys") return json({ keys: [publicKey.export({ format: "jwk" })] });
    if (pathname === "/authorize") {
      const code = `code-${asked.size}`;
      asked.set(code, searchParams);
      const back = `${searchParams.get("redirect_uri")}?code=${code}&state=${searchParams.get("state")}`;
      return reply.setHeader("content-type", "text/html").end(`<a href="${back}">Agree</a>`);
    }
    if (pathname !== "/token") {
      const { url } = provider;
      return json({ issuer: url, jwks_uri: `${url}/keys`, authorization_endpoint: `${url}/authorize`, token_endpoint: `${url}/token` });
    }
    const form = new URLSearchParams(await text(request));
    const first = asked.get(form.get("code"));
    const isProven = createHash("sha256").update(form.get("code_verifier")).digest("base64url") === first.get("code_challenge");
    if (!isProven || request.headers.authorization !== `Basic ${btoa("cidrd:hush")}`) return json({ error: "invalid_grant" });
    const claims = { iss: provider.url, aud: "cidrd", sub: "ann", groups: ["network"], exp: Date.now() / 1000 + 600 };
    const signed = `${encode({ alg: "ES256" })}.${encode({ ...claims, nonce: provider.nonce ?? first.get("nonce") })}`;
    const signature = sign("sha256", Buffer.from(signed), { key: privateKey, dsaEncoding: "ieee-p1363" });
    return json({ id_token: `${signed}.${signature.toString("base64url")}` });
  };
  const identity = { cert: readFileSync(file("localhost.crt")), key: readFileSync(file("localhost.key")) };
  provider.url = `https://localhost:${await listen(t, https.createServer(identity, answer))}`;
  writeFileSync(file("secret"), "hush\n");
  const server = await guarded(t, "sso.yaml", `issuers:
  - {name: sso, audience: cidrd, url: "${provider.url}", ca_file: ca.crt, sign_in: {scopes: [groups], client_secret_file: secret}}
callers:
  - {name: network, role: allocator, issuer: sso, group: network}`);
  const [page, other] = [await openTab(t, browser, server), await openTab(t, browser, server)];
  await page.goto("/spaces/default/pools/lab");
  await follow(page, "Sign in with sso");
  await other.goto(await page.getByRole("link").getAttribute("href"));
  await shows(other, "did not begin that sign-in");
  provider.nonce = "of another sign-in";
  await follow(page, "Agree");
  await shows(page, "is for another sign-in");

  provider.nonce = null;
  await follow(page, "Sign in with sso");
  await follow(page, "Agree");
  await follow(page, "Reserve");
  await page.getByLabel("Owner").fill("trial");
  await press(page, "Preview");
  await press(page, "Reserve");
  await page.locator(".timeline").getByText("network/ann").waitFor();
  assert.equal(asked.get("code-1").get("scope"), "openid groups");
});
