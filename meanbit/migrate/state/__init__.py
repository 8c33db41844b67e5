"""Where one migration stands, and the session that holds it open for a step."""
