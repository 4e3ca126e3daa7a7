"""What dag, train and serve build on. It is not for users, and changes between versions.

Import from the packages here, not from their modules. `docs/runtime.md` describes each layer.
"""
