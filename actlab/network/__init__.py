"""What a network is: activations, formulas, initialisers and the stack."""
