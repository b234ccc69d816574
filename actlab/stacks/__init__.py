"""From a config to a judged result: prepare, tune, run, sweep and train."""
