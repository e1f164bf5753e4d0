"""`gen_ensemble.export`: turns a live model and its encoders into plain files and a spec, in the user's own process."""
