"""One module or package per framework, behind the interface in `base`."""
