"""Typed settings, and how they are gathered from defaults, presets, files and the command line."""
