"""The commands as Python functions, which `ds_train` itself exports."""
