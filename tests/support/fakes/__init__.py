"""Loopback stand-ins for cloud services."""
