"""The engines' searches. They print nothing and know no files."""
