"""The search for a forecasting model, on panels of arrays."""
