"""From a graph to each actor's schedule. Pure: nothing here talks to an actor."""
