"""Trained weights: our own files, those of Ultralytics, and their transfer between networks."""
