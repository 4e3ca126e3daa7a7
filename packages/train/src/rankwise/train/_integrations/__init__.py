"""Other libraries' trainers. Each library is imported in one module, and only on request."""
