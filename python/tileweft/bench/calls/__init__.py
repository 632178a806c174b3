"""Suites of calls that a row of sizes cannot describe: views, gradients, masks, pages and other types."""
