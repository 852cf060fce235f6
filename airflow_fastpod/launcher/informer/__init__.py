"""Keeps the launcher informed about our pods, by listing and watching them."""
