"""One module for each library, which defines two names. A module whose name starts with `_` is a helper.

`LIBRARY` is the library's name in the table. `MODELS` maps each model's name to a function that takes an empty folder,
trains the model, and returns a `Case`. The function lets a refusal of `gen_ensemble.export` pass through.
Import the library at the top of the module, so that its absence is reported as such.
"""
