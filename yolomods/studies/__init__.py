"""Variants times seeds: describing them, running them, and saying what their differences mean."""
