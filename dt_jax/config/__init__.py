"""The settings that all methods have, and how values are checked."""
