"""Scores by pycocotools, and the pictures that show them."""
