"""The checks that play an environment or run a network: for `mqrl check` and `mqrl queue audit`."""
