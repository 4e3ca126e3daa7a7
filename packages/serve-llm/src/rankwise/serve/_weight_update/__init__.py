"""The server's side of `comm.push_weights`.

`endpoint` gathers the training ranks' requests, and `validation` checks them against the model. In
the engine, `update` plans the transfer and drives the `receiver` in each worker.
"""
