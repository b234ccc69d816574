"""The public functions. Each joins config, simulation, theory, analysis and output."""
