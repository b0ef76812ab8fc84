"""Loading, splits, baselines, test scores and the refit, for tables and forecasts."""
