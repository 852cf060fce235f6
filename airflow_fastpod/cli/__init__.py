"""The `fastpod` commands, one module each. `commands.py` declares their arguments."""
