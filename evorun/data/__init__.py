"""File readers, cell parsers, column schemas, time series, splits and named datasets."""
