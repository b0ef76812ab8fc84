"""Time axes, and the conversion of parsed rows to regularly spaced series."""
