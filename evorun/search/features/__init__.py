"""The evolution of features against a model's held-out residuals, and their fitting."""
