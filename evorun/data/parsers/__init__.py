"""Parsers that define the meaning of one cell: a category key, a number or a time.

Exported Python holds a copy of their source in one namespace. So they import only the standard
library, NumPy and each other, and their top-level names are unique.
"""
