"""Alignment rewards, and their mixing."""
