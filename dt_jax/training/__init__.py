"""The loop, the compiled step and evaluation."""
