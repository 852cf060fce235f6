"""What becomes of each launch. No I/O here, and the time is passed in."""
