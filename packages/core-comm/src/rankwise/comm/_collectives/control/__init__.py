"""How ranks compare their calls, and learn of each other's failures."""
