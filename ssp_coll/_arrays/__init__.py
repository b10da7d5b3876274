"""The arrays that users pass, on the host or on a GPU."""
