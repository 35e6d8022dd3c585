"""Classical answers: the built-in problems' references, and collocation for any problem."""
