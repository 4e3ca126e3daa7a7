"""What users build: actors, nodes and collectives."""
