"""Evolved features as fitted and saved: they compute new columns from the encoded ones."""
