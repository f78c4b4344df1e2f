"""Backups: one archive of the database and the home, which any later version restores into either store."""
