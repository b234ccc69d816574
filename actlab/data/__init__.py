"""From a data file to features and labels."""
