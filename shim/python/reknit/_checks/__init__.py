"""Finds what would make a result wrong unnoticed."""
