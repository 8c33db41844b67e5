"""Measuring before and after a change: diagnosis, forecasts, rankings, thresholds and drift."""
