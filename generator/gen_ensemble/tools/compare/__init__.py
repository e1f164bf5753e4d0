"""What a new build would change for the clients of an old one."""
