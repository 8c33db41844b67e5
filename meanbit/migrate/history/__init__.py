"""Which collection is live, among those that several migrations link."""
