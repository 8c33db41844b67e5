"""Measuring before a change: the codecs compared, recall forecast, and rankings judged."""
