"""Reading, downloading and generating ratings. Only the launching process imports this."""
