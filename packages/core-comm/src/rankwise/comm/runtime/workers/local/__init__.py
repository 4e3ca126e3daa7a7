"""The `mp` launcher: workers on this machine, forked by a supervisor process."""
