"""Learning about a collection without changing it: samples, forecasts and measured recall."""
