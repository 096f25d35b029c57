"""The commands: flags, messages and exit status."""
