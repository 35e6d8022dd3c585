"""What is asked: the domain, the input families, and the equations as expression trees."""
