"""Fitted expression trees, their algebra and their notation."""
