"""Scores a model on text."""
