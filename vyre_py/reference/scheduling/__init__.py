"""Decides which threads run next, and stops those that would never end."""
