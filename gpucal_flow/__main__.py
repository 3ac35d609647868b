"""`python -m gpucal_flow` is the `gpucal` command."""

from gpucal_flow.cli import main

main()
