"""YAML to validated, frozen values that remember their lines."""
