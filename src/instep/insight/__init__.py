"""Answers about a model that need no training run."""
