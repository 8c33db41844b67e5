"""The ways in which an upgraded collection is written and searched."""
