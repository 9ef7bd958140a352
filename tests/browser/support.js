// A real server and a real Chromium. tests/it/web.rs runs these tests, and says where the programs and certificates are.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import axe from "axe-core";
import { chromium } from "playwright-core";

const { CIDRD_PROGRAMS: programs } = process.env;
export const EXAMPLE = join(import.meta.dirname, "../../examples/plan.yaml");

export async function startServer(t, flags = []) {
  const folder = mkdtempSync(join(tmpdir(), "cidrd-"));
  const server = { folder, address: "127.0.0.1:0" };
  server.start = async () => {
    server.process = spawn(join(programs, "cidrd"), ["--data-dir", join(folder, "data"), "--listen", server.address, ...flags]);
    let log = "";
    server.process.stderr.on("data", (text) => {
      log += text;
    });
    while (!log.includes("serving")) {
      assert.equal(server.process.exitCode, null, log);
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    server.address = log.match(/127\.0\.0\.1:\d+/)[0];
    server.url = `${flags.includes("--tls-cert-file") ? "https" : "http"}://${server.address}`;
  };
  server.stop = async () => {
    if (server.process.kill("SIGKILL")) await once(server.process, "exit");
  };
  const env = () => ({ PATH: programs, CIDRD_SERVER: server.url, CIDRD_TIMEOUT: "60s", ...server.env });
  server.ctl = (...words) => execFileSync(join(programs, "cidrctl"), words, { env: env(), stdio: "pipe" }).toString();
  server.shell = (line) => execFileSync("/bin/bash", ["-c", line], { env: env(), stdio: "pipe" }).toString();
  server.held = (owner) => JSON.parse(server.ctl("list", "-o", "json")).allocations.find((it) => it.owner === owner);
  await server.start();
  t.after(async () => {
    await server.stop();
    rmSync(folder, { recursive: true });
  });
  return server;
}

export function startBrowser() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  // Only loopback resolves, and one other name, which a page of another site has pointed at it.
  const names = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost";
  return chromium.launch({ executablePath, args: [names, "--no-proxy-server"] });
}

/** A tab that fails the test if a script throws, opens a dialog, or breaks the content security policy. */
export async function openTab(t, browser, server, options = {}) {
  const context = await browser.newContext({ baseURL: server.url, ignoreHTTPSErrors: true, ...options });
  context.setDefaultTimeout(60_000);
  const [page, faults] = [await context.newPage(), []];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());
  page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
  t.after(async () => {
    await context.close();
    if (!options.mayBreakRules) assert.deepEqual(faults, []);
  });
  return page;
}

export const shows = (page, text) => page.locator("body").getByText(text).first().waitFor();
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();
export const follow = (page, name) => page.getByRole("link", { name, exact: true }).first().click();

/** In light and dark, on a wide screen and on a phone, where it must not scroll sideways. */
export async function checkAccessibility(page) {
  await page.waitForLoadState();
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [["dark", 360], ["light", 1400]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 900 });
    const { violations } = await page.evaluate(() => globalThis.axe.run());
    const found = violations.map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`);
    assert.deepEqual(found, [], `${page.url()} at ${width}`);
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${page.url()} is too wide`);
  }
}
