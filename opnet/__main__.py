"""`python -m opnet`, which is also what torchrun starts."""

from opnet.cli import main

if __name__ == "__main__":
    main()
