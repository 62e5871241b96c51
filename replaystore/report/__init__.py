"""What a dataset holds, for people: its overview, health checks and views."""
