"""Fitted forecasters: all that is needed to forecast."""
