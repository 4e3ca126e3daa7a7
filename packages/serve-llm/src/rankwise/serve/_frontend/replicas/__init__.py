"""Several engines behind one frontend: routing requests, moving them, and replacing engines."""
