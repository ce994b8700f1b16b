"""Making environments, and stepping many of them as one batch."""
