"""What an infinitely wide network would do: quadrature, mean field, critical points and tuning."""
