"""Where the problems to profile come from."""
