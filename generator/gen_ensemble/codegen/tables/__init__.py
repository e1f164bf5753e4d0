"""Columns that the server looks up by key, so that clients need not send them."""
