"""Base graphs, mods, presets, and the module that runs a graph."""
