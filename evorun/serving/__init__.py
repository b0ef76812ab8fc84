"""The HTTP server of `evorun serve`."""
