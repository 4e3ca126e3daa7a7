"""A model's weights, from the ranks that train it straight to the ranks that serve it."""
