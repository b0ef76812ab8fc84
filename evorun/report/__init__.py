"""Tables, charts and HTML pages, rendered from a run directory."""
