"""Exports of a saved model: one module for each format."""
