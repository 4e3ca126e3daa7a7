"""The `ray` launcher: workers as Ray actors."""
