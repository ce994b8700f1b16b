"""A module for each command, or for a few of a kind. `mqrl.cli.app` lists them."""
