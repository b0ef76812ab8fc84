"""Read files as frames of cells. The entry point is `table_reader.TableReader`."""
