"""`train.keep`: state that stays in the workers' memory, so that a failure needs no checkpoint."""
