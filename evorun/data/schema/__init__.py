"""Convert a frame of cells to typed columns, a target and a feature matrix."""
