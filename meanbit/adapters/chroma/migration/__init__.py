"""What a migration needs: the store contract."""
