"""Times what is asked most while the machine is idle, and retrains."""
