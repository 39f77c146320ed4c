"""The run folder, and all that rank 0 writes there or says."""
