"""Fitted models. They import quickly and never import a search."""
