"""Copies and look-alikes among pictures. `search.find_pairs` is the way in."""
