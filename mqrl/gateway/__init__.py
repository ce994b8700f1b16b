"""The gateway, which lets outside simulators play in a run over ZeroMQ, and its client."""
