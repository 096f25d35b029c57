"""What the experiments and the tests share. Nothing here is a command."""
