"""The server's side of `comm.push_weights`, and the engine's side of `LLM.update_weights`.

`endpoint` gathers the training ranks' requests, and `validation` checks them against the model. In
the engine, `update` plans the transfer and drives the `receiver` in each worker, and `backup` keeps
what they took. An adapter goes to the frontend instead, in `adapter_update`. So do the weights for
replicas, into the `shared_backup` that all their engines read.
"""
