"""The page of `gateway --explore`. Its routes word everything, and the files in `static/` lay that out."""
