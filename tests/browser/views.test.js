import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { checkAccessibility, EXAMPLE, follow, openTab, press, shows, startBrowser, startServer } from "./support.js";

const browser = await startBrowser();
after(() => browser.close());

async function example(t, options) {
  const server = await startServer(t);
  server.ctl("apply", "-f", EXAMPLE);
  return [server, await openTab(t, browser, server, options)];
}

async function search(page, text) {
  await page.getByRole("searchbox", { name: "Search" }).fill(text);
  await press(page, "Search");
}

test("an empty server shows how to begin, follows changes, and says when it is lost", async (t) => {
  const server = await startServer(t);
  const page = await openTab(t, browser, server);
  await page.goto("/");
  await shows(page, "cidrctl apply -f examples/plan.yaml");
  await checkAccessibility(page);
  server.ctl("apply", "-f", EXAMPLE);
  await shows(page, "fra-machines");
  await shows(page, "IPv4 is 100% full");
  await server.stop();
  await shows(page, "Connection lost");
  await server.start();
  server.ctl("pool", "create", "later", "192.168.0.0/24");
  await shows(page, "later");
  await shows(page, "Live");
});

test("every view can be read with no script, and passes the accessibility check", async (t) => {
  const [server, page] = await example(t);
  server.ctl("adopt", "twin", "10.17.0.20");
  server.ctl("allocate", "gone", "--pool", "fra-machines");
  server.ctl("release", "gone");
  server.ctl("pool", "create", "other", "10.0.0.0/24", "--space", "second");
  const plain = await openTab(t, browser, server, { javaScriptEnabled: false });
  for (const [path, text] of [
    ["", "10.17.0.20/32 overlaps 10.17.0.20/32 of twin"],
    ["/pools/company", "Frankfurt"],
    ["/pools/fra-machines", "PostgreSQL, primary"],
    ["/allocation?owner=fra/db-1", "so does another owner"],
    ["/allocation?owner=gone", "holds nothing"],
    ["/history?pool=fra-machines", "released"],
    ["/search?q=10.17.0.1", "is the gateway of 10.17.0.0/24"],
    ["/search?q=resolver", "fra/dns-2"],
    ["/change/reserve?pool=lab", "The first free room"],
    ["/change/reserve?pool=fra-storage", "10.17.1.1-10.17.1.9"],
    ["/change/create-pool", "It grants"],
    ["/change/release?owner=vpn", "10.250.0.0/16 is freed"],
    ["/pools/missing", "there is no pool"],
  ]) {
    await plain.goto(`/spaces/default${path}`);
    await shows(plain, text);
    await page.goto(`/spaces/default${path}`);
    await checkAccessibility(page);
  }
  await plain.goto("/spaces/default/pools/fra-machines");
  for (const words of [
    "10.17.0.1: excluded",
    "10.17.0.2: held by fra/dns-1",
    "10.17.0.4: cooling",
    "10.17.0.5: free",
    "10.17.0.20: conflict between fra/db-1 and another",
    "10.17.0.201: child pool fra-load-balancers",
  ]) {
    assert.equal(await plain.getByTitle(words, { exact: true }).count(), 1, words);
  }
});

test("the map zooms to one address by keyboard alone, and Back leads out again", async (t) => {
  const server = await startServer(t);
  server.ctl("pool", "create", "all", "10.0.0.0/8", "2001:db8::/32", "--kind", "addresses");
  server.ctl("adopt", "deep", "10.17.1.1", "2001:db8::1");
  const page = await openTab(t, browser, server);
  const type = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  const enterMap = async (window) => {
    await page.getByRole("heading", { name: `Map of ${window}` }).waitFor();
    await page.locator('.map a[tabindex="0"]').waitFor();
    while (!(await page.evaluate(() => document.activeElement.matches(".map a")))) await type("Tab");
  };
  await page.goto("/spaces/default/pools/all");
  await enterMap("10.0.0.0/8");
  await type("ArrowDown", "ArrowRight");
  await shows(page, "10.17.0.0/16: partly held by deep");
  await type("Enter");
  await enterMap("10.17.0.0/16");
  await type("ArrowRight", "Enter");
  await enterMap("10.17.1.0/24");
  await type("Escape");
  await enterMap("10.17.0.0/16");
  await page.goBack();
  await enterMap("10.17.1.0/24");
  await type("ArrowRight", "Enter");
  await page.getByRole("heading", { name: "deep" }).waitFor();

  await page.goto("/spaces/default/pools/all");
  await follow(page, "2001:db8::/32");
  for (let length = 32; length < 128; length += 8) {
    await page.getByRole("heading", { name: `Map of 2001:db8::/${length}` }).waitFor();
    await page.locator(".map .partly, .map .held").click();
  }
  await page.getByRole("heading", { name: "deep" }).waitFor();
});

