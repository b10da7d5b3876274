"""What every kind of collective shares: the session, waits and their diagnosis, and the end."""
