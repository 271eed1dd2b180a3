"""`python -m qkit_modules` is the `qkit` command, in the form that `torchrun -m` takes."""

from .cli import main

main()
