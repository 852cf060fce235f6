"""What is known of each launch, and what follows from it. There is no I/O here, and the time is passed in."""
