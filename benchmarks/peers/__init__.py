"""The libraries that mqrl is measured against, each in a virtual environment of its own."""
