"""The executor's neighbours in the scheduler process: its settings, the database, and the launcher's end."""
