"""What runs in the serving image. It needs only the standard library of Python 3.8."""
