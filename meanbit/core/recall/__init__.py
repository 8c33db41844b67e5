"""Measuring recall, choosing the effort that meets a target, and keeping to it as rows arrive."""
