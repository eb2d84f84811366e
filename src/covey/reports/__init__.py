"""Results for people and programs. All of them read the same store."""
