"""Running a built repository: in process, or on a local server."""
