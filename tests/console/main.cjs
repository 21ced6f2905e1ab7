// Runs the suites that the arguments name, or all of suites/. They mostly wait for a page, so several run at once.

const { existsSync, readdirSync } = require("node:fs");
const { after, describe } = require("node:test");
const { closeBrowser } = require("./rig.cjs");

const named = process.argv.slice(2).map((name) => `./${existsSync(`${__dirname}/extras/${name}.cjs`) ? "extras" : "suites"}/${name}.cjs`);

describe("the console", { concurrency: 4 }, () => {
  after(closeBrowser);
  (named.length ? named : readdirSync(`${__dirname}/suites`).map((file) => `./suites/${file}`)).forEach((file) => require(file));
});
