"""From a user's model to a judged result: probe, repair and check."""