test("one box finds addresses, owners, labels and words, now and in the past", async (t) => {
  const [server, page] = await example(t);
  const second = () => new Promise((resolve) => setTimeout(resolve, 1100));
  await second();
  const before = new Date().toISOString().slice(0, 19).replace(/:00$/, "");
  await second();
  server.ctl("transfer", "fra/db-2", "successor");
  server.ctl("update", "successor", "--description", "Rebuilt");
  await page.goto("/");
  for (const [text, now, then] of [
    ["10.17.0.21/24", ["successor"], ["fra/db-2"]],
    ["10.17.0.16/28", ["fra/db-1", "successor"], ["fra/db-1", "fra/db-2"]],
    ["db-", ["fra/db-1"], ["fra/db-1", "fra/db-2"]],
    ["team=data nas", ["fra/nas"], ["fra/nas"]],
    ["STANDBY postgresql", [], ["fra/db-2"]],
  ]) {
    const owners = () => page.getByRole("region", { name: "Allocations" }).locator("tbody th a").allTextContents();
    await search(page, text);
    await page.getByRole("heading", { name: `Search for ${text}` }).waitFor();
    assert.deepEqual(await owners(), now, text);
    await page.getByLabel("As it was at").fill(before);
    await press(page, "Show");
    await shows(page, "at that time");
    assert.deepEqual(await owners(), then, text);
  }
  await page.goto("/spaces/default/allocation?owner=successor");
  assert.deepEqual(await page.locator(".timeline strong").allTextContents(), ["updated", "transferred"]);

  await page.goto("/spaces/default/pools/fra-machines");
  await page.getByLabel("Filter the allocations").fill("team=network");
  await press(page, "Filter");
  await page.waitForURL(/filter=/);
  const [download] = await Promise.all([page.waitForEvent("download"), follow(page, "Download CSV")]);
  const rows = readFileSync(await download.path(), "utf8").trim().split("\n");
  assert.deepEqual(rows.map((row) => row.split(",", 2).join()), ["owner,cidr", '"fra/dns-1","10.17.0.2/32"', '"fra/dns-2","10.17.0.3/32"']);
});

test("each change is shown first, and its command does the same on a twin server", async (t) => {
  const [[server, page], [twin]] = [await example(t), await example(t)];
  const hostile = `-"><img src=x onerror=alert(1)>'{{ 7*7 }}$(true)&amp;`;
  const state = (it) => it.ctl("plan") + it.ctl("list", "-o", "csv");
  const change = async (action, fields, effect, button = action) => {
    const before = state(server);
    await follow(page, action);
    for (const [label, value] of Object.entries(fields)) await page.getByLabel(label, { exact: true }).fill(value);
    if (action !== "Release") await press(page, "Preview");
    await page.locator(".preview ul").getByText(effect).waitFor();
    assert.equal(state(server), before, "a preview changed something");
    twin.shell(await page.locator("#command").textContent());
    await Promise.all([page.waitForURL((url) => !url.pathname.includes("/change/")), press(page, button)]);
    assert.equal(state(server), state(twin), action);
    assert.equal(await page.locator("main img").count(), 0);
  };
  await page.goto("/spaces/default/pools/lab");
  const notes = { Description: `${hostile}\nline`, Labels: `note=${hostile}\nold=1` };
  await change("Reserve", { Owner: hostile, "Address or size": "ipv4/22", "Expires after": "30d", ...notes }, "gets 10.200.0.0/22");
  assert.deepEqual([server.held(hostile).description, server.held(hostile).labels.note], [notes.Description, hostile]);
  for (const path of ["/pools/lab", "/search?q=onerror", "/history?pool=lab", `/allocation?owner=${encodeURIComponent(hostile)}`]) {
    await page.goto(`/spaces/default${path}`);
    await shows(page, hostile);
  }
  await change("Edit", { Labels: "team=lab" }, "label team: none → lab", "Save");
  for (const it of [server, twin]) it.ctl("update", "--label", "lines=a\nb=c", "--", hostile);
  await change("Edit", { Description: "The labels stay" }, "The labels stay", "Save");
  assert.deepEqual(server.held(hostile).labels, { lines: "a\nb=c", team: "lab" });
  await change("Renew", { "Expires after": "" }, "→ never");
  assert.equal(server.held(hostile).expireTime ?? null, null);
  await change("Hand over", { "New owner": "heir" }, "heir gets 10.200.0.0/22");
  await change("Release", {}, "10.200.0.0/22 is freed");
  await change("New child pool", { Name: "bench", Ranges: "ipv4/20", Description: hostile }, "Pool bench is created", "Create");
  await change("Grow", { "Ranges to add": "10.200.128.0/20" }, "10.200.128.0/20");
  await change("Drain", { "Ranges to drain": "10.200.128.0/20" }, "draining_ranges: none → 10.200.128.0/20");
  await change("Drain", {}, "draining: false → true");
  await shows(page, hostile);

  await page.goto("/spaces/default/change/create-pool");
  for (const label of ["Name", "Parent", "Ranges", "Gateways"]) await page.getByLabel(label, { exact: true }).fill(hostile);
  await press(page, "Preview");
  await page.getByRole("alert").getByText("Ranges").waitFor();
  assert.equal(await page.getByLabel("Name").inputValue(), hostile);
});

test("a change on outdated data is refused, and what others manage has a warning", async (t) => {
  const [server, page] = await example(t);
  await page.goto("/spaces/default/allocation?owner=vpn");
  await follow(page, "Release");
  await shows(page, "The plan file example declares this");
  server.ctl("update", "vpn", "--description", "Still needed");
  await press(page, "Release");
  await shows(page, "Someone else changed this");
  await shows(page, '"Remote access" → "Still needed"');
  await checkAccessibility(page);
  assert.ok(server.held("vpn"));

  await page.goto("/spaces/default/change/drain-pool?pool=lab");
  server.ctl("pool", "update", "lab", "--cooldown", "1h");
  await press(page, "Preview");
  await shows(page, "cooldown: 0s → 1h");

  await page.goto("/spaces/default/search?q=10.17.0.77");
  await follow(page, "Reserve it");
  await page.getByLabel("Owner").fill("vpn");
  await press(page, "Preview");
  await shows(page, "already holds 10.250.0.0/16");
  await page.getByLabel("Owner").fill("slow");
  await press(page, "Preview");
  await shows(page, "slow gets 10.17.0.77");
  server.ctl("adopt", "node/east/quick", "10.17.0.77");
  await press(page, "Reserve");
  await shows(page, "is taken");
  await page.goto("/spaces/default/change/transfer?owner=node/east/quick");
  await shows(page, "A cluster's agent holds this for a Node");
});
