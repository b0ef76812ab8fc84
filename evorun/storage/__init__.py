"""Run directories, saved models and their migrations, and the fit cache."""
