"""A whole run: attempts, until one ends well."""
